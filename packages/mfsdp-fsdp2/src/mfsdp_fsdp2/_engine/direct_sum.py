"""A reduction with fewer passes over memory, for a backend that maps its peers' slots.

Only the rows that peers own go into the slot. This rank's own rows stay where autograd left them,
and are added to the peers' straight into the store. The bits are those of the usual way.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from mfsdp_comm import Axis, Backend, DBuffer, Transition
from mfsdp_layout import GlobalLayout

from .. import _compat as compat
from .mesh import DataParallel
from .parameter import ManagedParameter

# Each parameter costs a few calls here, so on average a smaller one loses more than it saves.
_SMALLEST_MEAN_BYTES = 256 << 10
# A sum of this size is still in the cache when it is scaled.
_CHUNK_BYTES = 1 << 20


class _Run(NamedTuple):
    """Consecutive elements of one gradient."""

    parameter: int
    in_gradient: slice
    in_lane: slice


class _Lane(NamedTuple):
    counts: tuple[int, ...]
    for_peers: list[_Run]  # placed in the whole lane
    own: list[_Run]  # placed in this rank's shard of it


class DirectSum:
    def __init__(
        self,
        parameters: Sequence[ManagedParameter],
        layout: GlobalLayout,
        backend: Backend,
        dtype: torch.dtype,
    ) -> None:
        self._backend = backend
        keys, chunk = [each.key for each in parameters], _CHUNK_BYTES // dtype.itemsize
        self._lanes = [
            _plan_lane(layout, lane, keys, backend.rank, chunk) for lane in range(len(layout.lanes))
        ]

    def copy_in(self, gradients: Sequence[torch.Tensor], full: DBuffer) -> None:
        """`gradients` are flat, one for each parameter."""
        for lane, memory in zip(self._lanes, full.lanes, strict=True):
            for parameter, in_gradient, in_lane in lane.for_peers:
                memory[in_lane].copy_(gradients[parameter][in_gradient])

    def reduce(
        self,
        gradients: Sequence[torch.Tensor],
        full: DBuffer,
        result: DBuffer,
        scale: float,
        tag: str,
    ) -> Transition[None]:
        """The operation owns `result`, and the gradients with rows here, until the wait."""
        handles = []
        for lane, memory, total in zip(self._lanes, full.lanes, result.lanes, strict=True):
            addends = [(gradients[run.parameter][run.in_gradient], run.in_lane) for run in lane.own]
            add_up = partial(_add_up, addends, total, scale)
            handles.append(
                self._backend.reduce_scatter_with(add_up, memory, counts=lane.counts, tag=tag)
            )
        return Transition(None, handles)  # it stays with the slot, which outlives the model


def plan_direct_sum(
    parameters: Sequence[ManagedParameter],
    layout: GlobalLayout,
    mesh: DataParallel,
    axes: Sequence[Axis],
    dtype: torch.dtype,
) -> DirectSum | None:
    """None where it would not pay, or where more than a sum lies between autograd and the store."""
    backend = mesh.backend
    nbytes = sum(each.piece_shape.numel() for each in parameters) * dtype.itemsize
    suits = (
        backend.maps_peers
        and tuple(axes) == (backend,)
        and layout.world_size == backend.world_size > 1
        and dtype is parameters[0].sharded.dtype
        and dtype in (torch.float32, torch.float64)  # the backend rounds shorter ones only once
        and not any(each.dim for each in parameters)
        and nbytes >= _SMALLEST_MEAN_BYTES * len(parameters)
    )
    return DirectSum(parameters, layout, backend, dtype) if suits else None


def take_gradients(local: dict[int, torch.Tensor]) -> list[torch.Tensor]:
    """Empty `local` into flat tensors, by index, whose memory nobody else can reach.

    The sum runs at a later wait. By then a custom backward may have reused a buffer that it kept.
    """
    # Unlike a view, `.data` lets go of the tensor that it came from.
    flat = [local.pop(index).reshape(-1).data for index in range(len(local))]
    unshared = _holders(torch.empty(1, device="cpu"))
    return [each if _holders(each) == unshared else each.clone() for each in flat]


def _holders(tensor: torch.Tensor) -> tuple[int, int, bool]:
    storage = tensor.untyped_storage()
    # Memory that NumPy or another library shares is not resizable.
    return compat.storage_users(tensor), sys.getrefcount(storage), storage.resizable()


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
