"""The most that a GPU holds in a step, found by following the last backward unit by unit.

Activations shrink as gradients grow, and buffers go back to the allocator after each use. So the
peak is well below the sum of the parts.
"""

from collections.abc import Iterator
from typing import NamedTuple

from .._readers.models import ROOT
from .activations import Activations, Block
from .groups import Groups
from .memory import Memory, gathered_bytes, is_resharded, trained_numel
from .options import Options


class Peak(NamedTuple):
    nbytes: int
    moment: str


class _Unit(NamedTuple):
    """Bytes."""

    gathered: int  # held for its backward alone
    unreduced: int  # autograd's gradients
    slot: int  # in which they are reduced
    second_stage: int  # its shard, on the way to the other replicas or to the host
    sharded: int  # what is allocated for the result
    activations: Block


def find_peak(groups: Groups, memory: Memory, activations: Activations, options: Options) -> Peak:
    return max(_moments(groups, memory, activations, options))


def _moments(
    groups: Groups, memory: Memory, activations: Activations, options: Options
) -> Iterator[Peak]:
    tokens, defers = options.tokens, options.strategy == "zero1"
    units = _units(groups, memory, activations, options)
    root = units.pop(ROOT)
    order = list(units.values())[::-1]
    held = memory.weights + memory.optimizer_state + memory.cached_weights
    stays = [unit for name, unit in groups.items() if not is_resharded(name, options)]
    held += sum(gathered_bytes(unit, options) for unit in stays)
    if options.accumulate > 1:  # Earlier micro-batches have left their gradients.
        held += memory.gradients + memory.unreduced_gradients
    kept = [
        e.activations.checkpoint if options.checkpointing else e.activations.kept for e in order
    ]
    held += tokens * sum(kept)

    head, first = activations.head, order[0].gathered
    yield Peak(held + first + tokens * (head.kept + activations.loss), "the loss's backward")
    # The head's gradient waits for the end of backward, when the root is reduced.
    waiting = min(root.unreduced, head.multiplied * options.compute_bytes)
    held += waiting
    yield Peak(held + first + tokens * (head.kept + head.temporary), "the head's backward")

    piles_up = defers and options.accumulate == 1
    slot = staged = landing = 0  # of the reductions in flight
    for unit, own, following in zip(order, kept, [*order[1:], None], strict=True):
        prefetched, block = following.gathered if following else 0, unit.activations
        running = tokens * (block.temporary + options.checkpointing * block.kept)
        running += unit.gathered + prefetched + unit.unreduced
        yield Peak(held + running + slot + staged, "a block's backward")
        held += (unit.unreduced if piles_up else landing) - tokens * own
        if not defers:
            slot, staged, landing = unit.slot, 2 * unit.second_stage, unit.sharded
            yield Peak(held + prefetched + unit.unreduced + slot + staged, "a block's reduction")

    held += root.unreduced - waiting
    yield Peak(held + slot + staged, "the embedding's backward")
    if options.strategy == "zero3":
        held -= gathered_bytes(groups[ROOT], options)
    slot = root.slot
    if defers:  # `.grad` is allocated in full before the first unit is reduced.
        landing = sum(unit.sharded for unit in (root, *order))
        slot = max(unit.slot for unit in (root, *order))
    yield Peak(held + landing + slot + root.second_stage, "the last reduction")
    resting = memory.weights + memory.gradients + memory.optimizer_state + memory.cached_weights
    resting += 0 if options.strategy == "zero3" else memory.weight_slots
    yield Peak(resting + root.slot, "the last reduction")


def _units(
    groups: Groups, memory: Memory, activations: Activations, options: Options
) -> dict[str, _Unit]:
    numels = {name: trained_numel(unit) for name, unit in groups.items()}
    total = sum(numels.values()) or 1
    gradients = memory.gradients if options.accumulate == 1 else 0
    has_second_stage = options.cpu_offload or (options.replicas > 1 and options.shards > 1)
    return {
        name: _Unit(
            gathered=gathered_bytes(unit, options) * is_resharded(name, options),
            unreduced=sum(g.numel for g in unit if not g.is_frozen) * options.compute_bytes,
            slot=numels[name] * options.reduce_bytes,
            second_stage=numels[name] * options.reduce_bytes // options.shards * has_second_stage,
            sharded=gradients * numels[name] // total,
            activations=activations.blocks.get(name, Block()),
        )
        for name, unit in groups.items()
    }
