"""The network interface over which MORI's ranks first connect."""

import fcntl
import os
import socket
import struct

VARIABLE = "MORI_SOCKET_IFNAME"

_SIOCGIFFLAGS, _SIOCGIFADDR = 0x8913, 0x8915
_UP_AND_RUNNING = 0x1 | 0x40


def choose_interface() -> str | None:
    """MORI's own, else RCCL's, else gloo's. None leaves MORI to take the first that it finds.

    Raises ValueError for a name that fits no interface, where MORI would take another.
    """
    for variable in (VARIABLE, "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        if wanted := os.environ.get(variable):
            usable = _usable_interfaces()
            for name in usable:
                if _matches(name, variable, wanted):
                    return name
            raise ValueError(
                f"{variable}={wanted} matches no interface that is up and has an IPv4 address, as "
                f"MORI needs. Set {VARIABLE} to one of {', '.join(usable)}."
            )
    return None


def _matches(name: str, variable: str, wanted: str) -> bool:
    if variable == VARIABLE:
        return name == wanted
    if variable == "GLOO_SOCKET_IFNAME":
        return name in wanted.split(",")
    # RCCL takes prefixes, or exact names after "=", and excludes them after "^".
    listed = wanted.removeprefix("^")
    names = tuple(filter(None, listed.removeprefix("=").split(",")))
    found = name in names if listed.startswith("=") else name.startswith(names)
    return found != wanted.startswith("^")


def _usable_interfaces() -> list[str]:
    """In the system's order, but with loopback last."""
    names = [name for _, name in socket.if_nameindex() if _is_usable(name)]
    return sorted(names, key=lambda name: name == "lo")


def _is_usable(name: str) -> bool:
    request = struct.pack("40s", name.encode())
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        try:
            fcntl.ioctl(handle, _SIOCGIFADDR, request)
            flags: int = struct.unpack_from("16xH", fcntl.ioctl(handle, _SIOCGIFFLAGS, request))[0]
        except OSError:
            return False
    return flags & _UP_AND_RUNNING == _UP_AND_RUNNING
