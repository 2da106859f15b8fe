"""The `nccl` backend: memory from NCCL's allocator, registered in the best way each group has."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from mfsdp_comm import Backend, CommunicationError, TorchBackend
from mfsdp_comm.control import Control

from mfsdp_comm_nccl import _compat as compat
from mfsdp_comm_nccl import _native
from mfsdp_comm_nccl._environment import REGISTER_HOOK, Variable, is_on
from mfsdp_comm_nccl._slab import Slab
from mfsdp_comm_nccl._symmetric import SymmetricBackend

_NVLS_BY_DEFAULT = (2, 29)
_WINDOWS_WITHOUT_LOCAL_REGISTER = (2, 28)
# Before this, a window that cannot be made leaves an ordinary registration. Since, it leaves none.
_WINDOW_OR_NOTHING = (2, 29)
_LOCAL_REGISTER = "NCCL_LOCAL_REGISTER"


class NcclBackend(SymmetricBackend):
    """Lets NCCL use its symmetric kernels, or else work in place, once the memory is registered.

    That happens after the first backward or, with MFSDP_NCCL_REGISTER=manual, in `register()`.
    """

    name = "nccl"
    interface_version = 1
    accelerated = frozenset({"all_gather", "reduce_scatter", "all_reduce"})

    _vendor = "NVIDIA"
    _library = "NCCL"
    _oldest_library = (2, 27)

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        self._version = compat.nccl_version() or ()
        self._pool_allocator: Any | None = None
        self._asks_for_windows = False
        self._borrowers: dict[dist.ProcessGroup, TorchBackend] = {}

    @classmethod
    def unavailable_reason(cls, device: torch.device) -> str | None:
        reason = super().unavailable_reason(device)
        if reason is None and is_on(REGISTER_HOOK):
            return (
                f"{REGISTER_HOOK} has torch register all memory the ordinary way, after which it "
                "skips the symmetric registration. Unset it."
            )
        return reason

    def lend_memory(self, borrower: Backend) -> None:
        """Other groups get ordinary registration, which is local: their slabs may differ."""
        self._check_usable()
        group = borrower.group
        if not isinstance(borrower, TorchBackend) or compat.nccl_of(group) is None:
            return
        if group is self.group or borrower.world_size == 1:
            return
        # NCCL needs registered memory from all of a group's ranks or from none.
        able = self._pool_allocator is not None and is_on(_LOCAL_REGISTER) is not False
        states = borrower.exchange(bytes([able, self.registered]), tag="lending nccl's memory")
        if not able or len(set(states)) > 1:
            return
        self._connect(group)
        self._borrowers[group], self._kinds[group] = borrower, "ordinary"
        if self.registered:
            self._register_with(group)

    def _variables(self) -> Iterable[Variable]:
        if compat.nccl_has_started() and (compat.nccl_version() or ()) >= _NVLS_BY_DEFAULT:
            return []
        # With 1, NCCL skips its own check for multicast.
        return [Variable("NCCL_NVLS_ENABLE", "1")] if self._has_multicast() else []

    def _has_multicast(self) -> bool:
        return bool(self._nccl.supports_tensor_alloc(self.device))

    def _open(self) -> None:
        super()._open()
        allocator = self._find_allocator()
        if not self._on_all_ranks(allocator is not None, "NCCL's allocator"):
            warnings.warn(
                f"torch {torch.__version__} gives NCCL's allocator only to GPUs with multicast "
                "(Hopper or later, behind an NVSwitch), which a rank of this group lacks. The nccl "
                "backend will register nothing, and run the same kernels as 'torch'.",
                stacklevel=2,
            )
            return
        self._pool_allocator = allocator
        symmetric = self._makes_windows()
        # An older NCCL cannot say whether NVLink joins the nodes, but there asking loses nothing.
        self._asks_for_windows = symmetric or self._version < _WINDOW_OR_NOTHING
        self._kinds[self.group] = "symmetric" if symmetric else "ordinary"
        independent = symmetric and self._version >= _WINDOWS_WITHOUT_LOCAL_REGISTER
        if is_on(_LOCAL_REGISTER) is False and not independent:
            raise CommunicationError(
                f"{_LOCAL_REGISTER}=0 makes this group's {self._kinds[self.group]} registration "
                "succeed and do nothing. Unset it."
            )

    def _find_allocator(self) -> Any | None:
        try:
            return self._nccl.mem_allocator
        except RuntimeError:  # Torch blames NCCL's version, but what it tests is the GPU.
            if self._has_multicast():
                raise
            return None

    def _makes_windows(self) -> bool:
        """Between nodes that takes NVLink, or a network that the GPU drives (GIN)."""
        one_node = self._count_nodes() == 1
        with compat.cuda.device(self.device):
            answer = _native.makes_windows(compat.communicator_address(self._nccl), self._version)
        return self._on_all_ranks(one_node if answer is None else answer, "support for windows")

    def _on_all_ranks(self, holds: bool, tag: str) -> bool:
        return not Control(self).union(not holds, tag)

    def _allocator(self) -> Any | None:
        return self._pool_allocator

    def _register(self) -> None:
        super()._register()
        if not self.registered:
            for borrower in self._borrowers.values():
                if borrower.usable:
                    # Replicas that register at different moments are named at their next exchange.
                    borrower._announce(b"registration of the nccl backend's memory")

    def _register_slab(self, slab: Slab, group: dist.ProcessGroup) -> None:
        nccl: Any = compat.nccl_of(group)
        nccl.register_mem_pool(slab.pool, symm=self._asks_for_windows and group is self.group)

    def _release_slab(self, slab: Slab) -> None:
        for group in slab.groups:
            nccl: Any = compat.nccl_of(group)
            nccl.deregister_mem_pool(slab.pool)
        slab.release()
