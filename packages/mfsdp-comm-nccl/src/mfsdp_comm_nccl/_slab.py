"""One segment of symmetric memory, handed out at offsets that are equal on every rank."""

from typing import Any

import torch

from mfsdp_comm_nccl import _torch_compat as compat

_ALIGNMENT = 256  # NCCL's vectorized kernels need 16 bytes, and Blackwell's all-gather 256.


def aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


class Slab:
    """Each slab has a memory pool to itself.

    In a shared pool, addresses would decide which free block is reused and in which order segments
    are registered, and addresses differ between ranks. The slab holds its memory until it is
    dropped, which ranks do together.
    """

    def __init__(self, allocator: Any, nbytes: int, device: torch.device) -> None:
        self.nbytes = max(nbytes, _ALIGNMENT)
        self.registered = False
        self._used = 0
        with compat.cuda.device(device):
            pool = compat.cuda.MemPool(allocator, no_split=True)
            with compat.cuda.use_mem_pool(pool):
                memory = torch.empty(self.nbytes, dtype=torch.uint8, device=device)
        # Attributes die in this order: the pool can give back only memory that is free.
        self._storage = memory.untyped_storage()
        self.pool = pool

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
