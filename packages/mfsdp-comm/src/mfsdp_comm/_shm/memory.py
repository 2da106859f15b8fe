"""Allocations that every rank maps, and how to find the one behind an address."""

import bisect
import ctypes
import mmap
import weakref
from functools import lru_cache

import torch

from mfsdp_comm._alignment import round_up
from mfsdp_comm.host_memory import accept

# One array type for any address: ctypes would otherwise make a class for each size.
_AddressSpace = ctypes.c_ubyte * (1 << 46)


def _tensor_over(window: object, numel: int, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.frombuffer(window, dtype=dtype, count=numel)


@lru_cache(maxsize=4096)
def view(address: int, numel: int, dtype: torch.dtype) -> torch.Tensor:
    """A tensor over whatever is at `address`.

    It owns nothing, so the cache keeps no memory alive and stays right when an address is reused.
    """
    return _tensor_over(_AddressSpace.from_address(address), numel, dtype)


def stride_for(nbytes: int) -> int:
    """The distance between ranks' parts of a segment: whole pages, so that none is shared."""
    return round_up(max(nbytes, 1), mmap.PAGESIZE)


class Segment:
    """One allocation: every rank's part, `stride` bytes apart. Unmapped when this object dies."""

    def __init__(self, ticket: str, stride: int, rank: int, serial: int) -> None:
        self._mapping = accept(ticket)
        self.serial = serial  # The same on every rank.
        self.stride = stride
        self.base: int = self._mapping.data_ptr()
        self.own = self.base + rank * stride

    def own_part(self, nbytes: int) -> torch.Tensor:
        """This rank's bytes. Their storage keeps the segment alive."""
        return _tensor_over(self._window(self.own), nbytes, torch.uint8)

    def all_parts(self) -> memoryview:
        return memoryview(self._window(self.base)).cast("B")[: self._mapping.nbytes]

    def _window(self, address: int) -> "ctypes.Array[ctypes.c_ubyte]":
        window = _AddressSpace.from_address(address)
        vars(window)["segment"] = self
        return window


class SegmentTable:
    """Finds the segment that holds an address, without keeping any alive."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._segments: list[weakref.ref[Segment]] = []

    def add(self, segment: Segment) -> None:
        live = [known for reference in self._segments if (known := reference()) is not None]
        live = sorted([*live, segment], key=lambda known: known.own)
        self._starts = [known.own for known in live]
        self._segments = [weakref.ref(known) for known in live]

    def find(self, address: int) -> Segment | None:
        index = bisect.bisect_right(self._starts, address) - 1
        segment = self._segments[index]() if index >= 0 else None
        return segment if segment and address < segment.own + segment.stride else None
