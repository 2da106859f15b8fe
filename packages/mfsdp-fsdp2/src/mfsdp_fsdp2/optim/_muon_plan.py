"""Decides which rank orthogonalizes which matrix. Integers only, and alike on every rank."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

Box = tuple[range, ...]

# A bucket holds this many elements for each rank: 64 MiB in bf16.
BUCKET_NUMEL_PER_RANK = 2**25


class Matrix(NamedTuple):
    """Who holds what of one matrix."""

    shape: tuple[int, ...]
    boxes: dict[int, Box]  # by rank, without the ranks that hold nothing
    replicas: Sequence[tuple[int, ...]]  # by rank; those that are equal share one whole copy

    @property
    def is_cut(self) -> bool:
        return any(numel(box) < math.prod(self.shape) for box in self.boxes.values())

    def sources(self, owner: int) -> list[int]:
        """The ranks whose boxes make up the owner's copy."""
        return [rank for rank in self.boxes if self.replicas[rank] == self.replicas[owner]]


def numel(box: Box) -> int:
    return math.prod(map(len, box))


def cost(shape: Sequence[int]) -> int:
    """The multiplications in one Newton-Schulz iteration."""
    short, long = sorted(shape)
    return short * short * (2 * long + short)


def muon_cost(name: str, shape: Sequence[int]) -> int:
    """An `owner_cost` for `fully_shard`: the work of orthogonalizing, or else the size."""
    return cost(shape) if len(shape) == 2 else math.prod(shape)


def plan_buckets(matrices: Mapping[int, Matrix], ranks: int) -> list[dict[int, int]]:
    """Each bucket's matrices, by their keys, with their owners."""
    loads = [0] * ranks
    buckets = []
    for keys in _runs(matrices, BUCKET_NUMEL_PER_RANK * ranks):
        alike: dict[int, dict[int, Matrix]] = {}
        for key in keys:
            alike.setdefault(cost(matrices[key].shape), {})[key] = matrices[key]
        owners: dict[int, int] = {}
        for each_cost in sorted(alike, reverse=True):
            owners |= _match(alike[each_cost], _deal(alike[each_cost], each_cost, loads))
        buckets.append(dict(sorted(owners.items())))
    return buckets


def _runs(matrices: Mapping[int, Matrix], limit: int) -> Iterator[list[int]]:
    """Neighbours in the model are spread evenly over the ranks, so they share a bucket."""
    run: list[int] = []
    total = 0
    for key, matrix in matrices.items():
        if run and total + math.prod(matrix.shape) > limit:
            yield run
            run, total = [], 0
        run.append(key)
        total += math.prod(matrix.shape)
    if run:
        yield run


def _deal(matrices: Mapping[int, Matrix], each_cost: int, loads: list[int]) -> Counter[int]:
    """How many of these equally costly matrices each rank takes. Adds them to `loads`."""
    held = [0] * len(loads)
    for matrix in matrices.values():
        for rank, box in matrix.boxes.items():
            held[rank] += numel(box)
    queue = sorted((load, -held[rank], rank) for rank, load in enumerate(loads))
    quotas: Counter[int] = Counter()
    for _ in matrices:
        rank = queue[0][-1]
        quotas[rank] += 1
        loads[rank] += each_cost
        heapq.heapreplace(queue, (loads[rank], -held[rank], rank))
    return quotas


def _match(matrices: Mapping[int, Matrix], quotas: Counter[int]) -> dict[int, int]:
    """Fill the quotas, leaving each matrix where most of it is if there is room."""
    claims = sorted(
        (-numel(box), key, rank)
        for key, matrix in matrices.items()
        for rank, box in matrix.boxes.items()
    )
    owners = {}
    for _, key, rank in claims:
        if key not in owners and quotas[rank]:
            owners[key] = rank
            quotas[rank] -= 1
    unclaimed = [key for key in matrices if key not in owners]
    return owners | dict(zip(unclaimed, quotas.elements(), strict=True))
