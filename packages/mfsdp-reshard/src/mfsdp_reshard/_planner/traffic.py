"""The bytes that a whole job sends between each pair of ranks."""

from collections.abc import Iterator

import numpy as np

from . import routes
from .cells import Ints, overlaps
from .job import Job, Kind

# Routing this many source cells at a time keeps the arrays small.
_BATCH = 32


def traffic(job: Job) -> Ints:
    """Bytes by sender and receiver. The diagonal is what each rank keeps."""
    size = len(job.node_of)
    total = np.zeros(size * size, np.int64)
    for kind in job.kinds:
        for pieces in _batches(kind):
            elements = (pieces.stop - pieces.start).prod(1)
            across = routes.across_nodes(kind, pieces)
            for hops in (across, routes.within_nodes(kind, pieces, job.node_of)):
                kept = hops.sender == hops.receiver
                width = np.where(kept, kind.destination.dtype.itemsize, kind.wire_dtype.itemsize)
                np.add.at(total, hops.sender * size + hops.receiver, elements[hops.piece] * width)
    return total.reshape(size, size)


def least_across_nodes(job: Job) -> int:
    """The bytes that nodes want and do not hold: no route can send fewer between nodes."""
    total = 0
    for kind in job.kinds:
        have, want = kind.source.cells, kind.destination.cells
        shared = overlaps(have, np.arange(len(have)), want, np.arange(len(want)))
        # Floats make the product fast, and hold these small counts exactly.
        lacking = (have.replica_count == 0).astype(float) @ (want.replica_count > 0).astype(float).T
        elements = int((shared * lacking.astype(np.int64)).sum())
        total += elements * len(kind.names) * kind.wire_dtype.itemsize
    return total


def _batches(kind: Kind) -> Iterator[routes.Pieces]:
    rows, columns = np.arange(len(kind.source.cells)), np.arange(len(kind.destination.cells))
    for first in range(0, len(rows), _BATCH):
        if len(pairs := routes.overlapping_pairs(kind, rows[first : first + _BATCH], columns)):
            yield routes.cut_pieces(kind, pairs)
