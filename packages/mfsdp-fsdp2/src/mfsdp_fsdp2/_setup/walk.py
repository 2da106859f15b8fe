"""The one walk over a model's modules."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

from .. import _compat as compat
from .._state.parameter import Location
from .._state.unit import Unit, unit_of


class Visit(NamedTuple):
    module: nn.Module
    prefix: str  # of the names of its parameters and buffers
    unit: Unit | None  # the one that manages it
    enclosing: Unit | None  # the one that manages the module through which it was reached
    is_torchs: bool  # whether DDP, `replicate` or torch's `fully_shard` manages it instead

    def parameters(self) -> Iterator[tuple[str, Location]]:
        table = compat.parameter_table(self.module)
        return ((self.prefix + key, Location(table, key)) for key in table)

    def buffers(self) -> Iterator[Buffer]:
        for key, _ in self.module.named_buffers(recurse=False):
            yield Buffer(self.prefix + key, self.module, key)


class Buffer(NamedTuple):
    name: str
    module: nn.Module
    key: str

    @property
    def tensor(self) -> torch.Tensor:
        tensor: torch.Tensor = getattr(self.module, self.key)
        return tensor

    @property
    def is_persistent(self) -> bool:
        return compat.is_persistent(self.module, self.key)


def walk(modules: Sequence[nn.Module], enter_units: bool) -> Iterator[Visit]:
    """Each module once, parents first.

    Without `enter_units`, it stops at the sharded ones, and leaves out those that torch manages.
    """
    seen: set[nn.Module] = set()

    def visit(module: nn.Module, prefix: str, parent: Visit | None) -> Visit:
        own, enclosing = unit_of(module), parent.unit if parent else None
        is_torchs = (parent is not None and parent.is_torchs) or compat.is_managed_by_torch(module)
        return Visit(module, prefix, own or enclosing, enclosing, is_torchs and own is None)

    prefixes = [f"{index}." for index in range(len(modules))] if len(modules) > 1 else [""]
    stack = [visit(*pair, None) for pair in zip(modules, prefixes, strict=True)][::-1]
    while stack:
        if (current := stack.pop()).module in seen:
            continue
        seen.add(current.module)
        if enter_units or not current.is_torchs:
            yield current
        if enter_units or current.unit is None:
            children = reversed(list(current.module.named_children()))
            stack += [visit(each, f"{current.prefix}{key}.", current) for key, each in children]
