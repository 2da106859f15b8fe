"""Spares a repeated transfer from inspecting and slicing the same tensors again.

With many small tensors that work costs more than moving them. Remembering the tensors would keep
them alive, so we remember *borrowed* ones, which point at the same memory and own none of it. They
may dangle at any time. They are handed out only while the caller's tensors have the very addresses,
shapes, strides and dtypes that they were made from, and must not outlive that call.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from . import _torch_compat as compat
from ._aliasing import refuse_aliases, span_bytes
from ._holdings import PLAIN, Holdings, inspect

_CALLS_REMEMBERED = 4


@dataclass
class _Memory:
    fingerprint: list[object]
    specs: list[object]
    """Held so that no other object can take the `id`s in the fingerprint."""
    borrowed: tuple[Holdings, Holdings] | None = None


class Recall:
    def __init__(self, global_ranks: Sequence[int]) -> None:
        self._global_ranks = global_ranks
        self._memories: deque[_Memory] = deque(maxlen=_CALLS_REMEMBERED)

    def inspect(self, source: Any, destination: Any) -> tuple[Holdings, Holdings]:
        now = _observe(source, destination)
        known = next((m for m in self._memories if now and m.fingerprint == now.fingerprint), None)
        if known and known.borrowed:
            return known.borrowed
        old = inspect(source, "source", self._global_ranks)
        new = inspect(destination, "destination", self._global_ranks)
        refuse_aliases(old, new)
        if known:  # Borrowing waits for a second call, which most transfers never get.
            known.borrowed = _borrow(old), _borrow(new)
            return known.borrowed
        if now:
            self._memories.append(now)
        return old, new


def _observe(*sides: Any) -> _Memory | None:
    """All that inspecting depends on, or None unless it is all DTensors and plain CPU tensors."""
    seen = _Memory([], [])
    for tensors in sides:
        if not isinstance(tensors, Mapping):
            return None
        seen.fingerprint.append(list(tensors))
        for tensor in tensors.values():
            spec = None
            if isinstance(tensor, DTensor):
                spec, tensor = compat.spec_and_local(tensor)
                seen.specs.append(spec)
            if type(tensor) not in PLAIN or not tensor.is_cpu or tensor.is_nested:
                return None
            if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
                return None
            seen.fingerprint += (id(spec), tensor.data_ptr(), tensor.dtype)
            seen.fingerprint += (tensor.ndim, *tensor.shape, *tensor.stride())
    return seen


def _borrow(holdings: Holdings) -> Holdings:
    borrowed = {
        name: [compat.borrow(tensor, span_bytes(tensor)) for tensor in tensors]
        for name, tensors in holdings.locals.items()
    }
    return Holdings(holdings.manifest, borrowed, remembers_views=True)
