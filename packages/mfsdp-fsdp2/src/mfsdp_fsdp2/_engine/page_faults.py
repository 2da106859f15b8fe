"""Lets host memory be freed and taken again every step without paying for page faults.

glibc's malloc returns large mappings, and the free top of its heap, to the system. Faulting them in
again 4 KiB at a time costs several times as much as filling them.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
import weakref
from typing import Any

import torch

_LARGE_BYTES = 2 << 20  # a huge page

_highest: weakref.ref[torch.Tensor] | None = None


def note_allocation(tensor: torch.Tensor) -> None:
    """Call this on a contiguous tensor with new memory, before writing to it."""
    global _highest
    if sys.platform != "linux" or not tensor.is_cpu or tensor.nbytes < _LARGE_BYTES:
        return
    _prefer_huge_pages(tensor)
    highest = _highest() if _highest else None
    highest_address = 0 if highest is None else highest.data_ptr()
    end_of_heap = _libc().sbrk(0)  # malloc's separate mappings lie beyond it
    if highest_address < tensor.data_ptr() < end_of_heap:
        _highest = weakref.ref(tensor)


def holds_heap_open(tensor: torch.Tensor) -> bool:
    """Whether no noted tensor lies higher in the heap.

    While it stays allocated, what is freed below it remains with malloc, ready for any other use.
    """
    return _highest is not None and _highest() is tensor


def _prefer_huge_pages(tensor: torch.Tensor) -> None:
    """Only advice: the system may decline."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        nbytes = (tensor.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _libc().madvise(tensor.data_ptr() + skipped, nbytes, mmap.MADV_HUGEPAGE)


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    libc.sbrk.argtypes, libc.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_ssize_t
    return libc
