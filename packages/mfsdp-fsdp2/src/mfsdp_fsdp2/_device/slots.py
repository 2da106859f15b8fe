"""Communication memory: slots, which groups take in turn. Those here have fixed addresses."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

import torch
from mfsdp_comm import Backend

from .._integers import ceil_div
from .ordering import LastStream

_Views = TypeVar("_Views")
_ALIGNMENT = 256
_NBYTES = operator.attrgetter("nbytes")


class Use(Protocol):
    """Work that may still read or write a slot, such as a collective."""

    @property
    def is_over(self) -> bool: ...

    def wait(self) -> None: ...


class Slot:
    def __init__(self, memory: torch.Tensor) -> None:
        self.memory = memory
        self.nbytes = memory.numel()
        self.version: object = None  # of the gathered weights that a free slot still holds, if any
        self._last_use: Use | None = None
        self._views: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._last_stream = LastStream(memory.device)

    def views(self, holder: Any, build: Callable[[torch.Tensor], _Views]) -> _Views:
        """`holder`'s views of this memory, built once so that a steady step slices nothing."""
        views: _Views | None = self._views.get(holder)
        if views is None:
            views = self._views[holder] = build(self.memory)
        return views

    @property
    def allocated_bytes(self) -> int:
        return self.nbytes

    def open(self) -> None:
        """Get ready for a new holder's first write, on the current stream."""
        self.mark_contents(None)
        self.use_on_current_stream()
        self.wait_until_writable()

    def close(self) -> None:
        """Call when the holder has given it back."""

    def use_on_current_stream(self) -> None:
        """Call before the current stream touches the slot: another may still be reading it."""
        if (stream := self._last_stream.hand_over()) is not None:
            self.memory.record_stream(stream)

    def busy_with(self, use: Use) -> None:
        """Have the next writer wait for `use`."""
        self._last_use = use

    def wait_until_writable(self) -> None:
        if self._last_use is not None:
            self._last_use.wait()
            self._last_use = None

    def mark_contents(self, version: object) -> None:
        self.version = version
        if self._last_use is not None and self._last_use.is_over:
            self._last_use = None


class SlotPool:
    """The free slots of one backend. Ranks take them in the same order, so they agree unasked.

    A taken slot belongs to its holder alone. If a model dies holding one, the memory dies with it
    rather than coming back at a moment that differs between ranks.
    """

    is_transient = False  # whether a slot has memory only while it is leased

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._free: list[Slot] = []  # longest unused first
        self._all: weakref.WeakKeyDictionary[Slot, int] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self.is_captured = False
        self.times_emptied = 0

    @property
    def nbytes(self) -> int:
        return sum(slot.allocated_bytes for slot in self._all)

    def provide(self, sizes: Iterable[int], held: Iterable[Slot] = ()) -> None:
        """Make sure that slots of these sizes are free or `held`, all at once. Collective."""
        spare = sorted(slot.nbytes for slot in (*self._free, *held) if slot in self._all)
        missing = []
        for size in sorted(map(slot_size, sizes), reverse=True):
            if spare and spare[-1] >= size:
                spare.pop()
            else:
                missing.append(size)
        if missing:
            self.backend.reserve(missing)
        for size in missing:
            self.add(size)

    def add(self, nbytes: int) -> Slot:
        """Allocate one more free slot. Collective."""
        slot = self._new_slot(slot_size(nbytes))
        self._all[slot] = next(self._numbers)
        self._free.append(slot)
        return slot

    def has_room(self, nbytes: int) -> bool:
        return bool(self._free) and max(map(_NBYTES, self._free)) >= nbytes

    def choose(self, nbytes: int, version: object = None) -> Slot:
        """The free slot that still holds `version`, else the smallest that fits, else a new one."""
        fitting = [slot for slot in self._free if slot.nbytes >= nbytes]
        for slot in fitting if version is not None else ():
            if slot.version is version:
                return slot
        if len(fitting) < 2:
            return fitting[0] if fitting else self.add(nbytes)
        return min(fitting, key=lambda slot: (slot.nbytes, slot.version is not None))

    def take(self, slot: Slot) -> None:
        self._free.remove(slot)

    def give_back(self, slot: Slot, version: object = None) -> None:
        slot.mark_contents(version)
        if slot not in self._free:
            self._free.append(slot)

    def rewind(self) -> None:
        """Start a step as the last one started, so that each group gets the same addresses."""
        self._free.sort(key=self._all.__getitem__)
        for slot in self._free:
            slot.mark_contents(None)

    def drain(self) -> None:
        """Wait until no peer reads a free slot, so that the pool can be dropped."""
        for slot in self._free:
            slot.use_on_current_stream()
            slot.wait_until_writable()

    def empty(self) -> None:
        """Drop the free slots. Ranks do it together, and then call `provide` again."""
        self.drain()
        self.times_emptied += 1
        self._free = []

    def mark_captured(self) -> None:
        """A CUDA graph's replays write these slots unseen, so no other model may have them."""
        self.is_captured = True

    def _new_slot(self, nbytes: int) -> Slot:
        return Slot(self.backend.allocate(nbytes, torch.uint8))


class Lease:
    """One holder's claim on a slot. Wherever `acquire` stops, `release` returns what it took."""

    __slots__ = ("pool", "slot")

    def __init__(self, pool: SlotPool) -> None:
        self.pool = pool
        self.slot: Slot | None = None

    def acquire(self, nbytes: int, version: object = None) -> Slot:
        """A slot that still has this `version` if there is one, else one ready to be written."""
        slot = self.slot = self.pool.choose(nbytes, version)
        self.pool.take(slot)
        if version is None or slot.version is not version:
            slot.open()
            self.pool.backend.discard(slot.memory)
        return slot

    def release(self, version: object = None) -> None:
        if (slot := self.slot) is not None:
            self.pool.give_back(slot, version)
            self.slot = None
            slot.close()


def aligned(nbytes: int) -> int:
    return ceil_div(nbytes, _ALIGNMENT) * _ALIGNMENT


def slot_size(nbytes: int) -> int:
    return aligned(max(nbytes, 1))
