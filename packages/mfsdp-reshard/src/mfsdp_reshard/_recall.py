"""Spares a repeated transfer from inspecting and slicing the same tensors again.

With many small tensors that work costs more than moving them. Remembering the tensors would keep
them alive, so we remember *borrowed* ones, which point at the same memory and own none of it. They
may dangle at any time. They are handed out only while the caller's tensors have the very addresses,
shapes, strides and dtypes that they were made from, and must not outlive that call.
"""

import operator
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch

from . import _torch_compat as compat
from ._aliasing import refuse_aliases, span_bytes
from ._holdings import PLAIN, Holdings, inspect

_CALLS_REMEMBERED = 4


class _Sight(NamedTuple):
    """All that inspecting depends on, for DTensors and plain tensors."""

    names: list[list[str]]
    specs: list[object]
    locals: list[torch.Tensor]


class _Memory:
    def __init__(self, sight: _Sight) -> None:
        self._names, self._specs = sight.names, sight.specs
        self._look_alike = compat.metadata_check(sight.locals)
        self._addresses = [tensor.data_ptr() for tensor in sight.locals]
        self.borrowed: tuple[Holdings, Holdings] | None = None

    def matches(self, sight: _Sight) -> bool:
        return (
            sight.names == self._names
            and all(map(operator.is_, sight.specs, self._specs))
            and self._look_alike(*sight.locals)
            and list(map(torch.Tensor.data_ptr, sight.locals)) == self._addresses
        )


class Recall:
    def __init__(self, global_ranks: Sequence[int]) -> None:
        self._global_ranks = global_ranks
        self._memories: deque[_Memory] = deque(maxlen=_CALLS_REMEMBERED)

    def inspect(self, source: Any, destination: Any) -> tuple[Holdings, Holdings]:
        sight = _look(source, destination)
        known = next((each for each in self._memories if sight and each.matches(sight)), None)
        if known and known.borrowed:
            return known.borrowed
        old = inspect(source, "source", self._global_ranks)
        new = inspect(destination, "destination", self._global_ranks)
        new.may_be_source = refuse_aliases(old, new)
        if known:  # Borrowing waits for a second call, which most transfers never get.
            known.borrowed = _borrow(old), _borrow(new)
            return known.borrowed
        if sight and sight.locals and all(map(_can_borrow, sight.locals)):
            self._memories.append(_Memory(sight))
        return old, new


def _look(*sides: Any) -> _Sight | None:
    if not all(isinstance(tensors, Mapping) for tensors in sides):
        return None
    values = [*chain.from_iterable(tensors.values() for tensors in sides)]
    locals_ = compat.local_tensors(values)
    if not set(map(type, locals_)) <= set(PLAIN):
        return None
    return _Sight([list(tensors) for tensors in sides], compat.specs(values), locals_)


def _can_borrow(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())


def _borrow(holdings: Holdings) -> Holdings:
    borrowed = {
        name: [compat.borrow(tensor, span_bytes(tensor)) for tensor in tensors]
        for name, tensors in holdings.locals.items()
    }
    result = Holdings(holdings.manifest, borrowed, remembers_views=True)
    result.may_be_source = holdings.may_be_source
    return result
