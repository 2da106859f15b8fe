"""All that needs a GPU build of PyTorch."""

from typing import Any

import torch
import torch.distributed as dist

DEVICE_TYPE = "cuda"
_TRANSPORT = "cuda:nccl"  # Newer releases also have variants, such as nccl2.
cuda: Any = torch.cuda


def has_amd_gpu() -> bool:
    return bool(torch.version.hip) and torch.cuda.is_available()


def gpu_number(device: torch.device) -> int:
    return device.index


def rocm_version() -> str:
    return str(torch.version.hip)


def uses_rccl(group: dist.ProcessGroup) -> bool:
    return any(each.startswith(_TRANSPORT) for each in dist.get_backend_config(group).split(","))
