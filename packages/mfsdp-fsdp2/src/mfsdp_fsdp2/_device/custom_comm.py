"""Runs a user's FSDP2 collectives in place of the backend's, and their reduce-scatter input fn."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from mfsdp_comm import Backend, Handle

from .._integers import ceil_div


class _Done(Handle):
    def wait(self) -> None:
        pass


class CustomAxis:
    """The user's operation may need memory from its own `allocate`, so data is staged there."""

    def __init__(self, backend: Backend, comm: Any) -> None:
        self.rank, self.world_size = backend.rank, backend.world_size
        self.all_reduce = backend.all_reduce
        self._group, self._comm = backend.group, comm

    def all_gather(
        self, output: torch.Tensor, shard: torch.Tensor, *, counts: Sequence[int] | None, tag: str
    ) -> Handle:
        parts = self._split(output, counts)
        staged = self._allocate(self.world_size * max(map(len, parts)), output)
        rows = staged.view(self.world_size, staged.numel() // self.world_size)
        _copy_padded(rows[self.rank], shard)
        work = self._comm(
            output_tensor=staged, input_tensor=rows[self.rank], group=self._group, async_op=False
        )
        _wait_for(work)
        for part, row in zip(parts, rows, strict=True):
            part.copy_(row[: len(part)])
        return _Done()

    def reduce_scatter(
        self, shard: torch.Tensor, full: torch.Tensor, *, counts: Sequence[int] | None, tag: str
    ) -> Handle:
        parts = self._split(full, counts)
        width = max(map(len, parts))
        staged = self._allocate(self.world_size * width, full)
        for part, row in zip(parts, staged.view(self.world_size, width), strict=True):
            _copy_padded(row, part)
        reduced = self._allocate(width, full)
        work = self._comm(
            output_tensor=reduced, input_tensor=staged, group=self._group, op=dist.ReduceOp.SUM
        )
        _wait_for(work)
        shard.copy_(reduced[: len(shard)])
        return _Done()

    def _split(self, whole: torch.Tensor, counts: Sequence[int] | None) -> Sequence[torch.Tensor]:
        return whole.split(list(counts)) if counts else whole.tensor_split(self.world_size)

    def _allocate(self, numel: int, like: torch.Tensor) -> torch.Tensor:
        memory: torch.Tensor = self._comm.allocate((numel,), dtype=like.dtype, device=like.device)
        return memory


def _wait_for(work: object) -> None:
    """A user's collective returns a `Work` only if it has not finished."""
    if isinstance(work, dist.Work):
        work.wait()


def _copy_padded(row: torch.Tensor, values: torch.Tensor) -> None:
    row[: len(values)].copy_(values)
    row[len(values) :].zero_()  # or NCCL's check for NaNs could find some


class CustomReplicas:
    """The replicate axis, whose all-reduce works in place."""

    def __init__(self, backend: Backend, comm: Any) -> None:
        self.rank, self.world_size = backend.rank, backend.world_size
        self.all_gather, self.reduce_scatter = backend.all_gather, backend.reduce_scatter
        self._group, self._comm = backend.group, comm

    def all_reduce(self, tensor: torch.Tensor, *, tag: str) -> Handle:
        work = self._comm(tensor=tensor, group=self._group, op=dist.ReduceOp.SUM)
        _wait_for(work)
        return _Done()


def through_input_fn(
    input_fn: Callable[..., Callable[[torch.Tensor], None]],
    gradients: Sequence[torch.Tensor],
    dims: Sequence[int],
    ranks: int,
    dtype: torch.dtype,
) -> list[torch.Tensor]:
    """The gradients as `input_fn` leaves them in FSDP2's buffer, which has a row for each rank."""
    wholes = [torch.atleast_1d(each) for each in gradients]
    padded = [
        (*each.shape[:dim], ceil_div(each.shape[dim], ranks), *each.shape[dim + 1 :])
        for each, dim in zip(wholes, dims, strict=True)
    ]
    widths = list(map(math.prod, padded))
    copy_in = input_fn(list(wholes), shard_dims=list(dims), world_size=ranks)
    rows = wholes[0].new_empty((ranks, sum(widths)), dtype=dtype)
    copy_in(rows.view(-1))
    result = []
    for index, (shards, dim) in enumerate(zip(rows.split(widths, dim=1), dims, strict=True)):
        whole = shards.view(ranks, *padded[index]).movedim(0, dim).flatten(dim, dim + 1)
        result.append(whole.narrow(dim, 0, wholes[index].shape[dim]).view_as(gradients[index]))
    return result
