"""Every private PyTorch name that this package relies on, and all that needs a GPU build."""

import importlib
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

DEVICE_TYPE = "cuda"
cuda: Any = torch.cuda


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
    if "cuda:nccl" not in dist.get_backend_config(group).split(","):
        return None
    return group._get_backend(torch.device("cuda"))


def nccl_has_started() -> bool:
    """Whether any communicator exists. NCCL reads each variable once for the whole process."""
    carriers = map(nccl_of, list(c10d._world.pg_map))
    return any(nccl is not None and nccl._is_initialized() for nccl in carriers)


def is_destroyed(group: dist.ProcessGroup) -> bool:
    return group not in c10d._world.pg_map


def has_other_owners(storage: torch.UntypedStorage) -> bool:
    """Whether any tensor still uses `storage`."""
    return torch._C._storage_Use_Count(storage._cdata) > 1


def symmetric_memory() -> Any:
    return importlib.import_module("torch.distributed._symmetric_memory")
