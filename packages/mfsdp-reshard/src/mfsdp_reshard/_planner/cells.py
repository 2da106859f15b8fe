"""One side of one kind, as tables. See Note [Planning terms]."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .boxes import Box

Ints = NDArray[np.int64]


class Cells:
    """Disjoint boxes, each with its member ranks, indexed for routing many pieces at once.

    `members` lists each cell's ranks in turn, node by node. The ranks of one cell on one node
    are its *replicas* there.
    """

    def __init__(self, ranks_of: Mapping[Box, Sequence[int]], ndim: int, node_of: Ints) -> None:
        ranks_of = _disjoint(ranks_of, ndim)
        self.boxes = sorted(ranks_of)
        bounds = np.array(self.boxes, np.int64).reshape(len(self.boxes), ndim, 2)
        self.start, self.stop = bounds[..., 0], bounds[..., 1]
        self.volume = (self.stop - self.start).prod(1)

        self.count = np.array([len(ranks_of[box]) for box in self.boxes], np.int64)
        self.first = np.cumsum(self.count) - self.count
        cell = np.repeat(np.arange(len(self)), self.count)
        rank = np.array([rank for box in self.boxes for rank in ranks_of[box]], np.int64)
        self.members = rank[np.lexsort((rank, node_of[rank], cell))]
        self.has = np.zeros((len(self), len(node_of)), np.bool_)
        self.has[cell, rank] = True

        self.replica_count = np.zeros((len(self), int(node_of.max()) + 1), np.int64)
        np.add.at(self.replica_count, (cell, node_of[rank]), 1)
        self.first_replica = (
            self.first[:, None] + np.cumsum(self.replica_count, 1) - self.replica_count
        )
        present = self.replica_count > 0
        self.node_count = present.sum(1)
        self.nodes = np.argsort(~present, axis=1, kind="stable")
        self.node_place = np.cumsum(present, 1) - 1

        # The members again, one from each node in turn, so that neighbours share no link.
        place = np.arange(len(rank)) - self.first_replica[cell, node_of[self.members]]
        self.interleaved = self.members[np.lexsort((place, cell))]

    def __len__(self) -> int:
        return len(self.boxes)

    def of(self, rank: int) -> Ints:
        return np.flatnonzero(self.has[:, rank])

    def replica(self, cell: Ints, node: Ints, place: Ints) -> Ints:
        """`place` wraps around. Where the node has no replica, the result is some rank."""
        index = self.first_replica[cell, node] + place % np.maximum(
            self.replica_count[cell, node], 1
        )
        ranks: Ints = self.members.take(index, mode="clip")
        return ranks


def overlaps(left: Cells, rows: Ints, right: Cells, columns: Ints) -> Ints:
    """The elements that each of `left`'s `rows` shares with each of `right`'s `columns`."""
    shared = np.ones((len(rows), len(columns)), np.int64)
    for dim in range(left.start.shape[1]):
        start = np.maximum.outer(left.start[rows, dim], right.start[columns, dim])
        stop = np.minimum.outer(left.stop[rows, dim], right.stop[columns, dim])
        shared *= np.maximum(stop - start, 0)
    return shared


def _disjoint(ranks_of: Mapping[Box, Sequence[int]], ndim: int) -> Mapping[Box, Sequence[int]]:
    """The same holdings, cut along every box's edges if any two boxes overlap."""
    if len(ranks_of) < 2:
        return ranks_of
    edges = [sorted({edge for box in ranks_of for edge in box[dim]}) for dim in range(ndim)]
    places = [{edge: place for place, edge in enumerate(each)} for each in edges]

    def on_grid(box: Box) -> tuple[Any, ...]:
        return tuple(slice(at[a], at[b]) for at, (a, b) in zip(places, box, strict=True))

    depth = np.zeros([len(each) for each in edges], np.int32)
    for box in ranks_of:
        depth[on_grid(box)] += 1
    if depth.max() == 1:
        return ranks_of
    steps = [list(itertools.pairwise(each)) for each in edges]
    refined: dict[Box, list[int]] = {}
    for box, ranks in ranks_of.items():
        spans = (each[span] for each, span in zip(steps, on_grid(box), strict=True))
        for cell in itertools.product(*spans):
            refined.setdefault(cell, []).extend(ranks)
    return refined
