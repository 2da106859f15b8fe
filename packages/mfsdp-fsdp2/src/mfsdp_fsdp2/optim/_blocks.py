"""Splits a parameter into blocks that no rank boundary cuts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch

from .._integers import ceil_div
from .._tensor import Cut, Sharding

# Elements updated at once. It bounds the fp32 temporaries; on a CPU they then stay in cache.
_CHUNK_NUMEL = {"cpu": 2**17}
_ACCELERATOR_CHUNK_NUMEL = 2**24


class Blocks:
    """Blocks run along a row, flattened, and the last of each row may be short.

    A row is one index of the dimension that data parallelism cuts: 0, unless the user chose
    another. The scales have the parameter's dimensions, and the same cuts.
    """

    def __init__(self, shape: torch.Size, sharding: Sharding | None, size: int) -> None:
        cuts = sharding.cuts if sharding else ()
        row_dim = next((cut.dim for cut in cuts if not cut.stock), 0)
        before, after = range(row_dim), range(row_dim + 1, len(shape))
        longer_before = math.prod(shape[:row_dim]) > math.prod(shape[row_dim + 1 :])
        self._dims = before if before and (longer_before or not after) else after
        self._shape, self._size = shape, size
        _, length, _ = self._fold(shape)
        sizes = [1 if dim in self._dims else each for dim, each in enumerate(shape)]
        sizes[self._dims[0]] = ceil_div(length, size)
        self.scales_shape = torch.Size(sizes)
        self.scales_sharding = sharding and Sharding(
            sharding.mesh, self.scales_shape, tuple(map(self._cut_of_scales, cuts))
        )

    def chunks(
        self, values: Sequence[torch.Tensor], scales: Sequence[torch.Tensor]
    ) -> Iterator[tuple[list[torch.Tensor], list[torch.Tensor]]]:
        """Matching views of contiguous local tensors, as (outer, blocks, block, inner)."""
        outer, length, inner = self._fold(values[0].shape)
        full, rest = divmod(length, self._size)
        limit = _CHUNK_NUMEL.get(values[0].device.type, _ACCELERATOR_CHUNK_NUMEL)
        for first, count, size in ((0, full, self._size), (full, 1, rest)):
            if not count * size:
                continue
            views = [
                each.view(outer, length, inner)
                .narrow(1, first * self._size, count * size)
                .unflatten(1, (count, size))
                for each in values
            ]
            views += [each.view(outer, -1, 1, inner).narrow(1, first, count) for each in scales]
            dim = 0 if outer >= count else 1
            span = max(1, limit * views[0].size(dim) // views[0].numel())
            for parts in zip(*(view.split(span, dim) for view in views), strict=True):
                yield list(parts[: len(values)]), list(parts[len(values) :])

    def _fold(self, shape: torch.Size) -> tuple[int, int, int]:
        start, stop = self._dims.start, self._dims.stop
        return math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])

    def _cut_of_scales(self, cut: Cut) -> Cut:
        """Tensor parallelism may cut across rows, provided that it cuts between blocks."""
        if cut.dim not in self._dims:
            return cut
        if len(cut.bounds) == 2:  # one rank
            return cut._replace(bounds=(0, self.scales_shape[cut.dim]))
        stride = math.prod(self._shape[cut.dim + 1 : self._dims.stop])
        fitting = math.gcd(*(bound * stride for bound in cut.bounds[:-1]))
        if cut.dim != self._dims[0] or fitting % self._size:
            cure = "Train it with torch.optim.AdamW"
            if cut.dim == self._dims[0]:
                cure = f"Give its parameter group a block_size that divides {fitting}"
            raise ValueError(
                f"Tensor parallelism cuts dimension {cut.dim} of a parameter of shape "
                f"{tuple(self._shape)} at {cut.bounds[1:-1]}, inside AdamW8bit's blocks of "
                f"{self._size}. {cure}."
            )
        return cut._replace(
            bounds=tuple(ceil_div(bound * stride, self._size) for bound in cut.bounds)
        )
