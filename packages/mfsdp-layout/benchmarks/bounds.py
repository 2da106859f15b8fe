"""Slow, obviously right bounds on the shard size. They share no code with the planner.

A tensor is given as (elements, elements in one atom).
"""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import count, permutations, product

Tensor = tuple[int, int]


def optimal_single_lane(tensors: Sequence[Tensor], world_size: int) -> int:
    """The smallest aligned shard size, by trying every size, order and aligned offset."""
    orders = set(permutations(tensors))
    return next(
        shard for shard in count(16, 16) if any(_fits(order, shard, world_size) for order in orders)
    )


def _fits(order: Sequence[Tensor], shard: int, world_size: int) -> bool:
    # Within one order, ending as early as possible never hurts the tensors that follow.
    end = 0
    for numel, atom in order:
        for start in range(math.ceil(end / 16) * 16, shard * world_size - numel + 1, 16):
            cuts = range((start // shard + 1) * shard, start + numel, shard)
            if all((cut - start) % atom == 0 for cut in cuts):
                end = start + numel
                break
        else:
            return False
    return True


def two_lane_floor(tensors: Sequence[Tensor], world_size: int) -> int:
    """A size that no pair of even lanes can beat, by trying every way to split the tensors."""
    # Leaving tensors out can only lower the floor, and shortens the search a great deal.
    total = sum(numel for numel, _ in tensors)
    kinds = sorted(Counter(t for t in tensors if t[0] > total / 10_000).items(), reverse=True)
    floors = {
        counts: _one_lane_floor(
            [(*tensor, n) for (tensor, _), n in zip(kinds, counts, strict=True) if n], world_size
        )
        for counts in product(*(range(n + 1) for _, n in kinds))
    }
    # The product is ordered so that the i-th split from the end is the i-th's complement.
    sizes = list(floors.values())
    best = min(first + second for first, second in zip(sizes, reversed(sizes), strict=True))
    return max(best, math.ceil(total / world_size))


def _one_lane_floor(kinds: Sequence[tuple[int, int, int]], world_size: int) -> int:
    """A tensor longer than two shards crosses two boundaries, so its atom divides the shard."""
    if not kinds:
        return 0
    least = max(sum(numel * n for numel, _, n in kinds) / world_size, *(k[1] for k in kinds))
    sizes, unit = [], 1
    for numel, atom, _ in [*kinds, (0, 1, 0)]:
        sizes.append(math.ceil(max(least, numel / 2) / unit) * unit)
        unit = math.lcm(unit, atom)
    return min(sizes)
