"""Makes host memory cheap to touch for the first time."""

from __future__ import annotations

import ctypes
import functools
import mmap
from collections.abc import Callable

import torch

_HUGE_PAGE_BYTES = 2 << 20


def prefer_huge_pages(tensor: torch.Tensor) -> None:
    """Ask Linux to back a contiguous tensor, not yet written, with huge pages.

    malloc returns large freed blocks to the system, and faulting them in again 4 KiB at a time
    costs several times as much as filling them. This is only advice: the system may decline.
    """
    if tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        nbytes = (tensor.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise()(tensor.data_ptr() + skipped, nbytes, mmap.MADV_HUGEPAGE)


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function
