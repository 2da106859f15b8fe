"""Communication memory: a few slots at fixed addresses, which groups take in turn."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import torch
from mfsdp_comm import Backend

from .streams import InFlight, LastStream

_Views = TypeVar("_Views")
_ALIGNMENT = 256


class Slot:
    def __init__(self, memory: torch.Tensor) -> None:
        self.memory = memory
        self.nbytes = memory.numel()
        # Names the gathered weights that a free slot still holds, if any.
        self.content: Hashable | None = None
        # Peers may read the slot until this ends, so the next holder waits for it.
        self.last_use: InFlight | None = None
        self._views: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._last_stream = LastStream(memory.device)

    def use(self) -> None:
        """Call before the current stream touches the slot: another may still be reading it."""
        if (stream := self._last_stream.hand_over()) is not None:
            self.memory.record_stream(stream)

    def views(self, holder: Any, build: Callable[[torch.Tensor], _Views]) -> _Views:
        """`holder`'s views of this memory, built once so that a steady step slices nothing."""
        views: _Views | None = self._views.get(holder)
        if views is None:
            views = self._views[holder] = build(self.memory)
        return views


class SlotPool:
    """The free slots of one backend, shared by all the roots that use it.

    A taken slot belongs to its holder alone. If a model dies holding one, the memory dies with it
    rather than coming back at a moment that differs between ranks.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._free: list[Slot] = []  # longest unused first
        self._all: weakref.WeakKeyDictionary[Slot, int] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self.is_captured = False

    @property
    def nbytes(self) -> int:
        return sum(slot.nbytes for slot in self._all)

    def provide(self, sizes: Iterable[int]) -> None:
        """Make sure that slots of these sizes are free, all at once. Collective."""
        spare = sorted(slot.nbytes for slot in self._free)
        missing = []
        for size in sorted(map(_slot_size, sizes), reverse=True):
            if spare and spare[-1] >= size:
                spare.pop()
            else:
                missing.append(size)
        if missing:
            self._backend.reserve(missing)
            self._free.extend(map(self._allocate, missing))

    def has_room(self, nbytes: int) -> bool:
        return any(slot.nbytes >= nbytes for slot in self._free)

    def take(self, nbytes: int) -> Slot:
        """The smallest free slot that fits, ready to be written. Allocates if there is none."""
        fitting = [slot for slot in self._free if slot.nbytes >= nbytes]
        if not fitting:
            return self._allocate(_slot_size(nbytes))
        slot = min(fitting, key=lambda slot: (slot.nbytes, slot.content is not None))
        self._free.remove(slot)
        slot.use()
        if slot.last_use is not None:
            slot.last_use.wait()
        slot.content = slot.last_use = None
        self._backend.discard(slot.memory)
        return slot

    def reclaim(self, content: Hashable) -> Slot | None:
        """Take back a free slot that nothing has overwritten since it held `content`."""
        for slot in self._free:
            if slot.content == content:
                self._free.remove(slot)
                return slot
        return None

    def give_back(self, slot: Slot, content: Hashable | None = None) -> None:
        slot.content = content
        if slot.last_use is not None and slot.last_use.is_over:
            slot.last_use = None
        self._free.append(slot)

    def rewind(self) -> None:
        """Start a step as the last one started, so that each group gets the same addresses."""
        self._free.sort(key=self._all.__getitem__)
        for slot in self._free:
            slot.content = None

    def leave_to_graph(self) -> None:
        """A graph's replays write these slots unseen, so no other model may have them."""
        self.is_captured = True
        if _pools.get(self._backend) is self:
            del _pools[self._backend]

    def _allocate(self, nbytes: int) -> Slot:
        slot = Slot(self._backend.allocate(nbytes, torch.uint8))
        self._all[slot] = next(self._numbers)
        return slot


_pools: weakref.WeakValueDictionary[Backend, SlotPool] = weakref.WeakValueDictionary()


def shared_pool(backend: Backend) -> SlotPool:
    """The backend's pool; a new one unless a model on every rank still holds it. Collective."""
    pool = _pools.get(backend)
    alive = backend.exchange(b"" if pool is None else b"1", tag="set-up of the slots")
    if pool is None or not all(alive):
        pool = _pools[backend] = SlotPool(backend)
    return pool


def aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def _slot_size(nbytes: int) -> int:
    return aligned(max(nbytes, 1))
