"""The only place where the engine looks at reference counts.

Gradient buffers are reused from step to step. Yet in PyTorch a gradient that someone keeps after
`zero_grad()` keeps its values, and a custom backward may reuse a workspace that it returned. Only
reference counts reveal such a holder. When one is found, the engine leaves that memory alone.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence

import torch

from .. import _compat as compat
from .flat_shard import FlatShard


class ReferenceCounts:
    """Notices when anyone but the engine holds a gradient, its local part or their buffer."""

    def __init__(self, tensors: Sequence[torch.Tensor], shard: FlatShard) -> None:
        self._tensors, self._shard = tensors, shard
        self._idle, self._idle_buffer = self._of_tensors(), self._of_buffer()

    def any_held(self, indices: Sequence[int]) -> bool:
        """Whether the buffer, or one of these gradients, has more holders than at the start."""
        if self._of_buffer() != self._idle_buffer:
            return True
        now, idle = self._of_tensors(), self._idle
        return now != idle and any(
            new[index] != old[index]
            for new, old in zip(now, idle, strict=True)
            for index in indices
        )

    def _of_buffer(self) -> tuple[int, int]:
        return compat.storage_users(self._shard.flat), sys.getrefcount(self._shard.flat)

    def _of_tensors(self) -> list[list[int]]:
        """Each kind of count, by parameter."""
        return [
            [*map(sys.getrefcount, self._tensors)],
            [*map(compat.tensor_users, self._tensors)],
            [*map(sys.getrefcount, self._shard.locals)],
            # A weak reference would not die with the gradient, as its holder expects.
            [*map(weakref.getweakrefcount, self._tensors)],
            [*map(weakref.getweakrefcount, self._shard.locals)],
        ]


def take_exclusively(gradients: dict[int, torch.Tensor]) -> list[torch.Tensor]:
    """Empty `gradients` into flat tensors, by index, and copy any that someone else can reach."""
    # Unlike a view, `.data` lets go of the tensor that it came from.
    flat = [gradients.pop(index).reshape(-1).data for index in range(len(gradients))]
    unshared = _holders(torch.empty(1, device="cpu"))
    return [each if _holders(each) == unshared else each.clone() for each in flat]


def _holders(tensor: torch.Tensor) -> tuple[int, int, bool]:
    storage = tensor.untyped_storage()
    # Memory that NumPy or another library shares is not resizable.
    return compat.storage_users(tensor), sys.getrefcount(storage), storage.resizable()
