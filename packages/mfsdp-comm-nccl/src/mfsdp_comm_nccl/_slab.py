"""One segment of symmetric memory, handed out at offsets that are equal on every rank."""

import contextlib
import ctypes
from typing import Any

import torch
import torch.distributed as dist

from mfsdp_comm_nccl import _compat as compat

_ALIGNMENT = 256  # NCCL's vectorized kernels need 16 bytes, and Blackwell's all-gather 256.

# Freeing a pool calls the communicators that it is registered with, and aborts the process if one
# has been destroyed. So neither the garbage collector nor the interpreter's exit may free a slab.
_held: set["Slab"] = set()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_held))


def aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


class Slab:
    """Each slab has a memory pool to itself.

    In a shared pool, addresses would decide which free block is reused and in which order segments
    are registered, and addresses differ between ranks. The slab holds its memory until
    `release`, which ranks call together. Without an allocator it is ordinary memory in no pool.
    """

    def __init__(self, allocator: Any | None, nbytes: int, device: torch.device) -> None:
        self.nbytes = max(nbytes, _ALIGNMENT)
        self.groups: list[dist.ProcessGroup] = []  # Those that it is registered with.
        self._used = 0
        with compat.cuda.device(device):
            pool = None if allocator is None else compat.cuda.MemPool(allocator, no_split=True)
            with contextlib.nullcontext() if pool is None else compat.cuda.use_mem_pool(pool):
                # Not `torch.empty`, whose fill in deterministic mode would meet RCCL's stale error.
                storage = torch.UntypedStorage(self.nbytes, device=device)
        # Attributes die in this order: the pool can give back only memory that is free.
        self._storage = storage
        self.pool = pool
        if pool is not None:
            _held.add(self)

    def release(self) -> None:
        """Let the memory go with its last user."""
        _held.discard(self)

    @property
    def room(self) -> int:
        return self.nbytes - self._used

    @property
    def in_use(self) -> bool:
        return compat.has_other_owners(self._storage)

    def whole(self) -> torch.Tensor:
        return self._part(0, self.nbytes)

    def take(self, nbytes: int) -> torch.Tensor:
        start, self._used = self._used, self._used + aligned(nbytes)
        return self._part(start, nbytes)

    def offset_of(self, tensor: torch.Tensor) -> int | None:
        offset = tensor.data_ptr() - self._storage.data_ptr()
        return offset if 0 <= offset < self.nbytes else None

    def _part(self, start: int, nbytes: int) -> torch.Tensor:
        # Not a view: with a shared version counter, a write to one part would seem to edit all.
        empty = torch.empty(0, dtype=torch.uint8, device=self._storage.device)
        return empty.set_(self._storage, start, (nbytes,), (1,))
