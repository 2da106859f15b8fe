"""Ways back to whole parameters: for a while, or for good."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NoReturn, TypeVar

import torch
from torch import nn

from . import _compat as compat
from ._device.mesh import DataParallel
from ._module import ShardedModule, plain_class
from ._runtime.hooks import hooks_in, idle_units
from ._runtime.runtime import run_for
from ._state.parameter import (
    BORROWED,
    ManagedParameter,
    as_parameter,
    mark_replaced,
    unsharded_attributes,
)
from ._state.unit import Unit, units_in

_Module = TypeVar("_Module", bound=nn.Module)


@contextlib.contextmanager
def full_parameters(module: nn.Module) -> Iterator[None]:
    """Give `module`, any part of a sharded model, whole parameters in their stored precision.

    Enter it on every rank. On leaving, the first rank's values are written back to the shards,
    unless the block raised. Forward works inside it, backward does not.
    """
    units = idle_units(module, "full_parameters")
    tables = {id(compat.parameter_table(each)) for each in module.modules()}
    chosen = [
        (parameter, group.mesh)
        for unit in units
        for group in unit.groups
        for parameter in group.parameters
        if any(id(location.table) in tables for location in parameter.locations)
    ]
    borrowed, inner = _Borrowed(chosen), units_in(module)
    try:
        run_for(units[0], borrowed.lend, inner)
        yield
        run_for(units[0], borrowed.write_back)
        borrowed.take_back(inner)
    except BaseException:  # unlike `finally`, this also covers Ctrl-C in the line above
        borrowed.take_back(inner)
        raise


class _Borrowed:
    """Whole copies of parameters, which stand in their modules for a while."""

    def __init__(self, parameters: list[tuple[ManagedParameter, DataParallel]]) -> None:
        self._parameters = parameters
        self._copies: list[nn.Parameter] = []

    def lend(self, units: list[Unit]) -> None:
        self._copies = [_borrow(parameter) for parameter, _ in self._parameters]
        for unit in units:
            unit.suspend()
        for (parameter, _), copy in zip(self._parameters, self._copies, strict=True):
            parameter.bind(copy)

    def write_back(self) -> None:
        pieces = [_edited_piece(parameter) for parameter, _ in self._parameters]
        for (parameter, mesh), piece in zip(self._parameters, pieces, strict=True):
            mesh.take_first_rank(piece)
            parameter.local.copy_(parameter.own_rows(piece))
        for (parameter, _), copy in zip(self._parameters, self._copies, strict=True):
            parameter.sharded.requires_grad = copy.requires_grad

    def take_back(self, units: list[Unit]) -> None:
        for parameter, _ in self._parameters:
            parameter.bind(parameter.sharded)
        for unit in units:
            unit.resume()


def unshard_model(model: _Module) -> _Module:
    """Turn a sharded model back into a plain one, in place, with whole weights on every rank.

    Call it on every rank. Gradients come along; optimizers must be built again.
    """
    units = idle_units(model, "unshard_model", whole=True)
    with compat.NoGradGuard():
        parameters = [each for unit in units for each in unit.parameters()]
        plain = {id(each.sharded): _plain(each) for each in parameters}
    for parameter in parameters:
        mark_replaced(parameter.sharded, parameter.name)
    modules = list(model.modules())
    for hooks in hooks_in(model):
        hooks.detach(modules)
    for module in modules:
        table = compat.parameter_table(module)
        table.update({key: plain.get(id(tensor), tensor) for key, tensor in table.items()})
        if isinstance(module, ShardedModule):
            module.__class__ = plain_class(type(module))
    return model


def _borrow(parameter: ManagedParameter) -> nn.Parameter:
    copy = nn.Parameter(
        parameter.unsharded(parameter.gather_piece()), parameter.sharded.requires_grad
    )
    vars(copy).update(unsharded_attributes(parameter.sharded), **{BORROWED: True})
    mark_replaced(copy, parameter.name)
    if copy.requires_grad:
        copy.register_hook(_refuse_gradient)
    return copy


def _edited_piece(parameter: ManagedParameter) -> torch.Tensor:
    table, key = parameter.locations[0]
    piece = compat.local_part(table[key]).detach()
    if (piece.shape, piece.dtype) != (parameter.piece_shape, parameter.sharded.dtype):
        raise ValueError(
            f"Parameter {parameter.name!r} changed its shape or dtype inside full_parameters, so "
            "nothing was written back. Use unshard_model for that, and shard again."
        )
    return piece


def _refuse_gradient(gradient: torch.Tensor) -> NoReturn:
    raise RuntimeError("Gradients of full_parameters' copies would be lost. Train outside it.")


def _plain(parameter: ManagedParameter) -> nn.Parameter:
    sharded = parameter.sharded
    plain: nn.Parameter = as_parameter(parameter.unsharded(parameter.gather_piece()), like=sharded)
    if sharded.grad is not None:
        plain.grad = parameter.unsharded(parameter.gather_piece(sharded.grad))
    return plain
