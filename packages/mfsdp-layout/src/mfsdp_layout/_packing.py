"""Places tensors in one even lane whose shard size is given."""

import math
from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import NamedTuple

from ._integers import ALIGNMENT, round_up

# A tensor's start stays aligned unless that makes its cuts coarser than both of these.
_COARSE_NUMEL = 1 << 16
_COARSE_FRACTION = 8


class Item(NamedTuple):
    """A tensor as the planner sees it: boundaries may cut it at multiples of `step`."""

    step: int
    numel: int
    number: int


def make_item(number: int, numel: int, atom: int) -> Item:
    # Boundaries are aligned, so a cut tensor starts aligned if it is cut at aligned distances.
    step = math.lcm(atom, ALIGNMENT)
    if step > _COARSE_NUMEL and step * _COARSE_FRACTION > numel:
        step = atom
    return Item(min(step, round_up(numel)), numel, number)


def pack(items: Sequence[Item], shard: int, world_size: int) -> list[int] | None:
    """Return an offset for each item, placing them in order, or None if they do not fit."""
    capacity = shard * world_size
    gaps: list[tuple[int, int]] = []  # (size, start), sorted
    offsets, cursor = [], 0
    for step, numel, _ in items:
        if gaps and gaps[-1][0] >= numel:
            size, start = gaps.pop(bisect_left(gaps, (numel, 0)))
            used = round_up(numel)
            if size > used:
                insort(gaps, (size - used, start + used))
            offsets.append(start)
            continue
        room = shard - cursor % shard
        start = cursor
        if numel > room:
            start += room % step
            if shard % step and start + numel > cursor + room + shard:
                insort(gaps, (room, cursor))
                cursor += room
                start = cursor + (shard % step if numel > shard else 0)
                if start + numel > cursor + 2 * shard:
                    return None
            if start > cursor:
                insort(gaps, ((start - cursor) // ALIGNMENT * ALIGNMENT, cursor))
        cursor = round_up(start + numel)
        if cursor > capacity:
            return None
        offsets.append(start)
    return offsets
