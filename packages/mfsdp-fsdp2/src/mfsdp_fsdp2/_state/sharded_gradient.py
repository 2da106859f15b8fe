"""A rank's shard of a group's reduced gradients, and the `.grad` tensors that view it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from mfsdp_comm import DBuffer
from mfsdp_layout import GlobalLayout
from torch.distributed.tensor import DTensor

from .. import _compat as compat
from .._device.mesh import DataParallel
from .._tensor import defer, resume
from .flat_shard import FlatShard
from .parameter import ManagedParameter
from .references import ReferenceCounts
from .settings import Settings


class _Buffer:
    def __init__(self, shard: FlatShard, parameters: Sequence[ManagedParameter]) -> None:
        self.shard = shard
        self.tensors = [
            each.wrap(local) for local, each in zip(shard.locals, parameters, strict=True)
        ]
        self._counts = ReferenceCounts(self.tensors, shard)

    def adopt(self, index: int, tensor: DTensor) -> None:
        """Move a gradient here from another buffer. It stays the same object."""
        compat.set_local_tensor(tensor, self.shard.locals[index].copy_(compat.local_tensor(tensor)))
        self.tensors[index] = tensor

    def is_kept_elsewhere(self, indices: Sequence[int]) -> bool:
        if not all(map(operator.is_, compat.local_tensors(self.tensors), self.shard.locals)):
            return True  # the user gave a gradient other memory
        return self._counts.any_held(indices)


class ShardedGradient:
    """One buffer, and one `.grad` tensor for each parameter. The tensors serve step after step.

    Once the user has cleared them all, the buffer's memory is freed for activations until backward
    reaches the group. Someone who keeps an old gradient after zero_grad() keeps its memory too,
    and we move on to a new buffer.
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
        self._buffer: _Buffer | None = None
        self._is_freed = False
        self._download: Any = None  # the event after the last copy to the host
        self._pending: list[tuple[torch.Tensor, torch.Tensor]] = []  # targets, and their addends
        self.is_uninitialized = True  # whatever the buffer holds counts as zeros
        self.is_deferred = False  # reading a `.grad` first runs the reduction that it waits for

    @property
    def nbytes(self) -> int:
        numel = DBuffer.numel(self._layout, self._mesh.axes, self._mesh.sharded_states)
        return numel * self._dtype.itemsize

    def free_if_cleared(self) -> bool:
        """Free the memory if nothing but this object can reach it. Returns whether it is free."""
        # Pinned memory is slow to allocate, and activations could not use it.
        if self._is_freed or self._buffer is None or self.is_deferred or self._settings.offload:
            return self._is_freed
        storage = self._buffer.shard.flat.untyped_storage()
        # A `.grad` that is still set counts as kept, and so does a NumPy array.
        if storage.resizable() and not self._buffer.is_kept_elsewhere(range(len(self._parameters))):
            self._is_freed = self.is_uninitialized = True
            storage.resize_(0)
        return self._is_freed

    def drop_if_cleared(self) -> None:
        """Like `free_if_cleared`, but pinned memory and a buffer that someone keeps go too."""
        if not self.is_deferred and len(self.reopen()) == len(self._parameters):
            self._buffer, self._is_freed = None, False

    def wait_for_download(self) -> None:
        """Under offload, block until the host may touch the buffer."""
        if self._download is not None:
            self._download.synchronize()
            self._download = None
        while self._pending:
            target, addend = self._pending.pop()
            target.add_(addend)

    def add_pending(self) -> None:
        """Under offload, finish an `add` to earlier gradients, and free its host memory."""
        if self._pending:
            self.wait_for_download()

    def drop_pending(self) -> None:
        self._pending = []

    def reopen(self) -> Sequence[int]:
        """Get ready for more gradients. Returns the indices of those that the user cleared."""
        self.wait_for_download()
        everything = range(len(self._parameters))
        if self._buffer is None or self.free_if_cleared():
            return everything
        was_deferred = self._resume(self._buffer)
        cleared = [index for index in everything if not self._is_set(self._buffer, index)]
        if cleared and self._buffer.is_kept_elsewhere(cleared):
            self._move(self._buffer, cleared, was_deferred)
        if len(cleared) == len(everything):
            self.is_uninitialized = True
        else:
            for index in cleared:
                self._buffer.shard.locals[index].zero_()
        return cleared

    def add(self, reduced: DBuffer, scale: float) -> None:
        shard = self._allocated().shard
        if shard.matches_layout:
            pairs = zip(shard.buffer.lanes, reduced.lanes, strict=True)
        else:
            rows = [each.local_rows(reduced) for each in self._parameters]
            pairs = zip(shard.locals, rows, strict=True)
        if self._settings.offload and self._mesh.has_streams:
            self._start_download(pairs, scale)
        else:
            for target, source in pairs:
                if self.is_uninitialized:
                    _write_scaled(target, source, scale)
                else:
                    target.add_(source, alpha=scale)
        self.is_uninitialized = False

    def publish(self, used: int, complete: Callable[[], None] | None) -> None:
        """Set `.grad` on the parameters in `used`; with `complete`, a read must call it first."""
        self.wait_for_download()
        if not used and (self._buffer is None or self._is_freed):
            return
        buffer = self._allocated()
        if used and self.is_uninitialized:
            buffer.shard.flat.zero_()
            self.is_uninitialized = False
        self.is_deferred = complete is not None
        updated = []
        for index, parameter in enumerate(self._parameters):
            tensor, current = buffer.tensors[index], parameter.sharded.grad
            if used >> index & 1:
                updated.append(parameter.sharded)
                if current is not tensor:
                    if current is not None:  # set by the user, or by a penalty on the weights
                        tensor.add_(current)
                    parameter.sharded.grad = current = tensor
            if complete is not None and current is tensor:
                defer(tensor, complete)
        compat.run_post_accumulate_hooks(updated)

    def invalidate(self) -> None:
        """After a reduction was cut short, make each of these `.grad` tensors raise when read."""
        self.drop_pending()
        if self._buffer is not None:
            self._resume(self._buffer)
            for tensor in self._buffer.tensors:
                defer(tensor, _refuse_interrupted)
        self._buffer, self._is_freed = None, False
        self.is_uninitialized, self.is_deferred = True, False

    def _start_download(
        self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], scale: float
    ) -> None:
        """The device scales, so for a first gradient the host neither waits nor computes."""
        for target, source in pairs:
            scaled, landing = torch.empty_like(target, device=source.device), target
            _write_scaled(scaled, source, scale)
            # Autograd may be adding a penalty's gradient to `.grad`, which a copy would overwrite.
            if not self.is_uninitialized:
                landing = torch.empty_like(target, pin_memory=self._settings.pin_memory)
                self._pending.append((target, landing))
            landing.copy_(scaled, non_blocking=True)
        self._download = torch.get_device_module(self._mesh.device).current_stream().record_event()

    def _allocated(self) -> _Buffer:
        if self._buffer is None:
            self._buffer = self._new_buffer()
        if self._is_freed:
            self._reallocate(self._buffer.shard.flat)
            self._is_freed = False
        return self._buffer

    def _reallocate(self, flat: torch.Tensor) -> None:
        flat.untyped_storage().resize_(flat.nbytes)

    def _new_buffer(self) -> _Buffer:
        shard = FlatShard(self._layout, self._parameters, self._mesh, self._dtype, self._settings)
        return _Buffer(shard, self._parameters)

    def _resume(self, buffer: _Buffer) -> bool:
        """Make deferred gradients readable. Returns whether there were any."""
        if not self.is_deferred:
            return False
        for tensor, local in zip(buffer.tensors, buffer.shard.locals, strict=True):
            resume(tensor, local)
        self.is_deferred = False
        return True

    def _is_set(self, buffer: _Buffer, index: int) -> bool:
        tensor = buffer.tensors[index]
        return (
            self._parameters[index].sharded.grad is tensor
            and compat.local_tensor(tensor) is buffer.shard.locals[index]
        )

    def _move(self, old: _Buffer, cleared: Sequence[int], was_deferred: bool) -> None:
        """Leave the old buffer to whoever kept the cleared gradients."""
        new, gone = self._new_buffer(), set(cleared)
        self._buffer = new
        for index, tensor in enumerate(old.tensors):
            if index not in gone:
                new.adopt(index, tensor)
            elif was_deferred and self._parameters[index].sharded.grad is not tensor:
                defer(tensor, _refuse_discarded)


def _write_scaled(target: torch.Tensor, source: torch.Tensor, scale: float) -> None:
    if source.dtype == target.dtype:
        torch.mul(source, scale, out=target)
    else:
        target.copy_(source).mul_(scale)  # scaled in the main weight's precision


def _refuse_discarded() -> NoReturn:
    raise RuntimeError(
        "This gradient was cleared before it had been reduced, so its values were never "
        "computed. Read or clone() it before zero_grad()."
    )


def _refuse_interrupted() -> NoReturn:
    raise RuntimeError(
        "The reduction of this gradient was interrupted, so its values are lost. Call "
        "zero_grad(set_to_none=True), and run the backward again."
    )
