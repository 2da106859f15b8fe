"""Turns the arguments of one operation into plain tensors, and carries its writes back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from .. import _compat as compat
from .sharding import Sharding
from .tensor import ShardedDTensor, gather_rows, local_in, sharding_of, whole_of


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


class Operands:
    """The plain tensors that stand in for the operands of one operation."""

    def __init__(self) -> None:
        self.gathered_numel = 0
        self._wholes: dict[int, torch.Tensor] = {}
        self._written: list[tuple[torch.Tensor, torch.Tensor]] = []  # (operand, stand-in)

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """All of `tensor`, gathered if it has to be."""
        return whole_of(tensor, self._gather_once)

    def _gather_once(self, tensor: DTensor) -> torch.Tensor:
        if id(tensor) not in self._wholes:
            self._wholes[id(tensor)] = gather_rows(tensor)
            self.gathered_numel += tensor.numel()
        return self._wholes[id(tensor)]

    def take(self, tensor: torch.Tensor, sharding: Sharding | None, written: bool) -> torch.Tensor:
        """The part of `tensor` that lines up with `sharding`, or with None all of it."""
        plain = self.whole(tensor) if sharding is None else local_in(tensor, sharding)
        if plain is None:
            assert sharding is not None
            plain = sharding.piece_of(self.whole(tensor))
            if plain.shape == sharding.local_shape:
                plain = plain.contiguous()  # fused kernels walk all operands with one index
        if written:
            self._written.append((tensor, plain))
        return plain

    def finish(self, result: Any, wrap: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """Store what was written into gathered copies, and wrap the new tensors in `result`."""
        for operand, _ in self._written:
            self._store(operand)
        originals = {id(plain): operand for operand, plain in self._written}
        return map_value(
            result, lambda plain: originals[id(plain)] if id(plain) in originals else wrap(plain)
        )

    def _store(self, operand: torch.Tensor) -> None:
        if isinstance(operand, ShardedDTensor) and operand._lazy_view is not None:
            operand = operand._lazy_view.base
        if not isinstance(operand, DTensor):
            return
        local = compat.local_tensor(operand)
        if (whole := self._wholes.get(id(operand))) is not None:
            if whole.shape != operand.shape:
                raise RuntimeError("An operation cannot resize a sharded tensor given as out=.")
            if sharding := sharding_of(operand):
                local.copy_(sharding.piece_of(whole))
            else:
                mesh, placements = operand.device_mesh, operand.placements
                stock = distribute_tensor(whole, mesh, placements, src_data_rank=None)
                local.copy_(compat.local_tensor(stock))
        # Dispatch runs below version counting, and the engine finds edits by version.
        torch.autograd.graph.increment_version(local)
