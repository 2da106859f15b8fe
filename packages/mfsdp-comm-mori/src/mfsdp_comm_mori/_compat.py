"""All that needs a GPU build of PyTorch."""

from typing import Any

import torch
import torch.distributed as dist
from mfsdp_comm.torch_support import require_names

require_names("mfsdp-comm-mori", "torch.cuda.memory._snapshot")

DEVICE_TYPE = "cuda"
_TRANSPORT = "cuda:nccl"  # Newer releases also have variants, such as nccl2.
cuda: Any = torch.cuda


def has_amd_gpu() -> bool:
    return bool(torch.version.hip) and torch.cuda.is_available()


def has_expandable_segments() -> bool:
    """Also if the program turned them on itself, rather than through the environment."""
    return bool(cuda.memory._snapshot()["allocator_settings"]["expandable_segments"])


def gpu_number(device: torch.device) -> int:
    return device.index


def rocm_version() -> str:
    return str(torch.version.hip)


def uses_rccl(group: dist.ProcessGroup) -> bool:
    return any(each.startswith(_TRANSPORT) for each in dist.get_backend_config(group).split(","))
