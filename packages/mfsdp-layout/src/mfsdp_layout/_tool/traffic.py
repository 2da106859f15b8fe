"""What one rank sends in a step, and roughly how long the step takes on H100s."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from .activations import Activations
from .groups import Group, Groups
from .memory import is_resharded
from .options import Options

# Round numbers that an H100 sustains. They serve only to rank the choices.
_FLOPS = 650e12
_NVLINK = 350e9  # bytes a second
_NETWORK_EFFICIENCY = 0.9
_LATENCY = 20e-6  # seconds for each doubling of a collective's ranks


class Transfer(NamedTuple):
    """One kind of collective, as often as a step runs it."""

    kind: str
    hidden_by: str | None  # "forward", "backward", or None if computation waits for it
    times: int
    nbytes: int  # of the whole buffer
    ranks: int
    stride: int  # between the global ranks of two neighbours
    is_all_to_all: bool = False

    @property
    def sent(self) -> int:
        return self.times * self.nbytes * (self.ranks - 1) // self.ranks

    def between_nodes(self, options: Options) -> int:
        """The part of `sent` that passes this rank's network card."""
        if self.ranks * self.stride <= options.gpus_per_node:
            return 0
        neighbours = max(options.gpus_per_node // self.stride, 1)
        if self.is_all_to_all:
            return self.times * self.nbytes * (self.ranks - neighbours) // self.ranks
        return self.sent // neighbours  # Rings leave a node through all its cards.

    def seconds(self, options: Options) -> float:
        network = options.network_gbit * 1e9 / 8 * _NETWORK_EFFICIENCY
        busy = max(self.sent / _NVLINK, self.between_nodes(options) / network)
        return busy + self.times * _LATENCY * math.log2(self.ranks)


def list_transfers(groups: Groups, activations: Activations, options: Options) -> list[Transfer]:
    alike = Counter((g, is_resharded(unit, options)) for unit in groups for g in groups[unit])
    transfers = [
        each._replace(times=each.times * count)
        for (group, resharded), count in alike.items()
        for each in _of_group(group, resharded, options)
    ]
    return transfers + list(_of_activations(activations, options))


def step_seconds(transfers: list[Transfer], activations: Activations, options: Options) -> float:
    """Each pass takes as long as its computation or its traffic, whichever is longer."""
    blocks = activations.blocks.values()
    per_flop = options.tokens * options.accumulate / _FLOPS
    matrices = 2 * sum(each.multiplied for each in blocks) * per_flop
    attention = 2 * sum(each.attended for each in blocks) * (options.seq_len or 0) * per_flop
    head = 2 * activations.head.multiplied * per_flop
    # A frozen matrix needs only the gradient of its input.
    backward = (matrices + head) * (1 if options.lora_rank else 2) + 2.5 * attention
    backward += (matrices + attention) * options.checkpointing
    computing = {"forward": matrices + attention + head, "backward": backward, None: 0}
    return sum(
        max(seconds, sum(each.seconds(options) for each in transfers if each.hidden_by == phase))
        for phase, seconds in computing.items()
    )


def _of_group(group: Group, resharded: bool, options: Options) -> Iterator[Transfer]:
    shards, stride = options.shards // group.expert_parallel, options.tensor_parallel
    within = (shards, stride * group.expert_parallel)
    across = (options.replicas, stride * options.shards)
    numel, passes = group.padded_numel, options.accumulate
    weights = numel * options.compute_bytes
    # Weights that stay gathered travel only when they have changed.
    gathers = passes if options.strategy == "zero3" else int(not group.is_frozen)
    yield Transfer("weights", "forward", gathers, weights, *within)
    yield Transfer("weights", "backward", passes * resharded, weights, *within)
    if group.is_frozen:
        return
    phase, count = (None, 1) if options.strategy == "zero1" else ("backward", passes)
    gradients = numel * options.reduce_bytes
    # Within a node, 16-bit gradients travel as they are, and are summed in fp32 on arrival.
    is_narrow = math.prod(within) <= options.gpus_per_node and not options.whole_tensors
    is_narrow &= count == passes
    yield Transfer(
        "gradients", phase, count, min(gradients, weights) if is_narrow else gradients, *within
    )
    if options.spread_optimizer:
        yield Transfer("replicas", phase, count, gradients // shards, *across)
        yield Transfer("replicas", "forward", 1, weights // shards, *across)
    else:  # An all-reduce sends its buffer twice.
        yield Transfer("replicas", phase, count, 2 * gradients // shards, *across)


def _of_activations(activations: Activations, options: Options) -> Iterator[Transfer]:
    """Each runs twice for a block in forward, in backward and in a recomputation."""
    count = 2 * (2 + options.checkpointing) * options.accumulate
    tokens, ranks = options.tokens, options.tensor_parallel
    for block, blocks in Counter(activations.blocks.values()).items():
        hidden, routed = tokens * block.checkpoint, tokens * block.routed * options.compute_bytes
        yield Transfer("tensor_parallel", None, count * blocks, 2 * hidden, ranks, 1)
        if routed:
            experts = (options.expert_parallel, ranks, True)
            yield Transfer("expert_parallel", None, count * blocks, routed, *experts)
