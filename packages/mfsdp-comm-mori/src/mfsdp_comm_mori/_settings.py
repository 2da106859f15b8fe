"""The backend's own environment variables, and those that it needs of MORI."""

import os
import re
from typing import NamedTuple

from mfsdp_comm_mori import _interface

HEAP_SIZE = "MORI_SHMEM_HEAP_SIZE"
LARGEST_GATHER = "MFSDP_MORI_LARGEST_GATHER"
WORKSPACE = "MFSDP_MORI_WORKSPACE"

# The spellings that MORI knows. It reads any other, such as 6GIB, as that many bytes.
_UNITS = {"": 1} | {
    spelling: 1 << shift
    for unit, shift in (("K", 10), ("M", 20), ("G", 30))
    for suffix in (unit, f"{unit}B", f"{unit}b", f"{unit}iB")
    for spelling in (suffix, suffix.lower())
}
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_STALE_READS = "can return stale weights when gathers overlap"
# MORI's modes that must be off, and what they do. MORI takes any value but these as on.
_OFF = ("0", "", "false", "False")
_UNSAFE_MODES = {
    "MORI_HIER_FUSE_LOCAL": _STALE_READS,
    "MORI_HIER_FUSE_REMOTE": _STALE_READS,
    "MORI_HIER_CUDA_GRAPH": "runs extra gathers for each new address, which can hang other ranks",
}


class Settings(NamedTuple):
    """What shapes MORI's state in this process. Ranks must agree on all of it."""

    mode: str
    workspace: str  # "auto", "plain" or "compact".
    largest_gather: int | None  # Bytes of output to size for, if more than the model's.
    heap: int | None  # Bytes, if the user chose.
    # Torch maps its memory in pages, which has no IPC handle: MORI exits if it registers any.
    expandable_segments: bool = False

    def is_compact(self, nodes: int) -> bool:
        """Compact where it can be, since `plain` copies each large result with a compute kernel."""
        if self.workspace == "auto":
            return nodes > 1 and self.mode == "device" and not self.expandable_segments
        return self.workspace == "compact"

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._asdict().items())


def read_settings(expandable_segments: bool = False) -> Settings:
    """Raises ValueError, with the cure, for an environment that MORI should not run in."""
    _check_mori_modes()
    settings = Settings(
        mode=_choice("MFSDP_MORI_MODE", "device", "host_proxy"),
        workspace=_choice(WORKSPACE, "auto", "plain", "compact"),
        largest_gather=_size(LARGEST_GATHER),
        heap=_size(HEAP_SIZE),
        expandable_segments=expandable_segments
        or any(
            "expandable_segments:True" in os.environ.get(name, "").replace(" ", "")
            for name in _ALLOCATOR_VARIABLES
        ),
    )
    if (settings.mode, settings.workspace) == ("host_proxy", "compact"):
        raise ValueError(f"The host proxy has no compact workspace. Unset {WORKSPACE}.")
    if settings.workspace == "compact" and settings.expandable_segments:
        raise ValueError(
            "With a compact workspace MORI registers torch's memory, which it cannot do under "
            f"expandable_segments:True. Turn that off, or set {WORKSPACE}=plain."
        )
    return settings


def waits_on_host() -> bool:
    return _choice("MFSDP_MORI_WAIT", "host", "device") == "host"


def export(settings: Settings, heap_bytes: int) -> None:
    """Set what MORI is about to read, apart from what the user has set."""
    wanted = {"MORI_ENABLE_SDMA": "1", "MORI_HIER_CUDA_GRAPH": "0"}
    wanted[HEAP_SIZE] = f"{heap_bytes >> 30}G"
    if interface := _interface.choose_interface():
        wanted[_interface.VARIABLE] = interface
    if settings.mode == "host_proxy":
        wanted["MORI_HOSTPROXY_SDMA_INTRA"] = "1"  # Otherwise RCCL gathers within each node.
    os.environ.update({name: value for name, value in wanted.items() if not os.environ.get(name)})


def _check_mori_modes() -> None:
    if os.environ.get("MORI_ENABLE_SDMA", "").strip().lower() in ("0", "false", "no", "off"):
        raise ValueError("MORI_ENABLE_SDMA is off, and MORI's gathers need it. Set it to 1.")
    for name, hazard in _UNSAFE_MODES.items():
        if os.environ.get(name, "0") not in _OFF:
            raise ValueError(f"With {name} on, MORI {hazard}. Set it to 0.")


def _choice(name: str, *choices: str) -> str:
    """The first choice is the default."""
    value = os.environ.get(name) or choices[0]
    if value not in choices:
        raise ValueError(f"{name} is {value!r}. Set it to {' or '.join(map(repr, choices))}.")
    return value


def _size(name: str) -> int | None:
    if not (value := os.environ.get(name)):
        return None
    match = re.fullmatch(r"([1-9][0-9]*)([A-Za-z]*)", value)
    if match is None or match[2] not in _UNITS:
        raise ValueError(f"{name} is {value!r}. Set it to a whole size, such as 512M or 6G.")
    return int(match[1]) * _UNITS[match[2]]
