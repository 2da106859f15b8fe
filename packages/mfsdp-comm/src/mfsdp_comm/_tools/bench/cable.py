"""Two hosts on one Linux machine: network namespaces, joined by a cable whose rate can be set."""

import ctypes
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import click

T = TypeVar("T")

INTERFACE = "eth0"

_TOOLS = ("unshare", "ip", "tc")
_CURE = "needs Linux with user namespaces, iproute2 and the kernel's tbf queue."
_CLONE_NEWNET = 0x40000000
_HOSTS = (0, 1)


def call_with_hosts(function: Callable[[], T], option: str) -> T:
    """Call `function` where the two hosts exist. `option` is what the user asked for them with.

    A process that has threads cannot enter a user namespace, so a new one makes the call. The
    namespaces end with it.
    """
    if missing := [tool for tool in _TOOLS if not shutil.which(tool)]:
        raise click.ClickException(f"Cannot find {', '.join(missing)}. {option} {_CURE}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "request").write_bytes(pickle.dumps(function))
        program = f"from {__name__} import _serve; _serve({folder!r})"
        isolated = ["unshare", "--map-root-user", "--net", "--mount"]
        if status := subprocess.call([*isolated, sys.executable, "-c", program]):
            raise click.ClickException(
                f"The hosts' process ended with status {status}. {option} {_CURE}"
            )
        outcome: T | Exception = pickle.loads(Path(folder, "answer").read_bytes())
    if isinstance(outcome, _CommandError):
        raise click.ClickException(f"{outcome}. {option} {_CURE}")
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


class _CommandError(OSError):
    """`ip`, `tc` or `mount` failed."""


def _serve(folder: str) -> None:
    function = pickle.loads(Path(folder, "request").read_bytes())
    try:
        _lay()
        outcome = function()
    except Exception as error:
        outcome = error
    except KeyboardInterrupt:  # The command got it too, and reports it.
        sys.exit(1)
    Path(folder, "answer").write_bytes(pickle.dumps(outcome))


def _lay() -> None:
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
    os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE


def _run(command: str) -> None:
    done = subprocess.run(command.split(), capture_output=True, text=True, check=False)
    if done.returncode:
        raise _CommandError(f"`{command}` failed: {done.stderr.strip()}")
