"""Packs some tensors of a layout closely, without changing which rank holds which rows."""

import math
from collections.abc import Mapping, Sequence

from ._entry import Entry
from ._integers import Shape, ceil_div, round_up
from ._lane import Lane, lane_from_boundaries, rank_at
from ._placement import EvenChunks, RowAtomic


def repack(
    entries: Sequence[Entry], lanes: Sequence[Lane], blocks: Mapping[str, Shape]
) -> tuple[tuple[Lane, ...], tuple[Entry, ...]]:
    """Return the lanes that hold only `entries`, and the entries as they lie there.

    A tensor named in `blocks` shrinks to one element for each block of that shape.
    """
    packed: list[Lane] = []
    shrunk = {entry.name: _shrink(entry, blocks.get(entry.name)) for entry in entries}
    moved = {name: entry._replace(lane=0, offset=0) for name, entry in shrunk.items()}
    for index, lane in enumerate(lanes):
        members = [entry for entry in entries if entry.lane == index and entry.numel]
        if members:
            members.sort(key=lambda entry: entry.offset)
            closed, offsets = lane, [each.offset for each in members]
            if not any(isinstance(shrunk[each.name].placement, EvenChunks) for each in members):
                closed, offsets = _close_gaps(members, lane, shrunk, blocks)
            for entry, offset in zip(members, offsets, strict=True):
                moved[entry.name] = shrunk[entry.name]._replace(lane=len(packed), offset=offset)
            packed.append(closed)
    if entries and not packed:
        packed.append(Lane(lanes[0].world_size, 0))
    return tuple(packed), tuple(moved.values())


def _shrink(entry: Entry, block: Shape | None) -> Entry:
    if block is None:
        return entry
    if not block or len(block) != len(entry.shape) or min(block) < 1:
        raise ValueError(
            f"{entry.name!r} has shape {entry.shape}, so its blocks need a positive size for each "
            f"dimension, not {block}."
        )
    shape = tuple(ceil_div(size, step) for size, step in zip(entry.shape, block, strict=True))
    return entry._replace(shape=shape, placement=RowAtomic())


def _close_gaps(
    members: Sequence[Entry], lane: Lane, shrunk: Mapping[str, Entry], blocks: Mapping[str, Shape]
) -> tuple[Lane, list[int]]:
    boundaries: list[int] = []
    offsets, cursor = [], 0
    for entry in members:
        new = shrunk[entry.name]
        old_step = math.prod(entry.shape[1:]) * blocks.get(entry.name, (1,))[0]
        new_step = math.prod(new.shape[1:])
        last = rank_at(lane, entry.offset + entry.numel - 1)
        for rank in range(len(boundaries), last + 1):
            rows, cut = divmod(max(lane.boundary(rank) - entry.offset, 0), old_step)
            if cut:
                raise ValueError(
                    f"Rank {rank}'s shard starts inside a block of {entry.name!r}. "
                    f"Plan it with BlockAtomic({blocks[entry.name][0]})."
                )
            boundaries.append(cursor + rows * new_step)
        offsets.append(cursor)
        cursor = round_up(cursor + new.numel)
    boundaries += [cursor] * (lane.world_size + 1 - len(boundaries))
    return lane_from_boundaries(boundaries), offsets
