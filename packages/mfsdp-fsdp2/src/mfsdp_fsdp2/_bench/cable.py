"""Two hosts on one Linux machine: network namespaces, joined by a cable whose rate can be set."""

import ctypes
import os
import subprocess

INTERFACE = "eth0"
TOOLS = ("unshare", "ip", "tc")
#: Starts a command in namespaces of its own, where it may call `lay`. They end with it.
ISOLATED = ("unshare", "--map-root-user", "--net", "--mount")

_CLONE_NEWNET = 0x40000000
_HOSTS = (0, 1)


def lay() -> None:
    _run("mount -t tmpfs tmpfs /run")
    for host in _HOSTS:
        _run(f"ip netns add host{host}")
    _run(f"ip link add {INTERFACE} netns host0 type veth peer name {INTERFACE} netns host1")
    for host in _HOSTS:
        # Reachable only inside the namespaces, which have no other link.
        _run(f"ip -n host{host} address add 192.0.2.{host + 1}/24 dev {INTERFACE}")
        _run(f"ip -n host{host} link set {INTERFACE} up")
        _run(f"ip -n host{host} link set lo up")


def limit(bytes_per_second: float) -> None:
    """In each direction."""
    bucket = f"tbf rate {round(8 * bytes_per_second)}bit burst 512kb latency 50ms"
    for host in _HOSTS:
        _run(f"tc -n host{host} qdisc replace dev {INTERFACE} root {bucket}")


def move_to(host: int) -> None:
    """Put this thread, and those that it starts, on a host."""
    with open(f"/run/netns/host{host}") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), namespace.name)


def _run(command: str) -> None:
    done = subprocess.run(command.split(), capture_output=True, text=True, check=False)
    if done.returncode:
        raise OSError(f"`{command}` failed: {done.stderr.strip()}")
