"""The reduced gradients of a group, and the `.grad` tensors that show them."""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from mfsdp_comm import DBuffer
from mfsdp_layout import GlobalLayout

from .. import _compat as compat
from .._tensor import ShardedDTensor
from .master import Shard
from .mesh import DataParallel
from .page_faults import holds_heap_open, note_allocation
from .parameter import ManagedParameter
from .settings import Settings

_local_tensor = operator.attrgetter("_local_tensor")


class GradientStore:
    """One buffer, and one `.grad` tensor per parameter. The tensors serve step after step.

    Once the user has cleared them all, the buffer is *vacant*: its memory is free for activations
    until backward reaches the group. Someone who keeps an old gradient after zero_grad() keeps its
    memory too, and we move on to a new buffer.
    """

    def __init__(
        self,
        parameters: Sequence[ManagedParameter],
        layout: GlobalLayout,
        mesh: DataParallel,
        settings: Settings,
    ) -> None:
        self._parameters, self._layout = parameters, layout
        self._mesh, self._settings = mesh, settings
        self._dtype = parameters[0].sharded.dtype
        self._shard: Shard | None = None
        self._tensors: list[ShardedDTensor] = []
        self._idle_references: list[tuple[int, ...]] = []
        self._idle_buffer_users = (0, 0)
        self.is_blank = True  # the buffer holds leftovers that count as zeros
        self._is_vacant = False
        self.is_withheld = False

    @property
    def nbytes(self) -> int:
        states = self._mesh.states(self._mesh.depth)
        return DBuffer.numel(self._layout, self._mesh.axes, states) * self._dtype.itemsize

    def vacate_if_cleared(self) -> bool:
        """Free the memory if nothing but this object can reach it. Returns whether it is free."""
        # Pinned memory is slow to allocate, and activations could not use it.
        if self._is_vacant or self._shard is None or self.is_withheld or self._settings.offload:
            return self._is_vacant
        if holds_heap_open(self._shard.flat):
            return False
        storage, everything = self._shard.flat.untyped_storage(), range(len(self._tensors))
        # A `.grad` that is still set counts as kept, and so does a NumPy array.
        if storage.resizable() and not self._is_kept_elsewhere(everything):
            storage.resize_(0)
            self._is_vacant = self.is_blank = True
        return self._is_vacant

    def reopen(self) -> Sequence[int]:
        """Get ready for more gradients. Returns the indices of those that the user cleared."""
        everything = range(len(self._parameters))
        if self._shard is None or self.vacate_if_cleared():
            return everything
        was_withheld = self._restore()
        cleared = [index for index in everything if not self._is_shown(index)]
        if cleared and self._is_kept_elsewhere(cleared):
            self._move(cleared, was_withheld)
        if len(cleared) == len(everything):
            self.is_blank = True
        else:
            for index in cleared:
                self._shard.locals[index].zero_()
        return cleared

    def add(self, reduced: DBuffer, scale: float) -> None:
        shard = self._occupy()
        if shard.matches_layout:
            pairs = zip(shard.buffer.lanes, reduced.lanes, strict=True)
        else:
            rows = [each.local_rows(reduced) for each in self._parameters]
            pairs = zip(shard.locals, rows, strict=True)
        for target, source in pairs:
            source = source.to(target.device)
            if not self.is_blank:
                target.add_(source, alpha=scale)
            elif source.dtype == target.dtype:
                torch.mul(source, scale, out=target)
            else:
                target.copy_(source).mul_(scale)  # scaled in the master's precision
        self.is_blank = False

    def lend_blank(self) -> DBuffer:
        """The buffer, for a sum to overwrite. It counts as blank until `mark_written`."""
        assert self.is_blank
        return self._occupy().buffer

    def mark_written(self) -> None:
        self.is_blank = False

    def publish(self, used: int, complete: Callable[[], None] | None) -> None:
        """Set `.grad` on the parameters in `used`; with `complete`, a read must call it first."""
        if not used and (self._shard is None or self._is_vacant):
            return
        shard = self._occupy()
        if used and self.is_blank:
            shard.flat.zero_()
            self.is_blank = False
        shown = []
        for index, parameter in enumerate(self._parameters):
            tensor, current = self._tensors[index], parameter.sharded.grad
            if used >> index & 1:
                shown.append(parameter.sharded)
                if current is not tensor:
                    if current is not None:  # set by the user, or by a penalty on the weights
                        tensor.add_(current)
                    parameter.sharded.grad = current = tensor
            if complete is not None and current is tensor:
                tensor._defer(complete)
        self.is_withheld = complete is not None
        compat.run_post_accumulate_hooks(shown)

    def _restore(self) -> bool:
        was_withheld, self.is_withheld = self.is_withheld, False
        if was_withheld:
            assert self._shard is not None
            for tensor, local in zip(self._tensors, self._shard.locals, strict=True):
                if tensor._produce is not None:
                    tensor._local_tensor, tensor._produce = local, None
        return was_withheld

    def _is_shown(self, index: int) -> bool:
        assert self._shard is not None
        tensor = self._tensors[index]
        return (
            self._parameters[index].sharded.grad is tensor
            and tensor._local_tensor is self._shard.locals[index]
        )

    def _references(self) -> list[tuple[int, ...]]:
        assert self._shard is not None
        counts = (
            list(map(sys.getrefcount, self._tensors)),
            map(compat.tensor_users, self._tensors),
            map(sys.getrefcount, self._shard.locals),
            # A weak reference would not die with the gradient, as its holder expects.
            map(weakref.getweakrefcount, self._tensors),
            map(weakref.getweakrefcount, self._shard.locals),
        )
        return list(zip(*counts, strict=True))

    def _is_kept_elsewhere(self, cleared: Sequence[int]) -> bool:
        assert self._shard is not None
        if _users(self._shard) != self._idle_buffer_users:
            return True
        if not all(map(operator.is_, map(_local_tensor, self._tensors), self._shard.locals)):
            return True  # the user gave a gradient other memory
        now, idle = self._references(), self._idle_references
        return now != idle and any(now[index] != idle[index] for index in cleared)

    def _occupy(self) -> Shard:
        shard = self._shard or self._allocate()
        if self._is_vacant:
            shard.flat.untyped_storage().resize_(shard.flat.nbytes)
            note_allocation(shard.flat)
            self._is_vacant = False
        return shard

    def _allocate(self) -> Shard:
        shard = self._shard = Shard(
            self._layout, self._parameters, self._mesh, self._dtype, self._settings
        )
        self._tensors = [
            ShardedDTensor(local, each.sharding)
            for local, each in zip(shard.locals, self._parameters, strict=True)
        ]
        self._idle_references = self._references()
        self._idle_buffer_users = _users(shard)
        return shard

    def _move(self, cleared: Sequence[int], was_withheld: bool) -> None:
        """Leave the old buffer to whoever kept the cleared gradients."""
        old_tensors, gone = self._tensors, set(cleared)
        shard = self._allocate()
        for index, tensor in enumerate(old_tensors):
            if index not in gone:
                tensor._local_tensor = shard.locals[index].copy_(tensor._local_tensor)
                self._tensors[index] = tensor
            elif was_withheld and self._parameters[index].sharded.grad is not tensor:
                tensor._defer(_refuse_discarded)


def _users(shard: Shard) -> tuple[int, int]:
    return compat.storage_users(shard.flat), sys.getrefcount(shard.flat)


def _refuse_discarded() -> NoReturn:
    raise RuntimeError(
        "This gradient was cleared before it had been reduced, so its values were never "
        "computed. Read or clone() it before zero_grad()."
    )
