"""Which of this host's addresses the other ranks can reach.

Gloo's own choice is the host name's address, which is often a loopback one. A job that has only
NCCL never notices that, so we cannot rely on it.
"""

import contextlib
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Iterable
from typing import NamedTuple

_SIOCGIFFLAGS, _SIOCGIFADDR = 0x8913, 0x8915
_UP_AND_RUNNING = 0x1 | 0x40
_LOOPBACK = "127.0.0.1"


class Endpoint(NamedTuple):
    """Where gloo listens: on an interface, at an address or, with neither, where it likes."""

    interface: str = ""
    address: str = ""


def configured_endpoint(group_has_gloo: bool) -> Endpoint | None:
    """What the job's own settings say, if anything."""
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        return Endpoint(interface=names.split(",")[0])
    if group_has_gloo:  # The job has already connected by gloo's choice.
        return Endpoint()
    if wanted := os.environ.get("NCCL_SOCKET_IFNAME"):
        for name, address in _interfaces().items():
            if nccl_selects(wanted, name):
                return Endpoint(address=address)
    return None


def nccl_selects(wanted: str, interface: str) -> bool:
    """NCCL_SOCKET_IFNAME lists prefixes, or exact names after "=", and excludes them after "^"."""
    listed = wanted.removeprefix("^")
    names = tuple(filter(None, listed.removeprefix("=").split(",")))
    found = interface in names if listed.startswith("=") else interface.startswith(names)
    return found != wanted.startswith("^")


def address_towards(host: str | None) -> str | None:
    """The address from which this host reaches `host`, unless that is a loopback address."""
    with contextlib.suppress(OSError):
        # IPv4 first, because gloo needs one family on all ranks.
        found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM) if host else []
        for family, kind, _, _, target in sorted(found, key=lambda each: each[0]):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)  # For UDP this only looks up the route, and sends nothing.
                address: str = probe.getsockname()[0]
                return _first_external([address])
    return None


def fallback_address(on_several_hosts: bool, peer_address: str | None) -> str:
    """For a rank that reaches the store over loopback or a file, which says nothing of routes."""
    if not on_several_hosts:
        return _LOOPBACK
    # Last comes NCCL's own order: InfiniBand, then anything but containers' bridges.
    interfaces = _interfaces()
    names = sorted(interfaces, key=lambda n: (n[:2] != "ib", n.startswith(("docker", "virbr"))))
    return (
        address_towards(peer_address)
        or _first_external(interfaces[name] for name in names)
        or _LOOPBACK
    )


def host_identity() -> str:
    """Equal on ranks that share a loopback interface."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        parts += [boot.read().strip(), str(os.stat("/proc/self/ns/net").st_ino)]
    return " ".join(parts)


def _first_external(addresses: Iterable[str]) -> str | None:
    return next((each for each in addresses if not ipaddress.ip_address(each).is_loopback), None)


def _interfaces() -> dict[str, str]:
    """The IPv4 address of each interface that is up, in the system's order but loopback last."""
    addresses: dict[str, str] = {}
    if sys.platform == "linux":
        import fcntl

        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
            for _, name in sorted(socket.if_nameindex(), key=lambda each: each[1] == "lo"):
                request = struct.pack("40s", name.encode())
                with contextlib.suppress(OSError):
                    address = socket.inet_ntoa(fcntl.ioctl(handle, _SIOCGIFADDR, request)[20:24])
                    [flags] = struct.unpack_from(
                        "16xH", fcntl.ioctl(handle, _SIOCGIFFLAGS, request)
                    )
                    if flags & _UP_AND_RUNNING == _UP_AND_RUNNING:
                        addresses[name] = address
    return addresses
