"""What this node has of the things that MORI needs."""

import contextlib
import importlib
import importlib.metadata
import os
import socket
from pathlib import Path
from typing import Any

_NICS = Path("/sys/class/infiniband")
_INSTALL = "pip install 'amd-mori>=1.2.4,<1.3'"


def shmem() -> Any:
    return importlib.import_module("mori.shmem")


def ccl() -> Any:
    return importlib.import_module("mori.ccl")


def host_name() -> str:
    return socket.gethostname()


def software_problem() -> str | None:
    """Why MORI cannot run here, with the cure."""
    try:
        shmem().shmem_barrier_on_stream  # noqa: B018
        ccl().HierAllGather  # noqa: B018
    except OSError as error:
        return (
            f"MORI cannot load a native library ({error}). Install ROCm 6.4 or later, libpci and "
            "libibverbs."
        )
    except (ImportError, AttributeError) as error:
        return f"MORI is missing or too old ({error}). Run `{_INSTALL}`."
    if not _hipcc().is_file():
        return (
            f"MORI compiles its kernels at run time, and there is no {_hipcc()}. Install ROCm's "
            "compiler, or point ROCM_PATH at it."
        )
    return None


def facts() -> dict[str, str]:
    """Nothing here may differ between healthy nodes, so there are no addresses."""
    version = "not installed"
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        version = importlib.metadata.version("amd-mori")
    nics = sorted(_NICS.glob("*"))
    return {
        "amd-mori": version,
        "ROCm": _read(_rocm() / ".info" / "version"),
        "hipcc": str(_hipcc()) if _hipcc().is_file() else "missing",
        "RDMA devices": str(len(nics)),
        **{f"RDMA device {nic.name}": _describe(nic) for nic in nics},
        **{name: value for name, value in sorted(os.environ.items()) if _is_setting(name)},
    }


def _is_setting(name: str) -> bool:
    return name.startswith(("MORI_", "MFSDP_MORI_"))


def _describe(nic: Path) -> str:
    driver = nic / "device" / "driver"
    ports = [
        f"port {port.name} {_read(port / 'state').rpartition(' ')[2]} at {_read(port / 'rate')}"
        for port in sorted(nic.glob("ports/*"))
    ]
    name = driver.resolve().name if driver.exists() else "unknown"
    return ", ".join([f"driver {name}", f"firmware {_read(nic / 'fw_ver')}", *ports])


def _rocm() -> Path:
    return Path(os.environ.get("ROCM_PATH", "/opt/rocm"))


def _hipcc() -> Path:
    return _rocm() / "bin" / "hipcc"


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return "unknown"
