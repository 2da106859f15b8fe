"""This node's RDMA NICs, and whether MORI can reach other nodes through them."""

import contextlib
import ipaddress
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from mfsdp_comm_mori import _machine, _nic_library
from mfsdp_comm_mori._machine import read

#: The facts in which nodes must agree.
MUST_MATCH = ("NIC firmware", "NIC library", "GID type", "CCQE")

_NICS = Path("/sys/class/infiniband")
_GID_INDEX = "MORI_IB_GID_INDEX"
_CCQE_FIRMWARE = (1, 117, 5, 58)
_LEAVE_OUT = "or leave it out of MORI_RDMA_DEVICES"


def problems() -> Iterator[str]:
    """Each with its cure. MORI would abort or hang on them."""
    kind, ports = _ports_in_use()
    if kind is None:
        yield (
            f"MORI needs an active RDMA port on an mlx5, bnxt or ionic NIC, and {_NICS} has none "
            "that MORI_RDMA_DEVICES allows. Check that variable, the links and, in a container, "
            "that it has the RDMA devices."
        )
        return
    if problem := _nic_library.problem(kind):
        yield problem
    elif (compiled_for := _machine.jit().detect_nic_type()) != kind:
        yield (
            f"MORI would compile its kernels for {compiled_for} NICs, and use {kind} ones. Set "
            f"MORI_DEVICE_NIC={kind}, or choose the NICs with MORI_RDMA_DEVICES."
        )
    elif kind == "ionic":
        yield from _ccqe_problems(_nics_of(ports))
    yield from _gid_problems(ports)


def facts() -> dict[str, str]:
    """Nothing here may differ between healthy nodes, so there are no addresses."""
    nics = sorted(_NICS.glob("*"))
    found = {"RDMA devices": str(len(nics))}
    found |= {f"RDMA device {nic.name}": _describe(nic) for nic in nics}
    kind, ports = _ports_in_use()
    if kind is not None:
        found["NIC firmware"] = _distinct(map(_firmware, _nics_of(ports)))
        found["NIC library"] = _nic_library.fingerprint(kind)
        found["GID type"] = _distinct(_gid_type(port) or "none" for port in ports)
    if kind == "ionic":
        found["CCQE"] = _distinct("on" if _has_ccqe(nic) else "off" for nic in _nics_of(ports))
    return found


def _ports_in_use() -> tuple[str | None, list[Path]]:
    """The active ports of the most common kind. Nodes often have another for their front end."""
    active = [port for port in _NICS.glob("*/ports/*") if read(port / "state").endswith(" ACTIVE")]
    allowed = [port for port in sorted(active) if _is_allowed(port.parents[1].name)]
    kinds = {port: kind for port in allowed if (kind := _kind(port.parents[1]))}
    if not kinds:
        return None, []
    kind = os.environ.get("MORI_DEVICE_NIC", "").lower()
    if kind not in kinds.values():
        kind = Counter(kinds.values()).most_common(1)[0][0]
    return kind, [port for port in kinds if kinds[port] == kind]


def _is_allowed(name: str) -> bool:
    wanted = os.environ.get("MORI_RDMA_DEVICES", "")
    names = {each.strip() for each in wanted.removeprefix("^").split(",")} - {""}
    return not names or (name in names) != wanted.startswith("^")


def _kind(nic: Path) -> str | None:
    names = (nic.name, _driver(nic))
    return next((k for k in _nic_library.NEEDS if any(n.startswith(k) for n in names)), None)


def _gid_problems(ports: list[Path]) -> Iterator[str]:
    index = os.environ.get(_GID_INDEX)
    if index is not None and not re.fullmatch(r"-?\d+", index):
        yield f"{_GID_INDEX} is {index!r}, which MORI takes for 0. Set it to a number, or unset it."
        return
    for port in ports:
        if _gid_type(port) is None:
            where = f"Port {port.name} of {port.parents[1].name}"
            if valid := ", ".join(map(str, _gids(port))):
                yield f"{where} has no GID {index}. Unset {_GID_INDEX}, or choose among {valid}."
            else:
                yield f"{where} has no valid GID. Give its interface an address, {_LEAVE_OUT}."


def _gid_type(port: Path) -> str | None:
    """Of the GID that MORI will use. Ends that differ in it cannot connect."""
    gids, chosen = _gids(port), os.environ.get(_GID_INDEX, "")
    if chosen.isdigit():
        return gids.get(int(chosen))
    # MORI prefers RoCE v2, and then IPv4 to IPv6 to a link-local address.
    return min(gids.values(), key=lambda gid: ("v2" not in gid, gid.split()[-1]), default=None)


def _gids(port: Path) -> dict[int, str]:
    types = {}
    for entry in port.glob("gids/*"):
        with contextlib.suppress(ValueError):  # Empty entries may be unreadable.
            gid = ipaddress.IPv6Address(read(entry))
            if int(gid) % (1 << 64):  # Or they have a prefix alone.
                scope = "IPv4" if gid.ipv4_mapped else "link-local" if gid.is_link_local else "IPv6"
                protocol = read(port / "gid_attrs" / "types" / entry.name)
                types[int(entry.name)] = f"{protocol} on {scope}"
    return dict(sorted(types.items()))


def _ccqe_problems(nics: list[Path]) -> Iterator[str]:
    """MORI chooses the completion queue's format for each NIC, but compiles for one format."""
    compiled = bool(_machine.jit().is_ccqe_enabled())
    if others := [nic for nic in nics if _has_ccqe(nic) != compiled]:
        yield (
            f"MORI would compile its kernels {'with' if compiled else 'without'} CCQE, and hang on "
            f"{others[0].name} (firmware {_firmware(others[0])}), which it sets up the other way. "
            "Give all of the node's ionic NICs the same firmware, or set MORI_DISABLE_IONIC_CCQE=1."
        )


def _has_ccqe(nic: Path) -> bool:
    """Whether MORI's native code gives this NIC collapsed completion queues."""
    version = re.match(r"(\d+)\.(\d+)\.(\d+)-.-?(\d+)", _firmware(nic))
    return (
        os.environ.get("MORI_DISABLE_IONIC_CCQE") != "1"
        and hasattr(_nic_library.load("ionic"), "ionic_dv_create_cq_ex")
        and version is not None
        and tuple(map(int, version.groups())) >= _CCQE_FIRMWARE
    )


def _describe(nic: Path) -> str:
    ports = [
        f"port {port.name} {read(port / 'state').rpartition(' ')[2]} at {read(port / 'rate')}"
        for port in sorted(nic.glob("ports/*"))
    ]
    return ", ".join([f"driver {_driver(nic)}", f"firmware {_firmware(nic)}", *ports])


def _driver(nic: Path) -> str:
    link = nic / "device" / "driver"
    return link.resolve().name if link.exists() else "unknown"


def _firmware(nic: Path) -> str:
    return read(nic / "fw_ver")


def _nics_of(ports: list[Path]) -> list[Path]:
    return sorted({port.parents[1] for port in ports})


def _distinct(values: Iterable[str]) -> str:
    return " and ".join(sorted(set(values)))
