"""All that needs a GPU build of PyTorch."""

from typing import Any

import torch
import torch.distributed as dist

DEVICE_TYPE = "cuda"
cuda: Any = torch.cuda


def has_amd_gpu() -> bool:
    return bool(torch.version.hip) and torch.cuda.is_available()


def uses_rccl(group: dist.ProcessGroup) -> bool:
    return "cuda:nccl" in dist.get_backend_config(group).split(",")
