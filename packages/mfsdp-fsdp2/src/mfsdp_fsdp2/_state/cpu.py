"""Two shortcuts for gradients on a CPU. Neither changes a result, and neither would help a GPU.

The direct sum makes fewer passes over memory, on a backend that maps its peers' slots. Only the
rows that peers own go into the slot. This rank's own rows stay where autograd left them, and are
added to the peers' straight into the sharded gradient.

The other avoids page faults. Gradient memory is freed and taken again in every step, and glibc's
malloc returns large blocks, and the free top of its heap, to the system. Faulting them in again
4 KiB at a time costs several times as much as filling them.
"""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import sys
import weakref
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from mfsdp_comm import DBuffer, Transition
from mfsdp_layout import GlobalLayout

from .._device.mesh import DataParallel
from .._device.streams import InFlight, Issue
from .._device.timing import traced
from .parameter import ManagedParameter
from .reducer import Reducer, Reduction
from .references import take_exclusively
from .routes import GroupContext
from .settings import Settings
from .sharded_gradient import ShardedGradient

# Each parameter costs a few calls in a direct sum, so a smaller one loses more than it saves.
_SMALLEST_MEAN_BYTES = 256 << 10
# A sum of this size is still in the cache when it is scaled.
_CHUNK_BYTES = 1 << 20
_HUGE_PAGE_BYTES = 2 << 20


class _Run(NamedTuple):
    """Consecutive elements of one gradient."""

    parameter: int
    in_gradient: slice
    in_lane: slice


class _Lane(NamedTuple):
    counts: tuple[int, ...]
    for_peers: list[_Run]  # placed in the whole lane
    own: list[_Run]  # placed in this rank's shard of it


class CpuReducer(Reducer):
    """Sums directly where it can, and otherwise as `Reducer` does."""

    sharded: _CpuGradient

    def __init__(
        self,
        parameters: Sequence[ManagedParameter],
        layout: GlobalLayout,
        mesh: DataParallel,
        settings: Settings,
        context: GroupContext,
    ) -> None:
        super().__init__(parameters, layout, mesh, settings, context)
        self.sharded = _CpuGradient(parameters, layout, mesh, settings)
        self._lanes = self._plan_lanes() if self._suits_direct_sum() else None
        self._is_direct = False  # the reduction in flight

    def copy_in(self, gradients: dict[int, torch.Tensor], reduction: Reduction) -> Issue:
        self._is_direct = self._can_sum_directly(gradients)
        if not self._is_direct:
            return super().copy_in(gradients, reduction)
        full = reduction.slot.views(self, self._view).full
        # The sum runs at a later wait. By then a custom backward may have reused its workspace.
        flat = take_exclusively(gradients)
        traced("copy in", self.tag, self._copy_peers_rows, flat, full)
        return functools.partial(self._sum_directly, flat, full, self.sharded.for_overwriting())

    def store(self, reduction: InFlight) -> None:
        if self._is_direct:
            self.sharded.mark_overwritten()
        else:
            super().store(reduction)

    def _suits_direct_sum(self) -> bool:
        """Whether it would pay, and nothing but a sum lies between autograd and `.grad`."""
        backend, parameters = self._mesh.backend, self._parameters
        nbytes = sum(each.piece_shape.numel() for each in parameters) * self.dtype.itemsize
        return (
            backend.maps_peers
            and self._axes == (backend,)
            and self._layout.world_size == backend.world_size > 1
            and self.dtype is parameters[0].sharded.dtype
            # The backend sums shorter floats in higher precision, and rounds only once.
            and self.dtype in (torch.float32, torch.float64)
            and not any(each.dim for each in parameters)
            and nbytes >= _SMALLEST_MEAN_BYTES * len(parameters)
        )

    def _can_sum_directly(self, gradients: dict[int, torch.Tensor]) -> bool:
        """Each rank decides for itself: its peers see the same operation either way."""
        return (
            self._lanes is not None
            and self.sharded.is_uninitialized
            and self._settings.reduce_hook is None
            and len(gradients) == len(self._parameters)
            and all(type(each) is torch.Tensor for each in gradients.values())
        )

    def _plan_lanes(self) -> list[_Lane]:
        keys, chunk = [each.key for each in self._parameters], _CHUNK_BYTES // self.dtype.itemsize
        rank, lanes = self._mesh.backend.rank, range(len(self._layout.lanes))
        return [_plan_lane(self._layout, lane, keys, rank, chunk) for lane in lanes]

    def _copy_peers_rows(self, gradients: Sequence[torch.Tensor], full: DBuffer) -> None:
        for lane, memory in zip(self._lanes or (), full.lanes, strict=True):
            for parameter, in_gradient, in_lane in lane.for_peers:
                memory[in_lane].copy_(gradients[parameter][in_gradient])

    def _sum_directly(
        self,
        gradients: Sequence[torch.Tensor],
        full: DBuffer,
        result: DBuffer,
        issued: list[Transition[Any]],
    ) -> None:
        """The operation owns `result`, and the gradients with rows here, until the wait."""
        reduce = self._mesh.backend.reduce_scatter_with
        for lane, memory, total in zip(self._lanes or (), full.lanes, result.lanes, strict=True):
            addends = [(gradients[run.parameter][run.in_gradient], run.in_lane) for run in lane.own]
            add_up = functools.partial(_add_up, addends, total, self._scale())
            start = functools.partial(reduce, add_up, memory, counts=lane.counts, tag=self.tag)
            # No result: the transition stays with the slot, which outlives the model.
            issued.append(Transition(None, [start()]))


class _CpuGradient(ShardedGradient):
    """Asks for huge pages, and never frees the buffer that lies highest in malloc's heap.

    Malloc can only return the heap's top to the system. So while that buffer stays, whatever is
    freed below it needs no page faults when it is used again.
    """

    _highest: weakref.ref[torch.Tensor] | None = None  # shared, as the process has one heap

    def for_overwriting(self) -> DBuffer:
        """The buffer. It counts as uninitialized until `mark_overwritten`."""
        assert self.is_uninitialized
        return self._allocated().shard.buffer

    def mark_overwritten(self) -> None:
        self.is_uninitialized = False

    def free_if_cleared(self) -> bool:
        if self._buffer and not self._is_freed and self._is_highest(self._buffer.shard.flat):
            return False
        return super().free_if_cleared()

    def _reallocate(self, flat: torch.Tensor) -> None:
        super()._reallocate(flat)
        if sys.platform == "linux" and flat.nbytes >= _HUGE_PAGE_BYTES:
            _prefer_huge_pages(flat)
            self._note_address(flat)

    @classmethod
    def _is_highest(cls, flat: torch.Tensor) -> bool:
        return cls._highest is not None and cls._highest() is flat

    @classmethod
    def _note_address(cls, flat: torch.Tensor) -> None:
        highest = cls._highest() if cls._highest else None
        end_of_heap = _libc().sbrk(0)  # malloc's separate mappings lie beyond it
        if (0 if highest is None else highest.data_ptr()) < flat.data_ptr() < end_of_heap:
            cls._highest = weakref.ref(flat)


def _plan_lane(
    layout: GlobalLayout, lane: int, keys: Sequence[str], rank: int, chunk: int
) -> _Lane:
    boundaries = list(map(layout.lanes[lane].boundary, range(layout.world_size + 1)))
    plan = _Lane(tuple(stop - start for start, stop in pairwise(boundaries)), [], [])
    for parameter, key in enumerate(keys):
        index, offset = layout.locate(key)
        if index != lane:
            continue
        shape, rows = layout.shape(key), layout.rows(key, rank)
        first, last = (row * math.prod(shape[1:]) for row in (rows.start, rows.stop))
        for start, stop in ((0, first), (last, math.prod(shape))):
            if start < stop:
                plan.for_peers.append(_run(parameter, start, stop, offset))
        for start in range(first, last, chunk):
            stop = min(start + chunk, last)
            plan.own.append(_run(parameter, start, stop, offset - boundaries[rank]))
    return plan


def _run(parameter: int, start: int, stop: int, shift: int) -> _Run:
    return _Run(parameter, slice(start, stop), slice(start + shift, stop + shift))


def _add_up(
    addends: Sequence[tuple[torch.Tensor, slice]],
    result: torch.Tensor,
    scale: float,
    peers: Sequence[torch.Tensor],
) -> None:
    first, *others = peers
    for addend, place in addends:
        total = torch.add(addend.to(result.dtype), first[place], out=result[place])
        for other in others:
            total.add_(other[place])
        total.mul_(scale)


def _prefer_huge_pages(tensor: torch.Tensor) -> None:
    """Only advice: the system may decline."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        nbytes = (tensor.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _libc().madvise(tensor.data_ptr() + skipped, nbytes, mmap.MADV_HUGEPAGE)


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    libc.sbrk.argtypes, libc.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_ssize_t
    return libc
