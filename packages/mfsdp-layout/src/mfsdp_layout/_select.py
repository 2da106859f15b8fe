"""Packs some tensors of a layout closely, without changing which rank holds which rows."""

from collections.abc import Sequence

from ._entry import Entry
from ._integers import round_up
from ._lane import Lane, lane_from_boundaries, rank_at


def repack(
    entries: Sequence[Entry], lanes: Sequence[Lane]
) -> tuple[tuple[Lane, ...], tuple[Entry, ...]]:
    """Return the lanes that hold only `entries`, and the entries as they lie there."""
    packed: list[Lane] = []
    moved: dict[str, Entry] = {}
    for index, lane in enumerate(lanes):
        members = [entry for entry in entries if entry.lane == index and entry.numel]
        if members:
            members.sort(key=lambda entry: entry.offset)
            closed, offsets = _close_gaps(members, lane)
            for entry, offset in zip(members, offsets, strict=True):
                moved[entry.name] = entry._replace(lane=len(packed), offset=offset)
            packed.append(closed)
    if entries and not packed:
        packed.append(Lane(lanes[0].world_size, 0))
    return tuple(packed), tuple(moved.get(e.name) or e._replace(lane=0, offset=0) for e in entries)


def _close_gaps(members: Sequence[Entry], lane: Lane) -> tuple[Lane, list[int]]:
    boundaries: list[int] = []
    offsets, cursor = [], 0
    for entry in members:
        last = rank_at(lane, entry.offset + entry.numel - 1)
        for rank in range(len(boundaries), last + 1):
            boundaries.append(cursor + max(lane.boundary(rank) - entry.offset, 0))
        offsets.append(cursor)
        cursor = round_up(cursor + entry.numel)
    boundaries += [cursor] * (lane.world_size + 1 - len(boundaries))
    return lane_from_boundaries(boundaries), offsets
