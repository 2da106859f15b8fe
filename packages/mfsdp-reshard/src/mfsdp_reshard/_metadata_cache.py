"""Spares a repeated transfer from inspecting and slicing the same tensors again.

With many small tensors that work costs more than moving them. Caching the tensors would keep them
alive, so we cache *borrowed* ones, which point at the same memory and own none of it. They may
dangle at any time. They are returned only while the caller's tensors have the very addresses,
shapes, strides and dtypes that they were made from, and must not outlive that call.
"""

import operator
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch

from . import _compat as compat
from ._aliasing import refuse_aliases, span_bytes
from ._local_tensors import PLAIN, LocalTensors, inspect

_CACHED_CALLS = 4


class _Key(NamedTuple):
    """All that inspecting depends on, for DTensors and plain tensors."""

    names: list[list[str]]
    specs: list[object]
    locals: list[torch.Tensor]


class _Entry:
    """One earlier call. It keeps the key's metadata, and none of its tensors."""

    def __init__(self, key: _Key) -> None:
        self._names, self._specs = key.names, key.specs
        self._same_metadata = compat.metadata_check(key.locals)
        self._addresses = [tensor.data_ptr() for tensor in key.locals]
        self.borrowed: tuple[LocalTensors, LocalTensors] | None = None

    def matches(self, key: _Key) -> bool:
        return (
            key.names == self._names
            and all(map(operator.is_, key.specs, self._specs))
            and self._same_metadata(*key.locals)
            and list(map(torch.Tensor.data_ptr, key.locals)) == self._addresses
        )

    def borrow(self, old: LocalTensors, new: LocalTensors) -> tuple[LocalTensors, LocalTensors]:
        self.borrowed = _borrow(old), _borrow(new)
        return self.borrowed


class MetadataCache:
    def __init__(self, global_ranks: Sequence[int]) -> None:
        self._global_ranks = global_ranks
        self._entries: deque[_Entry] = deque(maxlen=_CACHED_CALLS)

    def inspect(self, source: Any, destination: Any) -> tuple[LocalTensors, LocalTensors]:
        key = _key_of(source, destination)
        known = next((each for each in self._entries if key and each.matches(key)), None)
        if known and known.borrowed:
            return known.borrowed
        old = inspect(source, "source", self._global_ranks)
        new = inspect(destination, "destination", self._global_ranks)
        if refuse_aliases(old, new):
            new = LocalTensors(new.manifest, new.locals, may_be_source=True)
        if known:  # Borrowing waits for a second call, which most transfers never get.
            return known.borrow(old, new)
        if key and key.locals and all(map(_can_borrow, key.locals)):
            self._entries.append(_Entry(key))
        return old, new


def _key_of(*sides: Any) -> _Key | None:
    if not all(isinstance(tensors, Mapping) for tensors in sides):
        return None
    values = [*chain.from_iterable(tensors.values() for tensors in sides)]
    locals_ = compat.local_tensors(values)
    if not set(map(type, locals_)) <= set(PLAIN):
        return None
    return _Key([list(tensors) for tensors in sides], compat.specs(values), locals_)


def _can_borrow(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())


def _borrow(side: LocalTensors) -> LocalTensors:
    borrowed = {
        name: [compat.borrow(tensor, span_bytes(tensor)) for tensor in tensors]
        for name, tensors in side.locals.items()
    }
    return LocalTensors(
        side.manifest, borrowed, caches_views=True, may_be_source=side.may_be_source
    )
