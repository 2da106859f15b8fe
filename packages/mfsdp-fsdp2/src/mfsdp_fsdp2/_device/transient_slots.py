"""Slots that have memory only while they are leased, so that activations can use it in between.

The memory comes from torch's caching allocator, on the compute stream. It goes back once that
stream has waited for the collective. So nothing calls `record_stream`, which would let the memory
in use grow with the host's lead over the device.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from mfsdp_comm import Backend

from .ordering import LastStream, current_stream, is_capturing
from .slots import Slot, SlotPool, slot_size


class TransientSlot(Slot):
    """Its storage is resized, so the views of it serve lease after lease."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        with torch.inference_mode(False):  # inference tensors cannot be written later
            super().__init__(torch.empty(nbytes, dtype=torch.uint8, device=device))
        self._storage, self._device = self.memory.untyped_storage(), device
        self._allocated_on = current_stream(device)

    def __del__(self) -> None:
        # A model that is dropped may leave a prefetch in flight.
        use = vars(self).get("_last_use")
        for stream in () if use is None or use.is_over else use.streams:
            self.memory.record_stream(stream)

    @property
    def allocated_bytes(self) -> int:
        return self._storage.nbytes()

    def use_on_current_stream(self) -> None:
        self._last_stream.hand_over()

    def open(self) -> None:
        if not self._storage.nbytes():
            self._allocated_on = current_stream(self._device)
            self._last_stream = LastStream(self._device)
            self._storage.resize_(self.nbytes)
        super().open()

    def close(self) -> None:
        self.mark_contents(None)
        self.use_on_current_stream()
        self.wait_until_writable()
        home, current = self._allocated_on, current_stream(self._device)
        if home is not None and current is not None and home != current:
            captures = is_capturing(self._device)
            with home:
                # The allocator gives the memory to that stream next. Nothing that is captured
                # uses memory from before the capture.
                if is_capturing(self._device) == captures:
                    home.wait_stream(current)
        self._storage.resize_(0)


class TransientPool(SlotPool):
    """For backends whose collectives take any memory. Nothing here is collective."""

    is_transient = True

    def provide(self, sizes: Iterable[int], held: Iterable[Slot] = ()) -> None:
        pass

    def has_room(self, nbytes: int) -> bool:
        return True

    def choose(self, nbytes: int, version: object = None) -> Slot:
        size = slot_size(nbytes)
        return next((slot for slot in self._free if slot.nbytes == size), None) or self.add(size)

    def mark_captured(self) -> None:
        """A graph's allocations come from a pool of its own."""

    def _new_slot(self, nbytes: int) -> Slot:
        return TransientSlot(nbytes, self.backend.device)


def new_pool(backend: Backend) -> SlotPool:
    """A CPU keeps its slots: malloc would fault their pages in again each time."""
    is_fixed = backend.needs_own_memory or backend.device.type == "cpu"
    return SlotPool(backend) if is_fixed else TransientPool(backend)
