"""Places tensors in one even lane whose shard size is given."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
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


def pack(items: Sequence[Item], shard: int, world_size: int) -> Iterator[int | None]:
    """Place `items` in order. Yield each one's offset, or None if it had to be left out."""
    capacity = shard * world_size
    gaps: list[tuple[int, int]] = []  # (size, start) of the unused stretches, smallest first
    cursor = 0
    for step, numel, _ in items:
        if gaps and gaps[-1][0] >= numel:
            yield _take_tightest_gap(gaps, numel)
            continue
        start = _first_start(cursor, step, numel, shard)
        if start is None or start + numel > capacity:
            yield None
            continue
        if start > cursor:
            _add_gap(gaps, cursor, start, shard)
        cursor = round_up(start + numel)
        yield start


def _first_start(cursor: int, step: int, numel: int, shard: int) -> int | None:
    """The lowest offset from `cursor` on at which no boundary cuts an atom, if there is one."""
    room = shard - cursor % shard
    if numel <= room:
        return cursor
    # Begin a whole number of steps before the next boundary. If the shard size is a multiple
    # of the step, later boundaries then fall well too; if not, the tensor must end before them.
    head = room - room % step
    if shard % step == 0 or numel - head <= shard:
        return cursor + room - head
    if numel - (shard - shard % step) <= shard:
        return cursor + room + shard % step
    return None


def _add_gap(gaps: list[tuple[int, int]], start: int, stop: int, shard: int) -> None:
    """Record unused space, split at a boundary so that whatever fits in a gap is never cut."""
    boundary = min(round_up(start + 1, shard), stop)
    for low, high in (start, boundary), (boundary, stop):
        if size := (high - low) // ALIGNMENT * ALIGNMENT:
            insort(gaps, (size, low))


def _take_tightest_gap(gaps: list[tuple[int, int]], numel: int) -> int:
    size, start = gaps.pop(bisect_left(gaps, (numel, 0)))
    if size > (used := round_up(numel)):
        insort(gaps, (size - used, start + used))
    return start
