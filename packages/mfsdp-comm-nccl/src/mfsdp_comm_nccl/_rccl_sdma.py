"""The `rccl_sdma` backend: RCCL gathers on the copy engines, in PyTorch's symmetric memory."""

import os
import socket
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from mfsdp_comm import CommunicationError

from mfsdp_comm_nccl import _torch_compat as compat
from mfsdp_comm_nccl._environment import REGISTER_HOOK, Variable
from mfsdp_comm_nccl._slab import Slab
from mfsdp_comm_nccl._symmetric import SymmetricBackend, dotted

_POLICY = "NCCL_CTA_POLICY"
_ZERO_CTAS = 2  # A bit of the policy: use copy engines instead of compute units.
_COPY_ENGINES_ACROSS_NODES = (2, 30, 6)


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
        policy = os.environ.get(_POLICY, "").strip()
        if policy and not _uses_copy_engines(policy):
            return f"{_POLICY}={policy} keeps RCCL off the copy engines. Set it to {_ZERO_CTAS}."
        return None

    def _variables(self) -> Iterable[Variable]:
        # The group's options can carry the policy too. An unset one is negative.
        option = getattr(self._nccl.options.config, "cta_policy", -1)
        if not _uses_copy_engines(str(option)):
            yield Variable(_POLICY, str(_ZERO_CTAS), essential=True)
        yield Variable("NCCL_CUMEM_ENABLE", "1", essential=True)
        yield Variable("NCCL_LOCAL_REGISTER", "0")
        yield Variable(REGISTER_HOOK, "true", read_by_torch=True)

    def _open(self) -> None:
        super()._open()
        hosts = set(self.exchange(socket.gethostname().encode(), tag="host names"))
        if len(hosts) > 1 and (compat.nccl_version() or ()) < _COPY_ENGINES_ACROSS_NODES:
            warnings.warn(
                f"The group spans {len(hosts)} nodes, so RCCL {dotted(compat.nccl_version())} will "
                f"gather on compute units; copy engines need {dotted(_COPY_ENGINES_ACROSS_NODES)}. "
                "Shard within each node (HSDP), or use the 'mori' backend.",
                stacklevel=2,
            )
        self._choose_symmetric_memory()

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

    def _allocator(self) -> Any:
        return compat.symmetric_memory().get_mempool_allocator(self.device)

    def _register_slab(self, slab: Slab) -> None:
        compat.symmetric_memory().rendezvous(slab.whole(), self.group.group_name)

    def _deregister_slab(self, slab: Slab) -> None:
        """PyTorch's allocator removes the window when it frees the memory."""


def _uses_copy_engines(policy: str) -> bool:
    return bool(int(policy) & _ZERO_CTAS) if policy.isdigit() else "ZERO" in policy.upper()
