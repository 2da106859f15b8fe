"""What each rank holds of the model, the optimizer's state and the engine's buffers."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from .._integers import ceil_div
from .._lane import rank_at, shard_sizes
from .._readers.models import ROOT
from .groups import Group, Groups
from .options import DTYPE_BYTES, Options
from .parameters import Parameter

# Under zero3, one block computes while the next is gathered.
_SHARED_WEIGHT_SLOTS = 2
_MOMENTS = {"adamw": 2, "adamw8bit": 2, "muon": 2, "momentum": 1, "sgd": 0}
_BLOCK_OF_8BIT = 256  # elements that share one fp32 scale


class Shards(NamedTuple):
    """The bytes that differ between ranks."""

    weights: int
    gradients: int
    optimizer_state: int
    cached_weights: int


class Memory(NamedTuple):
    """Bytes on one device, without activations, as if all were held at once."""

    weights: int
    gradients: int
    optimizer_state: int
    weight_slots: int
    gradient_slot: int
    unreduced_gradients: int
    cached_weights: int

    @property
    def buffers(self) -> int:
        return self.total - self.weights - self.gradients - self.optimizer_state

    @property
    def total(self) -> int:
        return sum(self)


def shards_by_rank(groups: Groups, options: Options) -> list[Shards]:
    """In the layouts' order of ranks, in which a spread shard's parts are neighbours."""
    spread, ranks = options.spread, options.shards * options.spread
    frozen, trained, state = ([0] * ranks for _ in range(3))
    for group, count in Counter(each for unit in groups.values() for each in unit).items():
        numels, states = _group_by_rank(group, options.optimizer, options.master_bytes)
        for totals, own in (frozen if group.is_frozen else trained, numels), (state, states):
            if (peers := group.expert_parallel) > 1:  # Each holds that shard of its own experts.
                own = [
                    own[rank // spread // peers * spread + rank % spread] for rank in range(ranks)
                ]
            totals[:] = [total + count * each for total, each in zip(totals, own, strict=True)]
    master, frozen_size = options.master_bytes, DTYPE_BYTES[options.frozen_dtype]
    gradients = [numel * master for numel in trained]
    weights = [numel * frozen_size + n for numel, n in zip(frozen, gradients, strict=True)]
    cached = [0] * ranks
    # With a spread optimizer, a rank also caches the parts of its peers in other replicas.
    for first in range(0, ranks, spread) if spread > 1 else ():
        shard = slice(first, first + spread)
        cached[shard] = [sum(frozen[shard] + trained[shard]) * options.compute_bytes] * spread
    return list(map(Shards, weights, gradients, state, cached))


def device_memory(groups: Groups, shards: Shards, options: Options) -> Memory:
    gathered = {unit: gathered_bytes(groups[unit], options) for unit in groups}
    reduced = {unit: trained_numel(groups[unit]) * options.reduce_bytes for unit in groups}
    released = [gathered[unit] for unit in groups if is_resharded(unit, options)]
    kept = sum(gathered.values()) - sum(released)
    # A unit that stays gathered reduces its gradients in its own slot, if they fit.
    apart = [n for unit, n in reduced.items() if is_resharded(unit, options) or n > gathered[unit]]
    on_device = not options.cpu_offload
    return Memory(
        weights=shards.weights * on_device,
        gradients=shards.gradients * on_device,
        optimizer_state=shards.optimizer_state * on_device,
        weight_slots=kept + min(_SHARED_WEIGHT_SLOTS, len(released)) * max(released, default=0),
        gradient_slot=max(apart, default=0),
        unreduced_gradients=sum(reduced.values()) if options.strategy == "zero1" else 0,
        cached_weights=shards.cached_weights,
    )


def is_resharded(unit: str, options: Options) -> bool:
    """Whether the unit gives up its gathered weights after forward."""
    return options.strategy == "zero3" and unit != ROOT


def gathered_bytes(unit: Sequence[Group], options: Options) -> int:
    return sum(group.gathered_numel for group in unit) * options.compute_bytes


def trained_numel(unit: Sequence[Group]) -> int:
    return sum(group.padded_numel for group in unit if not group.is_frozen)


@functools.lru_cache(maxsize=16)
def _group_by_rank(group: Group, optimizer: str, itemsize: int) -> tuple[list[int], list[int]]:
    """Each rank's elements with their padding, and its bytes of state, which has no padding."""
    layout = group.layout
    numels = [sum(sizes) for sizes in zip(*map(shard_sizes, layout.lanes), strict=True)]
    states = [0] * layout.world_size
    for each in () if group.is_frozen else group.parameters:
        if not (numel := math.prod(each.shape)):
            continue
        index, start = layout.locate(each.name)
        lane, stop, row = layout.lanes[index], start + numel, math.prod(layout.shape(each.name)[1:])
        row_bytes = _state_of_row(each, row, group.cuts_experts, optimizer, itemsize)
        for rank in range(rank_at(lane, start), rank_at(lane, stop - 1) + 1):
            overlap = min(stop, lane.boundary(rank + 1)) - max(start, lane.boundary(rank))
            states[rank] += overlap // row * row_bytes
    return numels, states


def _state_of_row(
    parameter: Parameter, row: int, cuts_experts: bool, optimizer: str, itemsize: int
) -> int:
    shape = parameter.shape
    moments = 1 if optimizer == "muon" and parameter.is_hidden_matrix else _MOMENTS[optimizer]
    if optimizer != "adamw8bit":
        return moments * row * itemsize
    if len(shape) < 2:
        return moments * row * DTYPE_BYTES["float32"]
    # Blocks run along the longer side of the dimension that is cut.
    run = max(shape[0], shape[2]) if cuts_experts and len(shape) == 3 else row
    scales = row // run * ceil_div(run, _BLOCK_OF_8BIT)
    return moments * (row + scales * DTYPE_BYTES["float32"])
