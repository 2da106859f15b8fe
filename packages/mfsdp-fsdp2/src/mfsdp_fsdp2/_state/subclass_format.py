"""The weight format of tensor subclasses: whatever bytes their all-gather hooks hand over."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from mfsdp_comm import Axis, DBuffer, State
from mfsdp_layout import EvenChunks, plan

from .. import _compat as compat
from .._device.mesh import DataParallel
from .._device.slots import aligned
from .._tensor import as_bytes
from .main_weight import Stamp
from .parameter import ManagedParameter
from .settings import Settings
from .subclass import Extension, Payload
from .unsharded_parameters import UnshardedParameters


class SubclassFormat:
    """Each payload is a lane. One joined along a later dimension is reordered behind the lanes."""

    accepts_edits = False
    is_reusable = False  # a hook may have changed the gathered bytes in place
    cached_nbytes = 0

    def __init__(
        self,
        parameters: Sequence[ManagedParameter],
        mesh: DataParallel,
        settings: Settings,
        dtype: torch.dtype,
    ) -> None:
        """Collective, since it calls the hooks to learn what they send."""
        self._parameters, self._device, self._dtype = parameters, mesh.device, dtype
        self._policy = settings.precision
        if parameters[0].key in settings.dtype_overrides:
            self._policy = dataclasses.replace(self._policy, param_dtype=dtype)
        self._agree_on_payloads(mesh)
        self._ranks = mesh.count(mesh.shard_dims)
        payloads = [payload for each in parameters for payload in _extension(each).payloads]
        shapes = {str(index): (self._ranks, each.nbytes) for index, each in enumerate(payloads)}
        self._layout = plan(shapes, self._ranks, EvenChunks())
        self.sent_nbytes = DBuffer.numel(self._layout, (), ())
        self.nbytes = aligned(self.sent_nbytes)
        self._reordered: dict[str, tuple[slice, int]] = {}
        for name, payload in zip(shapes, payloads, strict=True):
            if payload.rows > 1:
                stop = self.nbytes + payload.nbytes * self._ranks
                self._reordered[name] = (slice(self.nbytes, stop), payload.rows)
                self.nbytes = aligned(stop)

    def buffer(self, memory: torch.Tensor, axes: Sequence[Axis]) -> DBuffer:
        return DBuffer(self._layout, axes, [State.REPLICATED] * len(axes), memory[: self.nbytes])

    def copy_in(self, shard: DBuffer, stamp: Stamp) -> None:
        inputs = [
            as_bytes(tensor.contiguous())
            for each in self._parameters
            for tensor in _extension(each).inputs(self._local(each), self._policy)
            if tensor.numel()
        ]
        if inputs:
            compat.foreach_copy(list(shard.lanes), inputs)

    def unpack(self, buffer: DBuffer, memory: torch.Tensor) -> None:
        for name, (place, rows) in self._reordered.items():
            arrived = buffer.tensor(name).view(self._ranks, rows, -1)
            memory[place].view(rows, self._ranks, -1).copy_(arrived.transpose(0, 1))

    def stand_ins(
        self, memory: torch.Tensor, on_gradient: Callable[[torch.Tensor], None]
    ) -> UnshardedParameters:
        buffer, places = self.buffer(memory, ()), []
        for name in self._layout.names:
            if name in self._reordered:
                places.append(self._reordered[name][0])
            else:
                arrived = buffer.tensor(name)
                start = int(arrived.storage_offset() - memory.storage_offset())
                places.append(slice(start, start + arrived.numel()))
        return _SubclassParameters(self._parameters, memory, places, self._dtype, on_gradient)

    def free_cache(self) -> None:
        pass

    def _local(self, parameter: ManagedParameter) -> torch.Tensor:
        local = parameter.local
        return local if local.device == self._device else local.to(self._device, non_blocking=True)

    def _agree_on_payloads(self, mesh: DataParallel) -> None:
        for each in self._parameters:
            _extension(each).learn_payloads(self._local(each), self._policy)
        lines = [
            (
                f"what the hook of {each.name!r} sends",
                str([(p.dtype, p.nbytes, p.gathered_shape) for p in _extension(each).payloads]),
            )
            for each in self._parameters
        ]
        cure = (
            "Ranks must send equal sizes. Have fsdp_pre_all_gather pad its chunk, or give the "
            "parameter a number of rows that the ranks divide."
        )
        mesh.control.agree(lines, "set-up of the model", cure)


class _SubclassParameters(UnshardedParameters):
    """What the hooks build from the gathered payloads, which they read straight from the slot."""

    def __init__(
        self,
        parameters: Sequence[ManagedParameter],
        memory: torch.Tensor,
        places: Sequence[slice],
        dtype: torch.dtype,
        on_gradient: Callable[[torch.Tensor], None],
    ) -> None:
        self._parameters, self._dtype = parameters, dtype
        self._payloads = [list(_extension(each).payloads) for each in parameters]
        # Hooks expect each payload to start a storage of its own, as under FSDP2.
        self._places = [(compat.borrowing_storage(memory.device), place) for place in places]
        self._point_at(memory)
        storages = iter(storage for storage, _ in self._places)
        self._outputs = [
            [_typed(memory.new_empty(0).set_(next(storages)), payload) for payload in payloads]
            for payloads in self._payloads
        ]
        pieces: list[torch.Tensor] = []
        self._made: list[tuple[torch.UntypedStorage, int]] = []  # by the hooks, for their results
        for each, outputs in zip(parameters, self._outputs, strict=True):
            piece, inner = _extension(each).first_result(each.local, outputs, dtype)
            pieces.append(piece)
            for tensor in inner:
                if not any(compat.shares_storage(tensor, output) for output in outputs):
                    self._made.append((tensor.untyped_storage(), tensor.untyped_storage().nbytes()))
        super().__init__(parameters, memory, lambda _: pieces, on_gradient)

    def stand_for(self, parameters: Sequence[ManagedParameter], dtype: torch.dtype) -> bool:
        payloads = [_extension(each).payloads for each in parameters]
        is_same = dtype == self._dtype and payloads == self._payloads
        return is_same and super().stand_for(parameters, self.pieces[0].dtype)

    def attach(self, memory: torch.Tensor) -> None:
        self._point_at(memory)
        for storage, nbytes in self._made:
            compat.allow_access(storage)
            if storage.nbytes() != nbytes:
                storage.resize_(nbytes)
        super().attach(memory)
        for each, outputs, tensor in zip(
            self._parameters, self._outputs, self.tensors, strict=True
        ):
            _extension(each).refill(each.local, outputs, self._dtype, tensor)
        # What the hooks wrote is not the user's edit.
        compat.set_versions(self.tensors, self._versions)
        self.take_edits()

    def release(self) -> None:
        super().release()
        self._point_at(None)
        for storage, _ in self._made:
            compat.allow_access(storage)  # if this release was interrupted before
            storage.resize_(0)
            compat.forbid_access(storage)

    def is_viewed_by(self, tensor: torch.Tensor) -> bool:
        return any(compat.shares_storage(tensor, piece) for piece in self.pieces)

    def _point_at(self, memory: torch.Tensor | None) -> None:
        for storage, place in self._places:
            compat.repoint_storage(storage, None if memory is None else memory[place])


def _typed(flat: torch.Tensor, payload: Payload) -> Any:
    return flat.view(payload.dtype).view(payload.gathered_shape)


def _extension(parameter: ManagedParameter) -> Extension:
    assert parameter.extension is not None
    return parameter.extension
