"""How autograd's gradients get through a slot into the sharded gradient."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from mfsdp_comm import DBuffer, Transition
from mfsdp_layout import GlobalLayout

from .. import _compat as compat
from .._device.mesh import DataParallel
from .._device.slots import Slot
from .._device.streams import InFlight, Issue
from .._device.timing import traced
from .narrow import NarrowBuffers, NarrowScatter
from .parameter import ManagedParameter
from .routes import GroupContext
from .settings import Settings
from .sharded_gradient import ShardedGradient
from .sizes import largest_part
from .strategy import SCATTERED, UNREDUCED, Axes


class Reduction(NamedTuple):
    """What one reduction is to do."""

    slot: Slot
    goal: Axes
    earlier: DBuffer | None  # a reduce-scattered sum to add in
    is_accumulated: bool  # whether any rank may hold a sum of several gradients
    shard_slot: Slot | None  # where a second stage takes over, after the reduce-scatter


class _Views(NamedTuple):
    """A group's unreduced gradients in one slot."""

    full: DBuffer
    pieces: list[torch.Tensor]  # by parameter
    padding: list[torch.Tensor]  # the rest of the lanes


class Reducer:
    """Copies a group's gradients into a slot, reduces them there, and scales them on the way out.

    It runs one reduction at a time. On a device, the slow work on a shard is a second stage, with
    a slot and a stream of its own: the sum over replicas, and the copy to the host. The next
    unit's reduce-scatter overlaps it.
    """

    nbytes: int  # of the slot
    shard_nbytes: int  # of the second stage's slot; 0 if there is none
    sharded: ShardedGradient  # where the result goes

    def __init__(
        self,
        parameters: Sequence[ManagedParameter],
        layout: GlobalLayout,
        mesh: DataParallel,
        settings: Settings,
        context: GroupContext,
    ) -> None:
        self._parameters, self._layout, self._mesh = parameters, layout, mesh
        self._settings, self._streams, self._axes = settings, context.streams, context.routes.reduce
        self.tag = f"gradients of {context.label}"
        self.dtype = settings.reduce_dtype(parameters[0].key, parameters[0].sharded.dtype)
        numel = DBuffer.numel(layout, self._axes, mesh.states(UNREDUCED))
        self.nbytes = numel * self.dtype.itemsize
        self._narrow = self._plan_narrow()
        if self._narrow is not None:
            self.nbytes = max(self.nbytes, self._narrow.nbytes)
        self._offloads = settings.offload and mesh.has_streams
        shards = mesh.count(mesh.shard_dims)
        has_replicas = mesh.has_streams and len(mesh.axes) == 2 and shards > 1
        numel = max(largest_part(layout, shards), 1) if has_replicas or self._offloads else 0
        self.shard_nbytes = numel * self.dtype.itemsize
        self.sharded = ShardedGradient(parameters, layout, mesh, settings)

    def copy_in(self, gradients: dict[int, torch.Tensor], reduction: Reduction) -> Issue:
        """Empty `gradients`, by parameter index, into the slot. Returns the first stage."""
        narrow, buffers = self._narrow, None
        # Sums, and what a user's function returns, are in the reduce dtype already.
        if narrow is None or reduction.is_accumulated or self._settings.reduce_input_fn:
            views = reduction.slot.views(self, self._view)
        else:
            views, buffers = reduction.slot.views(narrow, self._view_narrow)
            self._warn_if_wider(gradients, narrow.dtype)
        traced("copy in", self.tag, self._fill, gradients, views)
        return partial(self._reduce, views.full, buffers, reduction)

    def second_stage(self, shard_slot: Slot, goal: Axes) -> Issue:
        return partial(self._reduce_shard, self._shard_in(shard_slot), goal)

    def store(self, reduction: InFlight) -> None:
        """Add a complete reduction, once it is readable, to the sharded gradient."""
        if self._offloads:  # the second stage has started it
            self.sharded.add_pending()
        else:
            traced("store", self.tag, self._store, reduction)

    def _plan_narrow(self) -> NarrowScatter | None:
        first = self._parameters[0]
        compute_dtype = self._settings.compute_dtype(first.key, first.sharded.dtype)
        pays = self.dtype is torch.float32 and compute_dtype.itemsize == 2
        if pays and NarrowScatter.suits(self._layout, self._mesh, self._axes[0]):
            return NarrowScatter(self._layout, self._mesh, self._axes, compute_dtype)
        return None

    def _warn_if_wider(self, gradients: dict[int, torch.Tensor], dtype: torch.dtype) -> None:
        """Only a `grad_dtype` set on an unsharded parameter does that, and peers cannot know."""
        if any(each.dtype is not dtype for each in gradients.values()):
            warnings.warn(
                f"Some {self.tag} are not {dtype}, like their weights, and are rounded to that "
                "before they are summed. Set MFSDP_ALL_TO_ALL=off to send them in float32.",
                stacklevel=2,
            )

    def _view(self, memory: torch.Tensor) -> _Views:
        flat = memory[: self.nbytes].view(self.dtype)
        return self._pieces(DBuffer(self._layout, self._axes, self._mesh.states(UNREDUCED), flat))

    def _view_narrow(self, memory: torch.Tensor) -> tuple[_Views, NarrowBuffers]:
        assert self._narrow is not None
        buffers = self._narrow.buffers(memory)
        return self._pieces(buffers.sent), buffers

    def _pieces(self, full: DBuffer) -> _Views:
        pieces = [each.whole_piece(full) for each in self._parameters]
        return _Views(full, pieces, _gaps(full.lanes, pieces))

    def _shard_in(self, slot: Slot) -> DBuffer:
        # Another holder than for `_view`, since one slot may serve both stages in turn.
        return slot.views(self.sharded, self._view_shard)

    def _view_shard(self, memory: torch.Tensor) -> DBuffer:
        flat = memory[: self.shard_nbytes].view(self.dtype)
        return DBuffer(self._layout, self._axes, self._mesh.states(SCATTERED), flat)

    def _fill(self, gradients: dict[int, torch.Tensor], views: _Views) -> None:
        """A parameter without a gradient on this rank adds zeros."""
        full, pieces, padding = views
        if padding:  # NCCL's check for NaNs sees it, and so does a reduce hook
            compat.foreach_zero(padding)
        if len(gradients) < len(pieces):
            for index, piece in enumerate(pieces):
                if index not in gradients:
                    piece.zero_()
        if gradients:
            compat.foreach_copy([*map(pieces.__getitem__, gradients)], [*gradients.values()])
        gradients.clear()
        if (factor := self._predivide_factor()) != 1:
            for lane in full.lanes:
                lane.div_(factor)

    def _reduce(
        self,
        buffer: DBuffer,
        narrow: NarrowBuffers | None,
        reduction: Reduction,
        issued: list[Transition[Any]],
    ) -> None:
        _, goal, earlier, _, shard_slot = reduction
        if narrow is not None and self._narrow is not None:
            buffer = self._narrow.run(narrow, self.tag, issued)
        elif earlier is not None or shard_slot is not None:
            issued.append(buffer.redistribute(self._mesh.states(SCATTERED), tag=self.tag))
            buffer = issued[-1].wait()
        if earlier is not None:
            for lane, addend in zip(buffer.lanes, earlier.lanes, strict=True):
                lane.add_(addend)
        if shard_slot is None:
            issued.append(buffer.redistribute(self._mesh.states(goal), tag=self.tag))
        else:
            self._shard_in(shard_slot).copy_(buffer)

    def _reduce_shard(self, shard: DBuffer, goal: Axes, issued: list[Transition[Any]]) -> None:
        issued.append(shard.redistribute(self._mesh.states(goal), tag=self.tag))
        if self._offloads:
            issued[-1].wait()
            traced("store", self.tag, self._store, issued[-1])

    def _store(self, reduction: InFlight | Transition[DBuffer]) -> None:
        scale = self._scale()
        if (hook := self._settings.reduce_hook) is not None:
            reduction.wait()
            for lane in reduction.result.lanes:
                lane.mul_(scale)
                self._streams.run_on(self._settings.reduce_hook_stream, partial(hook, lane))
            scale = 1
        self.sharded.add(reduction.result, scale)

    def _scale(self) -> float:
        return self._predivide_factor() / (self._settings.divide_factor or self._mesh.size)

    def _predivide_factor(self) -> float:
        """A sum in fp16 could overflow and a mean underflow, so half the division comes first."""
        if self.dtype is not torch.float16:
            return 1
        return float(2 ** math.ceil(math.log2(self._mesh.size) / 2))


def _gaps(lanes: Sequence[torch.Tensor], pieces: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The parts of `lanes` that no piece covers. All are dense views of one storage."""
    spans = sorted((int(each.storage_offset()), each.numel()) for each in pieces if each.numel())
    gaps = []
    for lane in lanes:
        origin, covered = int(lane.storage_offset()), 0
        for offset, numel in spans:
            if 0 <= offset - origin < len(lane):
                gaps.append(lane[covered : offset - origin])
                covered = offset - origin + numel
        gaps.append(lane[covered:])
    return [gap for gap in gaps if len(gap)]
