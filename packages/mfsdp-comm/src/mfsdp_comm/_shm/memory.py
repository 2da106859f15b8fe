"""Memory that every rank maps, with no name in any file system."""

import bisect
import contextlib
import ctypes
import mmap
import os
import secrets
import weakref
from collections.abc import Iterator
from functools import lru_cache

import torch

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
    return max(1, -(-nbytes // mmap.PAGESIZE)) * mmap.PAGESIZE


@contextlib.contextmanager
def offer(nbytes: int) -> Iterator[str]:
    """Create zeroed memory, and yield the ticket with which ranks can map it inside the block.

    A memfd vanishes with its last mapping, however processes end, and /dev/shm's cap does not
    apply. It is reached through /proc, which the kernel opens to this user only.
    """
    installed = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    if nbytes > installed:
        raise MemoryError(
            f"The ranks ask for {nbytes} bytes of shared memory in all, but this host has "
            f"{installed}. Use smaller buffers or more hosts."
        )
    name = f"mfsdp-{secrets.token_hex(16)}"
    descriptor = _memfd_create(name)
    try:
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, nbytes)
        yield f"{name} /proc/{os.getpid()}/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _map(ticket: str, nbytes: int) -> torch.Tensor:
    name, path = ticket.split()
    # On another host or in another container the path is a stranger's file: look before opening.
    if os.readlink(path) != f"/memfd:{name} (deleted)":
        raise FileNotFoundError(f"{path} is not the first rank's memory")
    descriptor = os.open(path, os.O_RDWR)
    try:
        # Unlike Python's mmap, torch's mapping holds no descriptor.
        path = f"/proc/self/fd/{descriptor}"
        return torch.from_file(path, shared=True, size=nbytes, dtype=torch.uint8, device="cpu")
    finally:
        os.close(descriptor)


class Segment:
    """One allocation: every rank's part, `stride` bytes apart. Unmapped when this object dies."""

    def __init__(self, ticket: str, stride: int, rank: int, world_size: int, serial: int) -> None:
        self._mapping = _map(ticket, stride * world_size)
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


def _memfd_create(name: str) -> int:
    """Through libc, because conda's Pythons are built without `os.memfd_create`."""
    close_on_exec = 1
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
