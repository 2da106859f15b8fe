"""Matches a root's modules and parameters with its units, and notices when they change."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from .. import _compat as compat
from .._state.parameter import BORROWED, REPLACED, Location, ManagedParameter, is_sharded
from .._state.unit import Unit, living
from .._tensor import memory_format_of
from .checks import check_gradient_dtype, tied_across_units
from .walk import Buffer, walk


class ModelIndex:
    """Names a root's units and parameters, and finds where each parameter is registered now.

    Users tie, wrap and replace parameters after sharding. What we can follow, we do; anything
    else raises here, before it could train differently on each rank.
    """

    def __init__(self, top: Unit) -> None:
        self.units: list[Unit] = []
        self.buffers: list[Buffer] = []
        self.modules: list[nn.Module] = []
        self._locations: list[tuple[str, Location, Unit]] = []
        self._torchs: list[tuple[str, Location]] = []
        for visit in walk(top.modules(), enter_units=True):
            if visit.is_torchs:
                self._torchs += visit.parameters()
                continue
            unit = visit.unit
            assert unit is not None
            if unit is not visit.enclosing and unit not in self.units:
                self.units.append(unit)
                unit.place(repr(visit.prefix.removesuffix(".")), visit.enclosing)
                unit.bind_sharded()
            self.modules.append(visit.module)
            self._locations += [(*each, unit) for each in visit.parameters()]
            self.buffers += visit.buffers()
        top.place(f"the root module ({type(self.modules[0]).__name__})", None)
        self._match_parameters()

    def describe(self) -> list[tuple[str, str]]:
        """What ranks must agree on."""
        lines = []
        for unit in self.units:
            subject = f"unit {unit.name}"
            lines.append((subject, f"reshard_after_forward={unit.reshards_after_forward}"))
            lines.append((subject, f"keep_unsharded_storage={unit.settings.keep_storage}"))
            for each in unit.parameters():
                tensor = each.sharded
                text = (
                    f"{tuple(tensor.shape)}, {tensor.dtype}, requires_grad={tensor.requires_grad}"
                )
                text += ", channels-last" if each.is_channels_last else ""
                lines.append((f"parameter {each.name!r}", text))
        return lines

    def _match_parameters(self) -> None:
        adopt_replacements(self.units)
        for each in (each for unit in self.units for each in unit.parameters()):
            each.follow_memory_format(each.sharded)
        owners = {
            id(each.sharded): (each, unit) for unit in self.units for each in unit.parameters()
        }
        for name, (table, key) in self._torchs:
            if table[key] is not None and (
                id(table[key]) in owners or REPLACED in vars(table[key])
            ):
                raise ValueError(
                    f"Parameter {name!r} is managed both by mfsdp and by DDP, replicate or torch's "
                    "fully_shard. Apply those first, to modules that share no parameter with the "
                    "rest of the model."
                )
        ignored = {id(table.get(key)) for unit in self.units for table, key in unit.ignored}
        found: dict[ManagedParameter, list[tuple[str, Location]]] = {}
        for name, location, unit in self._locations:
            tensor = location.table[location.key]
            if tensor is None or id(tensor) in ignored:
                continue
            if id(tensor) not in owners:
                _refuse_unmanaged(name, tensor)
            check_gradient_dtype(name, tensor)
            parameter, owner = owners[id(tensor)]
            if owner not in _enclosing(unit):
                raise ValueError(tied_across_units(name, f"a parameter of {owner.name}"))
            found.setdefault(parameter, []).append((name, location))
        for parameter, owner in owners.values():
            places = found.get(parameter, [])
            name = places[0][0] if places else parameter.name
            parameter.relocate(name, [location for _, location in places])
            # A tie took its place before it was loaded, but its group still gathers its rows.
            if not places and parameter.sharded.is_meta:
                home = owner.settings.home(owner.mesh.device)
                zeros = parameter.wrap(torch.zeros_like(parameter.local, device=home))
                parameter.adopt(nn.Parameter(zeros, parameter.sharded.requires_grad))


class ChangeDetector:
    """Notices when a model's modules or parameters change. It keeps no module alive."""

    def __init__(self, index: ModelIndex) -> None:
        self._modules = list(map(weakref.ref, index.modules))
        self._parameters = [each for unit in index.units for each in unit.parameters()]
        self._convolutions = [each for each in self._parameters if each.sharded.ndim > 3]
        self._structure = self._present_structure()

    def has_changed(self) -> bool:
        return self._structure != self._present_structure()

    def _present_structure(self) -> tuple[list[Any], ...]:
        members = compat.parameters_and_children(living(self._modules))
        sharded = [each.sharded for each in self._parameters]
        formats = [memory_format_of(each.sharded) for each in self._convolutions]
        kinds = [t.dtype for t in sharded], [t.is_cpu for t in sharded]
        return list(map(id, members)), *kinds, formats


def adopt_replacements(units: list[Unit], more_may_follow: bool = False) -> None:
    """Follow `load_state_dict(assign=True)` and `module.weight = nn.Parameter(...)`.

    With `more_may_follow`, a tied parameter is left alone while some of its modules keep it. The
    load has yet to reach those, or the user has yet to tie them again.
    """
    managed = {id(each.sharded) for unit in units for each in unit.parameters()}
    adopters: dict[torch.Tensor, ManagedParameter] = {}
    for parameter in (each for unit in units for each in unit.parameters()):
        present = [location.table.get(location.key) for location in parameter.locations]
        replacements = [
            tensor
            for tensor in present
            if isinstance(tensor, nn.Parameter)
            and id(tensor) not in managed
            and BORROWED not in vars(tensor)
        ]
        if not replacements or (more_may_follow and len(replacements) < len(present)):
            continue
        if len(replacements) < len(present):
            raise ValueError(
                f"Parameter {parameter.name!r} was tied when it was sharded, and has been replaced "
                "in only some of its modules. Tie them again, or untie it before fully_shard."
            )
        if (first := adopters.setdefault(replacements[0], parameter)) is parameter:
            parameter.adopt(replacements[0])
        else:  # one new tensor in the place of two parameters ties them
            parameter.bind(first.sharded)


def _refuse_unmanaged(name: str, tensor: torch.Tensor) -> NoReturn:
    if BORROWED in vars(tensor):
        raise RuntimeError(
            f"A forward began outside the module given to full_parameters(), which holds {name!r}. "
            "Pass it the whole model, or leave the context first."
        )
    if REPLACED in vars(tensor) or is_sharded(tensor):
        raise ValueError(tied_across_units(name, "a parameter of another module"))
    raise ValueError(
        f"Parameter {name!r} was added after fully_shard, so nothing averages its gradient and "
        "the ranks would drift apart. Add it before fully_shard, or call fully_shard on the "
        "module that owns it."
    )


def _enclosing(unit: Unit) -> Iterator[Unit]:
    yield unit
    if (parent := unit.parent) is not None:
        yield from _enclosing(parent)
