"""Chooses the gathers that MORI writes straight into the caller's memory, with no copy."""

import weakref
from collections.abc import Callable

import torch

# MORI remembers four registered outputs, by exact address and size. One is the staging buffer.
_MOST = 3

# Where each of the backend's allocations starts in its storage, and its size.
_allocations: "weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[int, int]]"
_allocations = weakref.WeakKeyDictionary()


def note_allocation(memory: torch.Tensor) -> None:
    _allocations[memory.untyped_storage()] = (int(memory.storage_offset()), memory.numel())


class DirectOutputs:
    """The first few allocations that receive large gathers. Like MORI, they last until exit."""

    def __init__(self) -> None:
        self._chosen: list[torch.Tensor] = []

    def choose(
        self, output: torch.Tensor, exchange: Callable[[bytes], list[bytes]]
    ) -> torch.Tensor | None:
        """The whole allocation that `output` starts, if MORI may write it. Collective.

        Peers write into the memory that they registered together, so all must make one choice.
        """
        start, nbytes = _allocations.get(output.untyped_storage(), (None, 0))
        addresses = [each.data_ptr() for each in self._chosen]
        index = [*addresses, output.data_ptr()].index(output.data_ptr())
        is_fit = start == output.storage_offset() and index < _MOST
        choices = set(exchange(b"%d %d" % (index, nbytes) if is_fit else b""))
        if not is_fit or len(choices) > 1:
            return None
        if index == len(self._chosen):
            self._chosen.append(output.as_strided((nbytes - nbytes % 4,), (1,)))
        return self._chosen[index]
