"""What this node has of the software that MORI needs, and how MORI knows the node."""

import importlib
import importlib.metadata
import os
import re
import socket
import sys
from pathlib import Path
from typing import Any

from mfsdp_comm_mori import _compat as compat

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_PYTHONS_WITH_WHEELS = ((3, 10), (3, 12))
_FROM_SOURCE = "build MORI from its source, github.com/ROCm/mori"
_EXACT_VERSION = (
    "The wheel needs that exact version of the system's gRPC, protobuf and their dependencies. "
    "Install libgrpc++-dev and libprotobuf-dev on the distribution that the wheel was built on "
    f"(Ubuntu 24.04 for Python 3.12), or {_FROM_SOURCE}."
)
# By a pattern in the loader's error.
_LIBRARY_CURES = {
    "libamdhip64|libhsa-runtime": (
        f"The wheel links ROCm 7. Install that and add it to LD_LIBRARY_PATH, or {_FROM_SOURCE}."
    ),
    "lib(grpc|gpr|protobuf|absl|upb|re2|cares|address_sorting)": _EXACT_VERSION,
}
_OTHER_LIBRARIES = "MORI needs ROCm 7, libpci, libibverbs, libnuma and libdrm. Install them."


def shmem() -> Any:
    return importlib.import_module("mori.shmem")


def ccl() -> Any:
    return importlib.import_module("mori.ccl")


def jit() -> Any:
    return importlib.import_module("mori.jit.core")


def host_name() -> str:
    return socket.gethostname()


def node_id() -> str:
    """As MORI has it. Containers on one machine differ in host name, and machines may share one."""
    return os.environ.get("MORI_NODE_ID") or read(_BOOT_ID, "") or host_name()


def software_problem() -> str | None:
    """Why MORI cannot run here, with the cure."""
    try:
        shmem().shmem_barrier_on_stream  # noqa: B018
        ccl().HierAllGather  # noqa: B018
        jit().FileBaton  # noqa: B018
    except (OSError, ImportError, AttributeError) as error:
        # The loader's error is an OSError for the libraries that MORI preloads, else ImportError.
        if isinstance(error, OSError) or re.search(r"\.so\b", str(error)):
            cures = (cure for name, cure in _LIBRARY_CURES.items() if re.search(name, str(error)))
            return f"MORI cannot load a native library ({error}). {next(cures, _OTHER_LIBRARIES)}"
        return f"MORI is missing or too old ({error}). {_how_to_install()}"
    if not _hipcc().is_file():
        return (
            f"MORI compiles its kernels at run time, and there is no {_hipcc()}. Install ROCm's "
            "compiler, or point ROCM_PATH at it."
        )
    return _rocm_problem()


def mori_version() -> str:
    try:
        return importlib.metadata.version("amd-mori")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def facts() -> dict[str, str]:
    return {
        "amd-mori": mori_version(),
        "ROCm": read(_rocm() / ".info" / "version"),
        "hipcc": str(_hipcc()) if _hipcc().is_file() else "missing",
        **{name: value for name, value in sorted(os.environ.items()) if _is_setting(name)},
    }


def read(path: Path, otherwise: str = "unknown") -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return otherwise


def _how_to_install() -> str:
    major, minor = sys.version_info[:2]
    if (major, minor) in _PYTHONS_WITH_WHEELS:
        return "Run `pip install 'amd-mori>=1.2.4,<1.3'`."
    return (
        f"There are wheels for Python 3.10 and 3.12, but not for this {major}.{minor}. Under one "
        f"of those, run `pip install 'amd-mori>=1.2.4,<1.3'`, or {_FROM_SOURCE}."
    )


def _rocm_problem() -> str | None:
    """Another major release is another libamdhip64, which would not know torch's streams."""
    try:
        built_for = importlib.import_module("mori._rocm_build_info").ROCM_BUILD_VERSION
    except ImportError:
        return None
    torchs = compat.rocm_version()
    if not built_for or built_for.split(".")[0] == torchs.split(".")[0]:
        return None
    return (
        f"MORI was built for ROCm {built_for}, and torch for ROCm {torchs}. Install a torch for "
        f"the same major release, or {_FROM_SOURCE}."
    )


def _is_setting(name: str) -> bool:
    return name.startswith(("MORI_", "MFSDP_MORI_"))


def _rocm() -> Path:
    return Path(os.environ.get("ROCM_PATH", "/opt/rocm"))


def _hipcc() -> Path:
    return _rocm() / "bin" / "hipcc"
