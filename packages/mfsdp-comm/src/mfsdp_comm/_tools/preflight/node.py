"""What a rank can find out about its node without talking to any other."""

import os
import platform
import socket
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mfsdp_comm import _registry
from mfsdp_comm._errors import SelectionError
from mfsdp_comm._selection import how_to_choose
from mfsdp_comm._tools.job import Job
from mfsdp_comm._tools.preflight.report import Facts, Problem

# Nodes that differ in these cannot work together. Other differences are only shown.
MUST_MATCH = ("backend", "device", "options", "torch", "mfsdp-comm", "backend package", "NCCL")

_VARIABLE_PREFIXES = (
    *("MFSDP_", "FSDP_", "GLOO_", "NCCL_", "RCCL_", "MORI_", "TORCH_NCCL_", "HSA_", "PYTORCH_"),
    *("CUDA_VISIBLE_", "HIP_VISIBLE_", "ROCR_VISIBLE_"),
)
_NETWORK = Path("/sys/class/net")
_RDMA = Path("/sys/class/infiniband")


def inspect_node(job: Job, backend: str, *, in_groups: bool) -> tuple[Facts, list[Problem]]:
    backend_facts, problems = _backend(backend, job.device)
    variables = {k: v for k, v in sorted(os.environ.items()) if k.startswith(_VARIABLE_PREFIXES)}
    facts = _versions() | _devices(job) | _interfaces() | _rdma() | variables | backend_facts
    return facts, [*_device_problems(job, in_groups), *_interface_problems(job), *problems]


def _versions() -> Facts:
    facts = {
        "python": platform.python_version(),
        "kernel": platform.release(),
        "torch": str(torch.__version__),
        "mfsdp-comm": version("mfsdp-comm"),
    }
    if torch.cuda.is_available() and dist.is_nccl_available():
        facts["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return facts


def _gpus(job: Job) -> Any:
    return torch.get_device_module("cuda" if job.device_type == "cpu" else job.device_type)


def _devices(job: Job) -> Facts:
    names = [_gpus(job).get_device_name(index) for index in range(_gpus(job).device_count())]
    gpus = ", ".join(f"{names.count(name)} x {name}" for name in sorted(set(names)))
    return {"CPUs": f"{os.cpu_count()} x {platform.machine()}", "GPUs": gpus or "none"}


def _interfaces() -> Facts:
    """Without addresses, in which nodes are meant to differ."""
    return {
        f"interface {name}": _describe(_NETWORK / name, "operstate", "mtu", "speed")
        for name in _interface_names()
        if not name.startswith("lo")
    }


def _rdma() -> Facts:
    facts = {}
    for port in sorted(_RDMA.glob("*/ports/*")):
        adapter = port.parents[1]
        link = _describe(port, "state", "rate", "link_layer")
        facts[f"RDMA {adapter.name}:{port.name}"] = f"{link}, {_describe(adapter, 'fw_ver')}"
    return facts or {"RDMA": "none"}


def _describe(folder: Path, *files: str) -> str:
    return ", ".join(f"{name} {_read(folder / name)}" for name in files)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return "unknown"


def _interface_names() -> list[str]:
    return sorted(name for _, name in socket.if_nameindex())


def _backend(name: str, device: torch.device) -> tuple[Facts, list[Problem]]:
    facts: Facts = {}
    if name == "auto":
        return facts, []
    if package := _registry.package_of(name):
        facts["backend package"] = package
    try:
        backend = _registry.find(name)
        facts |= {f"{name}: {key}": str(value) for key, value in backend.diagnose(device).items()}
        reason = backend.unavailable_reason(device)
    except SelectionError as error:
        reason = str(error)
    except Exception as error:
        reason = f"it raised {error!r}. Repair or reinstall its package."
    if reason is None:
        return facts, []
    return facts, [Problem(f"The backend {name!r} cannot run: {reason}", how_to_choose())]


def _device_problems(job: Job, in_groups: bool) -> Iterator[Problem]:
    count = _gpus(job).device_count()
    # A launcher may show each rank only its own GPU, or its shard group's.
    narrowed = any(name.endswith("_VISIBLE_DEVICES") for name in os.environ)
    own_gpus = narrowed and (count == 1 or (in_groups and count > 1))
    if job.device_type != "cpu" and job.local_rank >= count and not own_gpus:
        yield Problem(
            f"There are more ranks than the {count} GPUs that torch {torch.__version__} sees.",
            "Start one rank per GPU. Check the driver, CUDA_VISIBLE_DEVICES and torch's build.",
        )


def _interface_problems(job: Job) -> Iterator[Problem]:
    present = _interface_names()
    cure = f"Set it to one of {', '.join(present)}."
    for name in filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")):
        if name not in present:
            yield Problem(f"GLOO_SOCKET_IFNAME names {name!r}, which does not exist.", cure)
        elif _read(_NETWORK / name / "operstate") == "down":
            yield Problem(f"GLOO_SOCKET_IFNAME names {name!r}, which is down.", "Bring it up.")
    # NCCL takes prefixes, or exact names after "=", or exclusions after "^".
    wanted = os.environ.get("NCCL_SOCKET_IFNAME", "")
    prefixes = tuple(wanted.lstrip("=").split(","))
    matched = wanted.startswith("^") or any(name.startswith(prefixes) for name in present)
    if job.device_type != "cpu" and not matched:
        yield Problem(f"NCCL_SOCKET_IFNAME={wanted} matches no interface.", cure)
