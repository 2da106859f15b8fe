"""Shares tensors out among even lanes, taking another lane only where it pays.

One lane with awkward row widths pads to their least common multiple. To avoid that, try a few
shard sizes that suit some of the widths, fill a lane of that size with whatever fits, and plan
the remainder with one lane fewer.
"""

import math
from collections import Counter
from collections.abc import Sequence

from ._integers import ALIGNMENT, ceil_div
from ._lane import Lane
from ._one_lane import Budget, Packed, packing_order, smallest_lane
from ._packing import Item, pack

# A further lane must save this many elements of the full buffer, and one part in this many.
MIN_SAVING = 1 << 16
_MIN_SAVING_FRACTION = 100

# Bounds on the search, which would otherwise be exponential in the number of row widths.
_MAX_SUBSETS = 32
_BASE_BUDGET = 12_000
_BUDGET_PER_TENSOR = 8
MOST_LANES = 6  # to get under a limit


def plan_even_lanes(
    items: Sequence[Item], world_size: int, max_lanes: int, limit: float = math.inf
) -> list[tuple[Lane, dict[int, int]]]:
    """Return lanes, each with the offsets of its items.

    There are more than `max_lanes` only if a rank would otherwise get over `limit` elements.
    """
    items = sorted(items, key=lambda item: (-item.numel, -item.step))
    allowance = _BASE_BUDGET + _BUDGET_PER_TENSOR * len(items)
    single = smallest_lane(items, world_size, Budget(allowance))
    assert single is not None
    best = [single]
    for count in range(2, len(items) + 1):
        size = _size(best)
        if count > (max_lanes if size <= limit else MOST_LANES):
            break
        price = max(ceil_div(MIN_SAVING, world_size), size // _MIN_SAVING_FRACTION)
        found = _best_lanes(items, world_size, count, Budget(allowance), size - price + 1)
        if found:
            best = found
        elif count > len(best) + 1 and size <= limit:
            break  # Two more lanes in a row have bought nothing.
    return [(Lane(world_size, shard * world_size), offsets) for shard, offsets in best]


def _size(lanes: Sequence[Packed]) -> int:
    return sum(lane.shard for lane in lanes)


def _best_lanes(
    items: Sequence[Item], world_size: int, count: int, budget: Budget, below: int
) -> list[Packed] | None:
    """The best `count` lanes found whose shard sizes add up to less than `below`."""
    budget.spend(len(items))
    if sum(item.numel for item in items) > (below - 1) * world_size:
        return None
    if count == 1:
        lane = smallest_lane(items, world_size, budget, below)
        return [lane] if lane else None
    best = None
    for shard in _first_lane_sizes(items, world_size, below):
        if budget.left <= 0:
            break
        if shard >= below:
            continue
        budget.spend(len(items))
        first, rest = _fill(items, world_size, shard)
        if first.offsets and rest:
            others = _best_lanes(rest, world_size, count - 1, budget, below - shard)
            if others:
                best = [first, *others]
                below = _size(best)
    return best


def _fill(items: Sequence[Item], world_size: int, shard: int) -> tuple[Packed, list[Item]]:
    """Put what fits into a lane of the given shard size. Return it and the items left over."""
    ordered = packing_order(items, shard)
    placed = zip(ordered, pack(ordered, shard, world_size), strict=True)
    offsets = {item.number: offset for item, offset in placed if offset is not None}
    return Packed(shard, offsets), [item for item in items if item.number not in offsets]


def _first_lane_sizes(items: Sequence[Item], world_size: int, below: int) -> list[int]:
    """Shard sizes just around those that the tensors of a few steps would fill."""
    numel_by_step: Counter[int] = Counter()
    for step, numel, _ in items:
        numel_by_step[step] += numel
    sizes: list[int] = []
    for unit, chosen in _step_subsets(numel_by_step, below):
        suited = sum(numel for step, numel in numel_by_step.items() if unit % step == 0)
        for numel in suited, chosen:
            multiple = ceil_div(numel, unit * world_size)
            sizes += [unit * k for k in (multiple, multiple - 1, multiple + 1) if k]
    return list(dict.fromkeys(sizes))


def _step_subsets(numel_by_step: Counter[int], below: int) -> list[tuple[int, int]]:
    """(Least common multiple, elements) of subsets of the steps, weightiest steps first."""
    subsets = [(ALIGNMENT, 0)]
    for step, numel in numel_by_step.most_common():
        grown = [(math.lcm(unit, step), total + numel) for unit, total in subsets]
        subsets += [(unit, total) for unit, total in grown if unit < below]
        if len(subsets) > _MAX_SUBSETS:
            break
    return subsets[1:]
