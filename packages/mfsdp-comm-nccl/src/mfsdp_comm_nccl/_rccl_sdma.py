"""The `rccl_sdma` backend: RCCL gathers on the copy engines, in PyTorch's symmetric memory."""

import os
import platform
import re
import warnings
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from mfsdp_comm import CommunicationError

from mfsdp_comm_nccl import _compat as compat
from mfsdp_comm_nccl import _native
from mfsdp_comm_nccl._environment import REGISTER_HOOK, Variable
from mfsdp_comm_nccl._slab import Slab
from mfsdp_comm_nccl._symmetric import SymmetricBackend, dotted

_POLICY = "NCCL_CTA_POLICY"
_EFFICIENCY, _ZERO_CTAS = 1, 2  # The policy's bits. The second asks for the copy engines.
_COMBINED_POLICIES = (2, 29)  # From here on, bits can be combined, and named in the variable.
_OLDEST_LINUX = (6, 8)


class RcclSdmaBackend(SymmetricBackend):
    """Takes all-gathers off the compute units, once the memory is registered.

    That happens after the first backward or, with MFSDP_NCCL_REGISTER=manual, in `register()`.
    """

    name = "rccl_sdma"
    interface_version = 1
    accelerated = frozenset({"all_gather"})

    _vendor = "AMD"
    _library = "RCCL"
    _oldest_library = (2, 28)

    @classmethod
    def unavailable_reason(cls, device: torch.device) -> str | None:
        if reason := super().unavailable_reason(device):
            return reason
        if compat.torch_release() < (2, 12):
            return f"rccl_sdma needs torch 2.12 or later, not {torch.__version__}. Upgrade it."
        if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < _OLDEST_LINUX:
            return (
                f"rccl_sdma needs Linux {dotted(_OLDEST_LINUX)} or later, and this node runs "
                f"{platform.release()}, where RCCL's cuMem allocations hang. Upgrade the host's "
                "kernel, or use 'torch' or 'mori'."
            )
        policy, version = os.environ.get(_POLICY), compat.nccl_version() or ()
        if policy and not _uses_copy_engines(policy, version):
            return (
                f"{_POLICY}={policy} keeps RCCL {dotted(version)} off the copy engines. "
                f"Set it to {_ZERO_CTAS}."
            )
        return None

    def _variables(self) -> Iterable[Variable]:
        # The group's options can carry the policy too, as a number. The variable overrides it.
        option = getattr(self._nccl.options.config, "cta_policy", None)
        combined = (compat.nccl_version() or ()) >= _COMBINED_POLICIES
        if option != _ZERO_CTAS and not (combined and option == _ZERO_CTAS | _EFFICIENCY):
            yield Variable(_POLICY, str(_ZERO_CTAS), essential=True)
        yield Variable("NCCL_CUMEM_ENABLE", "1", essential=True)
        yield Variable("NCCL_LOCAL_REGISTER", "0")
        yield Variable(REGISTER_HOOK, "true", read_by_torch=True)

    def _open(self) -> None:
        super()._open()
        _native.clear_stale_hip_error()
        nodes = self._count_nodes()
        self._choose_symmetric_memory()
        self._try_a_rendezvous()
        # Between nodes, RCCL may accept a window and make none.
        self._kinds[self.group] = "symmetric" if nodes == 1 else "unknown"
        if nodes > 1:
            warnings.warn(
                f"The group spans {nodes} nodes, so expect RCCL to gather on compute units: AMD "
                "lists copy engines only within a node. Shard within each node (HSDP), or use the "
                "'mori' backend.",
                stacklevel=2,
            )

    def _choose_symmetric_memory(self) -> None:
        memory = compat.symmetric_memory()
        if (present := memory.get_backend(self.device)) == "NCCL":
            return
        try:
            memory.set_backend("NCCL")
        except RuntimeError as error:
            raise CommunicationError(
                f"PyTorch's symmetric memory cannot switch from {present} to NCCL ({error}). Open "
                "rccl_sdma before anything else uses it, in a build of torch that has both."
            ) from error

    def _try_a_rendezvous(self) -> None:
        """Some builds of torch have every name, but give symmetric memory no communicator."""
        trial = self._new_slab(0)  # Never released: it costs the allocator's smallest segment.
        # A rank on another build would fail alone, and leave its peers in a blocking call.
        self.exchange(b"", tag=f"a trial rendezvous on torch {dotted(compat.torch_release())}")
        try:
            self._register_slab(trial, self.group)
        except RuntimeError as error:
            raise CommunicationError(
                f"PyTorch's symmetric memory cannot register memory with RCCL in torch "
                f"{torch.__version__} ({error}). Use the build that AMD uses for this, torch 2.12 "
                "for ROCm, on a group within one node. Or use 'torch' or 'mori'."
            ) from error

    def _new_slab(self, nbytes: int) -> Slab:
        try:
            return super()._new_slab(nbytes)
        finally:
            _native.clear_stale_hip_error()

    def _allocator(self) -> Any:
        return compat.symmetric_memory().get_mempool_allocator(self.device)

    def _register_slab(self, slab: Slab, group: dist.ProcessGroup) -> None:
        try:
            compat.symmetric_memory().rendezvous(slab.whole(), group.group_name)
        finally:
            _native.clear_stale_hip_error()  # A rendezvous allocates a signal pad.

    def _release_slab(self, slab: Slab) -> None:
        # The window goes when the memory is freed. With a user left, that could be after the group.
        if not (slab.groups and slab.in_use):
            slab.release()


def _uses_copy_engines(policy: str, version: tuple[int, ...]) -> bool:
    """RCCL takes a value of the variable that it does not know, such as 3, for the default."""
    names = policy.upper().split("|") if version >= _COMBINED_POLICIES else []
    return policy == str(_ZERO_CTAS) or ("ZERO" in names and not policy[0].isdigit())
