"""Finding backend classes by name. A plug-in is imported only when it is asked for."""

import sys
from functools import lru_cache
from importlib.metadata import EntryPoint, entry_points

from mfsdp_comm._backend import INTERFACE_VERSION, Backend
from mfsdp_comm._errors import SelectionError

_ENTRY_POINT_GROUP = "mfsdp.backends"

# Known by name only so that errors can say how to get them.
VENDOR_PACKAGES = {
    "mori": "mfsdp-comm-mori",
    "nccl": "mfsdp-comm-nccl",
    "rccl_sdma": "mfsdp-comm-nccl",
}


def installed() -> dict[str, EntryPoint]:
    return _installed(tuple(sys.path))


def choices() -> list[str]:
    return ["auto", *sorted(installed())]


def package_of(name: str) -> str | None:
    """The name and version of the installed package that provides a backend."""
    entry = installed().get(name)
    return f"{entry.dist.name} {entry.dist.version}" if entry and entry.dist else None


def install_command(name: str) -> str:
    """By path: our packages are not on PyPI, where a stranger could take their names."""
    return f"pip install ./packages/{VENDOR_PACKAGES[name]}"


def find(wanted: object) -> type[Backend]:
    """The class for a name, or the class itself, once it is known to fit this interface."""
    if isinstance(wanted, str):
        backend = _load(wanted)
        # An inherited version would be ours, whichever the plug-in was written against.
        version = vars(backend).get("interface_version")
    elif isinstance(wanted, type) and issubclass(wanted, Backend):
        backend = wanted
        version = getattr(backend, "interface_version", None)
    else:
        raise SelectionError(f"expected a name or a Backend subclass, not {wanted!r}.")
    if version != INTERFACE_VERSION:
        raise SelectionError(
            f"it declares interface_version {version}, but this mfsdp-comm has version "
            f"{INTERFACE_VERSION}. Install releases of the two that match."
        )
    return backend


def _load(name: str) -> type[Backend]:
    entry = installed().get(name)
    if entry is None and name in VENDOR_PACKAGES:
        raise SelectionError(
            f"it is not installed. In the mfsdp repository, run `{install_command(name)}`."
        )
    if entry is None:
        commands = ", ".join(f"`{install_command(each)}` for {each}" for each in VENDOR_PACKAGES)
        raise SelectionError(
            "unknown backend. Check the spelling, or install the package that provides it. "
            f"Ours install from the mfsdp repository: {commands}."
        )
    try:
        backend = entry.load()
    except (Exception, SystemExit) as error:
        raise SelectionError(
            f"importing {entry.value} failed ({type(error).__name__}: {error}). "
            "Repair or reinstall its package."
        ) from error
    if not (isinstance(backend, type) and issubclass(backend, Backend)):
        raise SelectionError(f"{entry.value} is not a Backend subclass. Repair its package.")
    return backend


@lru_cache(maxsize=1)
def _installed(search_path: tuple[str, ...]) -> dict[str, EntryPoint]:
    """Scanning every installed package is slow, so it is repeated only for a new `sys.path`."""
    return {entry.name: entry for entry in entry_points(group=_ENTRY_POINT_GROUP)}
