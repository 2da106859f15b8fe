"""Finds a small shard size at which a set of tensors fits one even lane.

A tensor longer than two shards crosses two boundaries, so the shard size must be a multiple of
its step. Those tensors are always the largest few. The sizes worth trying are therefore the
multiples of a *unit*: the least common multiple of the steps of the k largest, for each k.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ._integers import ALIGNMENT, ceil_div, round_up
from ._packing import Item, pack

# The first stride up from a size that failed is one part in this many.
_FIRST_STRIDE = 1024


class Packed(NamedTuple):
    shard: int
    offsets: dict[int, int]  # by item number


@dataclass
class Budget:
    """How many more tensor placements a search may try.

    Work is counted, never timed: every rank must stop at the same point to get the same layout.
    """

    left: int

    def spend(self, placements: int) -> None:
        self.left -= placements


class Family(NamedTuple):
    """The multiples of `unit` from `least` up; smaller ones cannot hold the tensors."""

    least: int
    unit: int


def families(items: Sequence[Item], world_size: int) -> list[Family]:
    """Every family of shard sizes, most promising first. `items` are sorted, largest first."""
    total = sum(item.numel for item in items)
    floor = max(ceil_div(total, world_size), max(item.step for item in items))
    found, unit = [], ALIGNMENT
    for step, numel, _ in items:
        if unit % step:
            found.append(Family(round_up(max(floor, ceil_div(numel, 2)), unit), unit))
            unit = math.lcm(unit, step)
            if unit > total:
                return sorted(found)
    return sorted([*found, Family(round_up(floor, unit), unit)])


def smallest_lane(
    items: Sequence[Item], world_size: int, budget: Budget, below: float = math.inf
) -> Packed | None:
    """The best packing found with a shard size under `below`. Without a limit there is one."""
    best = None
    for family in families(items, world_size):
        if family.least >= below or (budget.left <= 0 and below < math.inf):
            break
        if found := _search(items, world_size, family, budget, below):
            best, below = found, found.shard
    return best


def _search(
    items: Sequence[Item], world_size: int, family: Family, budget: Budget, below: float
) -> Packed | None:
    """Take growing strides up a family until the tensors fit, then bisect back down."""
    shard, unit = family
    stride = round_up(ceil_div(shard, _FIRST_STRIDE), unit)
    failed = shard - unit
    while not (best := _try(items, world_size, shard, budget)):
        failed, shard, stride = shard, shard + stride, stride * 4
        if shard >= below:
            shard = (int(below) - 1) // unit * unit
            if shard <= failed or budget.left <= 0:
                return None
    while best.shard - failed > unit and budget.left > 0:
        shard = round_up((failed + best.shard) // 2, unit)
        if found := _try(items, world_size, shard, budget):
            best = found
        else:
            failed = shard
    return best


def packing_order(items: Sequence[Item], shard: int) -> list[Item]:
    """Tensors whose step divides `shard` go first: those of one step then abut exactly."""
    return sorted(items, key=lambda item: 0 if shard % item.step else -item.step)


def _try(items: Sequence[Item], world_size: int, shard: int, budget: Budget) -> Packed | None:
    budget.spend(len(items))
    items = packing_order(items, shard)
    offsets = {}
    for item, offset in zip(items, pack(items, shard, world_size), strict=True):
        if offset is None:
            return None
        offsets[item.number] = offset
    return Packed(shard, offsets)
