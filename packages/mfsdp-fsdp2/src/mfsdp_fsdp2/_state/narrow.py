"""A reduce-scatter in fp32 that sends 16-bit gradients as autograd made them.

An all-to-all brings each rank its part of every rank's gradients, and it sums those in fp32. That
is half the traffic at the same precision, in a slot of the same size.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from mfsdp_comm import Axis, Backend, DBuffer, Transition
from mfsdp_layout import GlobalLayout

from .._device.mesh import DataParallel
from .._device.slots import aligned
from .strategy import SCATTERED, UNREDUCED


class NarrowBuffers(NamedTuple):
    sent: DBuffer
    received: DBuffer  # in each lane, a row from each rank
    summed: DBuffer  # reuses the memory of `sent`, once the all-to-all has read it


class NarrowScatter:
    def __init__(
        self, layout: GlobalLayout, mesh: DataParallel, axes: Sequence[Axis], dtype: torch.dtype
    ) -> None:
        self._layout, self._axes, self.dtype = layout, axes, dtype
        self._whole, self._part = mesh.states(UNREDUCED), mesh.states(SCATTERED)
        sent = DBuffer.numel(layout, axes, self._whole) * dtype.itemsize
        summed = DBuffer.numel(layout, axes, self._part) * torch.float32.itemsize
        self._received_at = aligned(max(sent, summed))
        self.nbytes = self._received_at + sent

    @staticmethod
    def suits(layout: GlobalLayout, mesh: DataParallel, axis: Axis) -> bool:
        """In an uneven lane, the rank with the largest part would receive many times the lane."""
        return (
            isinstance(axis, Backend)
            and axis.prefers_all_to_all
            and mesh.count(mesh.shard_dims) > 1
            and all(lane.is_even for lane in layout.lanes)
        )

    def buffers(self, memory: torch.Tensor) -> NarrowBuffers:
        front, back = memory[: self._received_at], memory[self._received_at : self.nbytes]
        return NarrowBuffers(
            DBuffer(self._layout, self._axes, self._whole, front.view(self.dtype)),
            DBuffer(self._layout, self._axes, self._whole, back.view(self.dtype)),
            DBuffer(self._layout, self._axes, self._part, front.view(torch.float32)),
        )

    def run(self, buffers: NarrowBuffers, tag: str, issued: list[Transition[Any]]) -> DBuffer:
        """Call on a side stream, which waits for the transfer."""
        backend, (sent, received, summed) = self._axes[0], buffers
        assert isinstance(backend, Backend)
        for rows, lane in zip(received.lanes, sent.lanes, strict=True):
            issued.append(Transition(summed, [backend.all_to_all(rows, lane, tag=tag)]))
        for transition in issued:
            transition.wait()
        for rows, lane in zip(received.lanes, summed.lanes, strict=True):
            torch.sum(rows.view(backend.world_size, len(lane)), 0, dtype=lane.dtype, out=lane)
        return summed
