"""The `nccl` backend: memory from NCCL's allocator, registered as symmetric windows."""

from collections.abc import Iterable
from typing import Any

import torch

from mfsdp_comm_nccl import _torch_compat as compat
from mfsdp_comm_nccl._environment import REGISTER_HOOK, Variable, is_on
from mfsdp_comm_nccl._slab import Slab
from mfsdp_comm_nccl._symmetric import SymmetricBackend

_NVLS_BY_DEFAULT = (2, 29)


class NcclBackend(SymmetricBackend):
    """Lets NCCL use its symmetric kernels, once the memory is registered.

    That happens after the first backward or, with MFSDP_NCCL_REGISTER=manual, in `register()`.
    """

    name = "nccl"
    interface_version = 1
    accelerated = frozenset({"all_gather", "reduce_scatter", "all_reduce"})

    _vendor = "NVIDIA"
    _library = "NCCL"
    _oldest_library = (2, 27)

    @classmethod
    def unavailable_reason(cls, device: torch.device) -> str | None:
        reason = super().unavailable_reason(device)
        if reason is None and is_on(REGISTER_HOOK):
            return (
                f"{REGISTER_HOOK} has torch register all memory the ordinary way, after which it "
                "skips the symmetric registration. Unset it."
            )
        return reason

    def _variables(self) -> Iterable[Variable]:
        if compat.nccl_has_started() and (compat.nccl_version() or ()) >= _NVLS_BY_DEFAULT:
            return []
        return [Variable("NCCL_NVLS_ENABLE", "1")]

    def _allocator(self) -> Any:
        return self._nccl.mem_allocator

    def _register_slab(self, slab: Slab) -> None:
        self._nccl.register_mem_pool(slab.pool, symm=True)

    def _deregister_slab(self, slab: Slab) -> None:
        self._nccl.deregister_mem_pool(slab.pool)
