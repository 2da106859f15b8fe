"""Gives whole tensors to ranks, and lays them out in one uneven lane."""

import heapq
import math
import numbers
from collections import deque
from collections.abc import Callable, Sequence

from ._integers import ALIGNMENT, Shape, ceil_div, round_up
from ._lane import Lane, lane_from_boundaries
from ._packing import Item

Cost = Callable[[str, tuple[int, ...]], float]


def as_load(value: object, what: str) -> float:
    if type(value) is int and value >= 0:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number, not {value!r}.")
    load = int(value) if isinstance(value, numbers.Integral) else float(value)
    if not 0 <= load < math.inf:
        raise ValueError(f"{what} must be finite and not negative, not {value!r}.")
    return load


def cost_of(name: str, shape: Shape, cost: Cost | None) -> float:
    if cost is None:
        return math.prod(shape)
    return as_load(cost(name, shape), f"The cost of {name!r}")


def assign_owners(
    items: Sequence[Item], costs: Sequence[float], loads: Sequence[float]
) -> dict[int, list[Item]]:
    """Deal out the costliest item first, each to the rank that carries least so far."""
    # Elements break ties, so that tensors of no cost still spread out.
    ranks = [(load, 0, rank) for rank, load in enumerate(loads)]
    heapq.heapify(ranks)
    owned: dict[int, list[Item]] = {}
    for item in sorted(items, key=lambda item: (-costs[item.number], -item.numel)):
        load, numel, rank = ranks[0]
        heapq.heapreplace(ranks, (load + costs[item.number], numel + item.numel, rank))
        owned.setdefault(rank, []).append(item)
    return owned


def plan_owner_lane(
    owned: dict[int, list[Item]], fillers: Sequence[Item], world_size: int
) -> tuple[Lane, dict[int, int]]:
    """Lay out each rank's whole tensors in turn. `fillers` may be cut, and top up small shards."""
    level = _water_level(owned, fillers, world_size)
    waiting = deque(fillers)
    offsets: dict[int, int] = {}
    boundaries, cursor = [0], 0
    filler = None  # The last tensor placed, if a boundary may cut it.
    for rank in range(world_size):
        start = boundaries[-1]
        for item in owned.get(rank, ()):
            # A filler is contiguous, so all that is left of it comes before these.
            offsets[item.number], cursor, filler = cursor, round_up(cursor + item.numel), None
        is_last = rank == world_size - 1
        while waiting and (is_last or cursor < start + level):
            filler = waiting.popleft()
            offsets[filler.number], cursor = cursor, round_up(cursor + filler.numel)
        stop = cursor
        if filler is not None and not is_last and cursor > start + level:
            offset, step = offsets[filler.number], math.lcm(filler.step, ALIGNMENT)
            stop = min(cursor, offset + round_up(start + level - offset, step))
        boundaries.append(stop)
    return lane_from_boundaries(boundaries), offsets


def _water_level(owned: dict[int, list[Item]], fillers: Sequence[Item], world_size: int) -> int:
    """The size that the smallest shards reach when the fillers are poured over them."""
    sizes = sorted((_aligned_numel(items) for items in owned.values()), reverse=True)
    total, ranks = sum(sizes) + _aligned_numel(fillers), world_size
    for size in sizes:
        if size * ranks > total:  # This shard stands above the level, and takes no more.
            total, ranks = total - size, ranks - 1
    return ceil_div(total, ranks)


def _aligned_numel(items: Sequence[Item]) -> int:
    return sum(round_up(item.numel) for item in items)
