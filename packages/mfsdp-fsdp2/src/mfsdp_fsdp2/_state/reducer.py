"""How autograd's gradients get through a slot into the sharded gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from mfsdp_comm import DBuffer, Transition
from mfsdp_layout import GlobalLayout

from .. import _compat as compat
from .._device.mesh import DataParallel
from .._device.slots import Slot
from .._device.streams import InFlight, Issue
from .._device.timing import traced
from .parameter import ManagedParameter
from .routes import GroupContext
from .settings import Settings
from .sharded_gradient import ShardedGradient
from .strategy import SCATTERED, UNREDUCED, Axes


class Reducer(Protocol):
    """Chosen for each group at set-up. It runs one reduction at a time."""

    tag: str
    dtype: torch.dtype
    nbytes: int  # of the slot

    @property
    def sharded(self) -> ShardedGradient:
        """Where the result goes."""

    def copy_in(
        self, gradients: dict[int, torch.Tensor], slot: Slot, goal: Axes, earlier: DBuffer | None
    ) -> Issue:
        """Empty `gradients`, which are by parameter index, into `slot`.

        Returns what starts the move to `goal`. `earlier` is a reduce-scattered sum to add in.
        """

    def store(self, reduction: InFlight) -> None:
        """Add a complete reduction, once it is readable, to the sharded gradient."""


class _Views(NamedTuple):
    """A group's unreduced gradients in one slot."""

    full: DBuffer
    pieces: list[torch.Tensor]  # by parameter
    padding: list[torch.Tensor]  # the rest of the lanes


class SlotReducer:
    """Copies the gradients into the slot, reduces them there, and scales them on the way out."""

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
        self.sharded = ShardedGradient(parameters, layout, mesh, settings)

    def copy_in(
        self, gradients: dict[int, torch.Tensor], slot: Slot, goal: Axes, earlier: DBuffer | None
    ) -> Issue:
        views = slot.views(self, self._view)
        traced("copy in", self.tag, self._fill, gradients, views)
        return partial(self._reduce, views.full, goal, earlier)

    def store(self, reduction: InFlight) -> None:
        traced("store", self.tag, self._store, reduction)

    def _view(self, memory: torch.Tensor) -> _Views:
        flat = memory[: self.nbytes].view(self.dtype)
        full = DBuffer(self._layout, self._axes, self._mesh.states(UNREDUCED), flat)
        pieces = [each.whole_piece(full) for each in self._parameters]
        return _Views(full, pieces, _gaps(full.lanes, pieces))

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
        self, buffer: DBuffer, goal: Axes, earlier: DBuffer | None, issued: list[Transition[Any]]
    ) -> None:
        if earlier is not None:
            issued.append(buffer.redistribute(self._mesh.states(SCATTERED), tag=self.tag))
            buffer = issued[-1].wait()
            for lane, addend in zip(buffer.lanes, earlier.lanes, strict=True):
                lane.add_(addend)
        issued.append(buffer.redistribute(self._mesh.states(goal), tag=self.tag))

    def _store(self, reduction: InFlight) -> None:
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
