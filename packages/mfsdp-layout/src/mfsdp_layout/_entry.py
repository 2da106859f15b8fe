"""Where one tensor lies in a layout, and the rules that a set of them must obey."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from ._integers import Shape, as_int, as_shape
from ._lane import Lane, rank_at
from ._placement import EvenChunks, Placement, as_placement, atom_numel, padded_numel


class Entry(NamedTuple):
    """A tensor that fills elements `offset:offset + numel` of lane number `lane`."""

    name: str
    shape: Shape
    placement: Placement
    lane: int
    offset: int

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def row_count(self) -> int:
        return self.shape[0] if self.shape else 1


def checked_entry(entry: Entry, lanes: Sequence[Lane]) -> Entry:
    """Return `entry` in plain ints, if it lies inside its lane and no atom of it is cut."""
    name, label = entry.name, repr(entry.name)
    entry = Entry(
        name,
        as_shape(name, entry.shape),
        as_placement(label, entry.placement),
        as_int(entry.lane, f"The lane of {label}", 0),
        as_int(entry.offset, f"The offset of {label}", 0),
    )
    if entry.lane >= len(lanes):
        raise ValueError(f"{label} is in lane {entry.lane}, but there are {len(lanes)} lanes.")
    lane, stop = lanes[entry.lane], entry.offset + entry.numel
    if stop > lane.numel:
        raise ValueError(f"{label} ends at element {stop} of a lane of {lane.numel}.")
    if stop > entry.offset:
        _check_cuts(entry, lane, stop)
        if isinstance(entry.placement, EvenChunks):
            _check_chunks(entry, lane)
    return entry


def _check_cuts(entry: Entry, lane: Lane, stop: int) -> None:
    cuts = range(rank_at(lane, entry.offset) + 1, rank_at(lane, stop - 1) + 1)
    atom = atom_numel(entry.shape, entry.placement)
    # Even boundaries are equally spaced: if the first two miss the atoms, all do.
    for rank in cuts[:2] if lane.is_even else cuts:
        if (lane.boundary(rank) - entry.offset) % atom:
            raise ValueError(
                f"Rank {rank}'s shard starts inside an atom of {entry.name!r}, "
                f"which is {entry.placement}."
            )


def _check_chunks(entry: Entry, lane: Lane) -> None:
    numel = padded_numel(entry.shape, lane.world_size)
    if entry.offset or lane != Lane(lane.world_size, numel):
        raise ValueError(
            f"{entry.name!r} is EvenChunks(), so it must start an even lane of {numel} elements."
        )


def check_disjoint(entries: Sequence[Entry]) -> None:
    spans = sorted((entry.lane, entry.offset, entry.numel, entry.name) for entry in entries)
    filled = [span for span in spans if span[2]]
    for (lane, offset, numel, name), (next_lane, next_offset, _, next_name) in pairwise(filled):
        if lane == next_lane and offset + numel > next_offset:
            raise ValueError(f"{name!r} and {next_name!r} overlap in lane {lane}.")
