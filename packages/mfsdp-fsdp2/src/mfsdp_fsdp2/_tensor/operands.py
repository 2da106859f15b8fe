"""Turns the arguments of one operation into plain tensors, and carries its writes back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .. import _compat as compat
from .sharding import Sharding
from .tensor import ShardedDTensor, gather_rows, local_in, sharding_of, whole_of

# For the local tensor of a reshaped sharded tensor, the local tensor that it views.
_reshaped_from: Any = WeakTensorKeyDictionary()


def tensors_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from (item for item in value if isinstance(item, torch.Tensor))


def map_value(value: Any, convert: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return convert(value)
    if isinstance(value, list):
        return [map_value(item, convert) for item in value]
    if isinstance(value, tuple):
        return tuple(map_value(item, convert) for item in value)
    return value


def reshaped(local: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """A view of a local tensor, which `memory_of` and version counters take for that tensor."""
    with compat.tracking_views():
        view = local.view(shape)
    _reshaped_from[view] = _reshaped_from.get(local, local)
    return view


def memory_of(tensor: DTensor) -> int:
    """A number that the views of one sharded tensor share.

    Addresses would not do: empty shards have none, and all ranks must find the same aliases.
    """
    local = compat.local_tensor(_base_of(tensor))
    return id(_reshaped_from.get(local, local))


def _base_of(tensor: DTensor) -> DTensor:
    view = tensor._lazy_view if isinstance(tensor, ShardedDTensor) else None
    return tensor if view is None else view.base


class _Write(NamedTuple):
    """A write to all of a DTensor, rather than to this rank's rows."""

    operand: DTensor
    target: torch.Tensor  # where the operand's values lie, in its local tensor or a gathered copy
    stand_in: torch.Tensor  # what the operation gets. It may resize that, or give it other strides


class Operands:
    """The plain tensors that stand in for the operands of one operation.

    Views of one tensor share one gathered copy, so they see each other's writes as plain ones do.
    """

    def __init__(self) -> None:
        self.gathered_numel = 0
        self._wholes: dict[int, torch.Tensor] = {}  # by `memory_of`
        self._writes: list[_Write] = []
        self._originals: dict[int, torch.Tensor] = {}  # what was written, by its stand-in's id

    @property
    def stand_ins(self) -> list[torch.Tensor]:
        """Those of the DTensors that the operation writes to as a whole."""
        return [write.stand_in for write in self._writes]

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """All of `tensor`, gathered if it has to be."""
        return whole_of(tensor, self._gather_once)

    def _gather_once(self, tensor: DTensor) -> torch.Tensor:
        memory = memory_of(tensor)
        if memory not in self._wholes:
            self._wholes[memory] = gather_rows(tensor)
            self.gathered_numel += tensor.numel()
        whole = self._wholes[memory]
        return whole if whole.shape == tensor.shape else whole.view(tensor.shape)

    def take(self, tensor: torch.Tensor, sharding: Sharding | None, written: bool) -> torch.Tensor:
        """The part of `tensor` that lines up with `sharding`, or with None all of it."""
        plain = self.whole(tensor) if sharding is None else local_in(tensor, sharding)
        if plain is None:
            assert sharding is not None
            plain = sharding.piece_of(self.whole(tensor))
            if plain.shape == sharding.local_shape:
                plain = plain.contiguous()  # fused kernels walk all operands with one index
        if not written:
            return plain
        if isinstance(tensor, DTensor):
            # Dispatch runs below version counting, and the engine finds edits by version.
            torch.autograd.graph.increment_version(compat.local_tensor(_base_of(tensor)))
            if sharding is None:
                self._writes.append(_Write(tensor, plain, plain.detach()))
                plain = self._writes[-1].stand_in
        self._originals[id(plain)] = tensor
        return plain

    def finish(self, result: Any, wrap: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """Store what was written into gathered copies, and wrap the new tensors in `result`."""
        for write in self._writes:
            _settle(write)
        for write in self._writes:
            self._store(_base_of(write.operand))
        originals = self._originals
        return map_value(
            result, lambda plain: originals[id(plain)] if id(plain) in originals else wrap(plain)
        )

    def _store(self, operand: DTensor) -> None:
        if memory_of(operand) not in self._wholes:  # it is replicated, or has been stored
            return
        local, whole = compat.local_tensor(operand), self._gather_once(operand)
        del self._wholes[memory_of(operand)]
        if sharding := sharding_of(operand):
            local.copy_(sharding.piece_of(whole))
        else:
            mesh, placements = operand.device_mesh, operand.placements
            stock = distribute_tensor(whole, mesh, placements, src_data_rank=None)
            local.copy_(compat.local_tensor(stock))


def _settle(write: _Write) -> None:
    """See that the values are in the target, even if the operation laid its result out anew."""
    operand, target, stand_in = write
    if stand_in.shape != target.shape:
        is_replicated = _base_of(operand) is operand and not sharding_of(operand)
        if isinstance(operand, ShardedDTensor) and is_replicated and not operand.numel():
            # From `new_empty(0)`, which is how torch asks for a result of any shape.
            operand._become(ShardedDTensor(stand_in, Sharding(operand.device_mesh, stand_in.shape)))
            return
        raise RuntimeError(
            f"An operation cannot resize a sharded tensor given as out=, from "
            f"{tuple(target.shape)} to {tuple(stand_in.shape)}. Give it that shape, or omit out=."
        )
    if _layout(stand_in) != _layout(target) or not compat.shares_storage(stand_in, target):
        target.copy_(stand_in.clone())


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.stride(), tensor.storage_offset(), tensor.is_conj(), tensor.is_neg()
