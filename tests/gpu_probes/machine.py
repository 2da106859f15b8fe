"""What the machine is and can do, found without our code."""

import os
import platform
import shutil
import subprocess
import sys
from importlib import metadata

import torch
import torch.distributed as dist

from . import ROOT


def describe(rank):
    accelerator = torch.accelerator.current_accelerator()
    usable = accelerator and accelerator.type == rank.device_type and rank.gpu.device_count()
    if not usable or (torch.version.hip and not rank.simulated):
        raise RuntimeError(
            f"torch {torch.__version__} of {sys.executable} finds no NVIDIA GPU. Run this on a "
            "machine with one, and set PYTHON to the interpreter that you train with."
        )
    assert torch.ones(3, device=rank.device_type).sum().item() == 3
    facts = {
        "gpus": [rank.gpu.get_device_name(index) for index in range(rank.gpu.device_count())],
        "gpu_bytes": rank.gpu.mem_get_info()[1],
        "cores": len(os.sched_getaffinity(0)),
        "system": platform.platform(),
        "python": platform.python_version(),
        "torch": torch.__version__,
    }
    if not rank.simulated:
        facts["cuda"] = torch.version.cuda
        facts["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
        facts["driver"] = ask("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    return facts | {
        "mfsdp": metadata.version("mfsdp-fsdp2"),
        "installed_in": str(metadata.distribution("mfsdp-fsdp2").locate_file("")),
        "backends": sorted(metadata.entry_points(group="mfsdp.backends").names),
        "commit": ask("git", "-C", ROOT, "describe", "--always", "--dirty"),
    }


def ask(*command):
    """The first line of a command's answer, or None if this machine gives none."""
    if not shutil.which(command[0]):
        return None
    done = subprocess.run(command, capture_output=True, text=True)
    return None if done.returncode else done.stdout.partition("\n")[0]


def transport(rank):
    """Whether NCCL serves two ranks here. If not, the probes of several ranks use gloo."""
    total = torch.ones(1, device=rank.join())
    dist.all_reduce(total)
    assert total.item() == rank.size
    return placing(rank)


def placing(rank):
    """The transport, and each rank's GPU."""
    gpus = [None] * rank.size
    dist.all_gather_object(gpus, rank.gpu.current_device())
    return {"transport": str(dist.get_backend()), "gpus": gpus}
