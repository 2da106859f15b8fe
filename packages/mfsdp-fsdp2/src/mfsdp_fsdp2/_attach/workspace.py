"""The communication memory that stock FSDP2's units take turns to use."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from mfsdp_comm import Backend
from torch.distributed.fsdp import MixedPrecisionPolicy

from .. import _compat as compat
from .._device.slots import SlotPool, aligned


class Workspace:
    """One backend and its slots, for the units that gather and reduce over its ranks."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.gather_slots, self.reduce_slots = SlotPool(backend), SlotPool(backend)
        self.gathering: list[compat.StockUnit] = []
        self.reducing: list[compat.StockUnit] = []
        self.prefetches_by_list = False
        self._watched: list[tuple[weakref.ref[torch.Tensor], Callable[[], None]]] = []
        self._prepared = False
        self._watched_backward = compat.NO_GRAPH_TASK

    def prepare(self) -> None:
        """Allocate at first use, when dtypes, freezing and prefetching are settled. Collective."""
        if self._prepared:
            return
        # One gather is being copied out while the prefetched ones are under way.
        ahead = max(unit.prefetch_depth() for unit in self.gathering)
        live, self.prefetches_by_list = 1 + max(1, ahead), ahead > 0
        gathers = sorted(map(_gather_bytes, self.gathering), reverse=True)[:live]
        largest = max(map(_reduce_bytes, self.reducing), default=0)
        depth = max((unit.reduce_depth() for unit in self.reducing), default=0)
        reduces = [largest] * depth if largest else []
        self.backend.reserve(gathers + reduces)
        with compat.NoGradGuard():
            for slots, sizes in ((self.gather_slots, gathers), (self.reduce_slots, reduces)):
                for nbytes in sizes:
                    slots.add(nbytes)
        self._prepared = True

    def end_when_dropped(self, tensor: torch.Tensor, end_loan: Callable[[], None]) -> None:
        self._watched.append((weakref.ref(tensor), end_loan))

    def end_dropped_loans(self) -> None:
        for reference, end_loan in self._watched:
            if reference() is None:
                end_loan()
        self._watched = [entry for entry in self._watched if entry[0]() is not None]

    def finish_after_backward(self) -> None:
        backward = compat.graph_task_id()
        if backward == compat.NO_GRAPH_TASK:  # Pipeline schedules reduce outside autograd.
            self._finish()
        elif backward != self._watched_backward:
            self._watched_backward = backward
            compat.after_graph_task(self._finish)

    def _finish(self) -> None:
        # On GPUs this is where ranks compare the step's operations, before the optimizer runs.
        self.backend.exchange(b"", tag="end of backward")
        self.backend.step_finished()


def _gather_bytes(unit: compat.StockUnit) -> int:
    shard = sum(
        numel * _compute_dtype(parameter, policy).itemsize
        for numel, parameter, policy in unit.padded_parameters()
    )
    return _whole_bytes(unit, shard)


def _reduce_bytes(unit: compat.StockUnit) -> int:
    shard = sum(
        numel * _reduce_dtype(parameter, policy).itemsize
        for numel, parameter, policy in unit.padded_parameters()
        if parameter.requires_grad
    )
    return _whole_bytes(unit, shard)


def _compute_dtype(parameter: torch.Tensor, policy: MixedPrecisionPolicy) -> torch.dtype:
    cast = policy.param_dtype if parameter.is_floating_point() else None
    return cast or parameter.dtype


def _reduce_dtype(parameter: torch.Tensor, policy: MixedPrecisionPolicy) -> torch.dtype:
    if compat.FOLLOWS_GRAD_DTYPE:
        return policy.reduce_dtype or parameter.grad_dtype or parameter.dtype
    return policy.reduce_dtype or _compute_dtype(parameter, policy)


def _whole_bytes(unit: compat.StockUnit, shard_bytes: int) -> int:
    group = unit.shard_group()
    assert group is not None
    return aligned(shard_bytes * group.size())
