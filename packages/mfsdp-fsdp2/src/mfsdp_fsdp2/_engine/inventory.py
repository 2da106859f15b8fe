"""Matches a root's modules and parameters with its units, and notices when they change."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from .. import _compat as compat
from .._tensor import ShardedDTensor
from .faults import Facts
from .group import Group
from .optimizer_guard import REPLACED
from .parameter import ManagedParameter, Site
from .unit import Unit, living, unit_of

BORROWED = "_mfsdp_borrowed"  # marks the copies that full_parameters() registers


class Inventory:
    """Names everything, and finds where each parameter is registered now.

    Users tie, wrap and replace parameters after sharding. What we can follow, we do; anything
    else raises here, before it could train differently on each rank.
    """

    def __init__(self, top: Unit) -> None:
        self.units: list[Unit] = []
        self.buffers: list[tuple[str, torch.Tensor]] = []
        self.persistent: set[str] = set()
        self._modules: list[weakref.ref[nn.Module]] = []
        self._sites: list[tuple[str, Site, Unit]] = []
        self._visited: set[nn.Module] = set()
        modules = top.modules()
        for index, module in enumerate(modules):
            self._visit(module, f"{index}." if len(modules) > 1 else "", None)
        top.name = f"the root module ({type(modules[0]).__name__})"
        self._match_parameters()

    def watch(self) -> None:
        """Remember the model's present form, and let go of whatever refers to it."""
        self._parameters = [each for unit in self.units for each in unit.parameters()]
        self.units, self.buffers, self._sites, self._visited = [], [], [], set()
        self._form = self._present_form()

    def is_outdated(self) -> bool:
        return self._form != self._present_form()

    def _present_form(self) -> tuple[list[int], list[Any]]:
        modules = [module for reference in self._modules if (module := reference()) is not None]
        members = compat.parameters_and_children(modules)
        sharded = [each.sharded for each in self._parameters]
        return list(map(id, members)), [(tensor.dtype, tensor.is_cpu) for tensor in sharded]

    def _visit(self, module: nn.Module, prefix: str, enclosing: Unit | None) -> None:
        if module in self._visited:
            return
        self._visited.add(module)
        unit = unit_of(module) or enclosing
        assert unit is not None
        if unit is not enclosing and unit not in self.units:
            self.units.append(unit)
            unit.name = repr(prefix.removesuffix("."))
            unit.hide()
            if enclosing is not None:
                unit.parent, unit.own_root = weakref.ref(enclosing), None
        table = compat.parameter_table(module)
        self._modules.append(weakref.ref(module))
        self._sites += [(prefix + key, Site(table, key), unit) for key in table]
        for key, buffer in module.named_buffers(recurse=False):
            self.buffers.append((prefix + key, buffer))
            if compat.is_persistent(module, key):
                self.persistent.add(prefix + key)
        for name, child in module.named_children():
            self._visit(child, f"{prefix}{name}.", unit)

    def _match_parameters(self) -> None:
        adopt_replacements(self.units)
        owners = {
            id(each.sharded): (each, unit) for unit in self.units for each in unit.parameters()
        }
        ignored = {id(table.get(key)) for unit in self.units for table, key in unit.ignored_sites}
        found: dict[ManagedParameter, list[tuple[str, Site]]] = {}
        for name, site, unit in self._sites:
            tensor = site.table[site.key]
            if tensor is None or id(tensor) in ignored:
                continue
            if id(tensor) not in owners:
                _refuse_unmanaged(name, tensor)
            check_gradient_dtype(name, tensor)
            parameter, owner = owners[id(tensor)]
            if owner not in _enclosing(unit):
                raise ValueError(tied_across_units(name, f"a parameter of {owner.name}"))
            found.setdefault(parameter, []).append((name, site))
        for parameter, _ in owners.values():
            places = found.get(parameter, [])
            parameter.sites = [site for _, site in places]
            parameter.name = places[0][0] if places else parameter.name


def adopt_replacements(units: list[Unit]) -> None:
    """Follow `load_state_dict(assign=True)` and `module.weight = nn.Parameter(...)`."""
    managed = {id(each.sharded) for unit in units for each in unit.parameters()}
    for parameter in (each for unit in units for each in unit.parameters()):
        present = [site.table.get(site.key) for site in parameter.sites]
        replacements = [
            tensor
            for tensor in present
            if isinstance(tensor, nn.Parameter)
            and id(tensor) not in managed
            and BORROWED not in vars(tensor)
        ]
        if replacements and len(replacements) < len(present):
            raise ValueError(
                f"Parameter {parameter.name!r} was tied when it was sharded, and has been replaced "
                "in only some of its modules. Untie it before fully_shard."
            )
        if replacements:
            parameter.adopt(replacements[0])


def check_gradient_dtype(name: str, tensor: torch.Tensor) -> None:
    if compat.FOLLOWS_GRAD_DTYPE and tensor.grad_dtype not in (None, tensor.dtype):
        raise ValueError(
            f"Parameter {name!r} has grad_dtype={tensor.grad_dtype}, but mfsdp keeps a gradient in "
            f"its parameter's dtype, {tensor.dtype}. Give the parameter the dtype that its "
            "gradient should have, and set MixedPrecisionPolicy.param_dtype to compute in another."
        )


def tied_across_units(name: str, other: str) -> str:
    return (
        f"Parameter {name!r} is tied to {other}, which another fully_shard call manages. One call "
        "must own both: pass the two modules as a list, or leave both to their common parent."
    )


def describe(inventory: Inventory) -> Facts:
    facts = []
    for unit in inventory.units:
        facts.append((f"unit {unit.name}", f"reshard_after_forward={unit.reshards_after_forward}"))
        facts.append((f"unit {unit.name}", f"keep_unsharded_storage={unit.settings.keep_storage}"))
        for each in unit.parameters():
            tensor = each.sharded
            form = f"{tuple(tensor.shape)}, {tensor.dtype}, requires_grad={tensor.requires_grad}"
            facts.append((f"parameter {each.name!r}", form))
    return facts


def split_by_dtype(groups: list[Group]) -> list[Group]:
    """After `.to()` on part of a group. Rows keep their owners, so optimizer state stays valid."""
    result: list[Group] = []
    for group in groups:
        by_dtype: dict[torch.dtype, list[ManagedParameter]] = {}
        for each in group.parameters:
            by_dtype.setdefault(each.sharded.dtype, []).append(each)
        result += [group] if len(by_dtype) == 1 else map(group.part, by_dtype.values())
    return result


def _refuse_unmanaged(name: str, tensor: torch.Tensor) -> NoReturn:
    if BORROWED in vars(tensor):
        raise RuntimeError(
            f"A forward began outside the module given to full_parameters(), which holds {name!r}. "
            "Pass it the whole model, or leave the context first."
        )
    if REPLACED in vars(tensor) or isinstance(tensor, ShardedDTensor):
        raise ValueError(tied_across_units(name, "a parameter of another module"))
    raise ValueError(
        f"Parameter {name!r} was added after fully_shard, so nothing averages its gradient and "
        "the ranks would drift apart. Add it before fully_shard, or call fully_shard on the "
        "module that owns it."
    )


def _enclosing(unit: Unit) -> Iterator[Unit]:
    yield unit
    for parent in living([unit.parent] if unit.parent else []):
        yield from _enclosing(parent)
