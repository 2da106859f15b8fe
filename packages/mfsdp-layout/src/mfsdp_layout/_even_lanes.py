"""Chooses the even lanes of a group and their shard sizes."""

import math
from collections.abc import Sequence

from ._integers import ALIGNMENT, ceil_div, round_up
from ._lane import Lane
from ._packing import Item, pack

MIN_SAVING = 1 << 18


def plan_even_lanes(
    items: Sequence[Item], world_size: int, max_lanes: int
) -> list[tuple[Lane, dict[int, int]]]:
    items = sorted(items, key=lambda item: (-item.step, -item.numel))
    least = ceil_div(sum(item.numel for item in items), world_size)
    units = {ALIGNMENT: None}
    for item in sorted(items, key=lambda item: -item.numel):
        units[math.lcm(max(units), item.step)] = None
    found = []
    for unit in units:
        shard = round_up(least, unit)
        while (offsets := pack(items, shard, world_size)) is None:
            shard = round_up(shard + 1 + shard // 64, unit)
        found.append((shard, offsets))
    shard, offsets = min(found)
    placed = {item.number: offset for item, offset in zip(items, offsets, strict=True)}
    return [(Lane(world_size, shard * world_size), placed)]
