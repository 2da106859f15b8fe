"""Runs a user's FSDP2 all-gather or reduce-scatter in place of the backend's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from mfsdp_comm import Backend, Handle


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
        rows[self.rank, : len(shard)].copy_(shard)
        work = self._comm(
            output_tensor=staged, input_tensor=rows[self.rank], group=self._group, async_op=False
        )
        if isinstance(work, dist.Work):
            work.wait()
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
            row[: len(part)].copy_(part)
        reduced = self._allocate(width, full)
        work = self._comm(
            output_tensor=reduced, input_tensor=staged, group=self._group, op=dist.ReduceOp.SUM
        )
        if isinstance(work, dist.Work):
            work.wait()
        shard.copy_(reduced[: len(shard)])
        return _Done()

    def _split(self, whole: torch.Tensor, counts: Sequence[int] | None) -> Sequence[torch.Tensor]:
        return whole.split(list(counts)) if counts else whole.tensor_split(self.world_size)

    def _allocate(self, numel: int, like: torch.Tensor) -> torch.Tensor:
        memory: torch.Tensor = self._comm.allocate((numel,), dtype=like.dtype, device=like.device)
        return memory
