"""Every private PyTorch name that this package relies on, and all that needs a GPU build."""

import ctypes
import importlib
from typing import Any

import torch
import torch.distributed as dist
from mfsdp_comm.torch_support import require_names
from torch.distributed import distributed_c10d as c10d

require_names(
    "mfsdp-comm-nccl",
    """
    torch._C._storage_Use_Count
    torch.UntypedStorage._cdata
    torch.distributed.ProcessGroup._get_backend
    torch.distributed._symmetric_memory.rendezvous
    torch.distributed.distributed_c10d._world.pg_map
    """,
)
if dist.is_nccl_available():
    require_names("mfsdp-comm-nccl", "torch.distributed.ProcessGroupNCCL._comm_ptr")

DEVICE_TYPE = "cuda"
cuda: Any = torch.cuda

# Torch 2.16 has two implementations, each with a name of its own as well.
_TRANSPORTS = ("nccl", "nccl2", "nccl-legacy")


def gpu_vendor() -> str | None:
    """Whose GPUs this build of PyTorch can use here, if anyone's."""
    if not torch.cuda.is_available():
        return None
    return "AMD" if torch.version.hip else "NVIDIA"


def torch_release() -> tuple[int, int]:
    major, minor, *_ = torch.__version__.split(".")
    return int(major), int(minor)


def nccl_version() -> tuple[int, ...] | None:
    """Of the library that is loaded, which need not be the one PyTorch was built with."""
    if not dist.is_nccl_available():
        return None
    group_class: Any = dist.ProcessGroupNCCL
    return tuple(group_class.get_runtime_nccl_version())


def nccl_of(group: dist.ProcessGroup) -> Any | None:
    """The ProcessGroupNCCL that carries the group's GPU tensors, if one does."""
    pairs = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    if pairs.get(DEVICE_TYPE) not in _TRANSPORTS:
        return None
    return group._get_backend(torch.device(DEVICE_TYPE))


def communicator_address(nccl: Any) -> int:
    """The `ncclComm_t` of a ProcessGroupNCCL on the current device."""
    return int(nccl._comm_ptr())


def nccl_has_started() -> bool:
    """Whether any communicator exists. NCCL reads each variable once for the whole process."""
    carriers = map(nccl_of, list(c10d._world.pg_map))
    return any(nccl is not None and _has_communicator(nccl) for nccl in carriers)


def _has_communicator(nccl: Any) -> bool:
    if hasattr(nccl, "_is_initialized"):
        return bool(nccl._is_initialized())
    # Torch 2.16's class lacks that, and connects as it is made unless its options say otherwise.
    return not getattr(nccl.options, "lazy_init", False) or communicator_address(nccl) != 0


def is_destroyed(group: dist.ProcessGroup) -> bool:
    return group not in c10d._world.pg_map


def has_other_owners(storage: torch.UntypedStorage) -> bool:
    """Whether any tensor still uses `storage`."""
    return torch._C._storage_Use_Count(storage._cdata) > 1


def linked_libraries() -> Any:
    """Finds a C function in the libraries that this torch has loaded, and in no other copy."""
    return ctypes.CDLL(torch._C.__file__)


def symmetric_memory() -> Any:
    return importlib.import_module("torch.distributed._symmetric_memory")
