"""Finding backend classes by name. A plug-in is imported only when it is asked for."""

import sys
from functools import lru_cache
from importlib.metadata import EntryPoint, entry_points

from mfsdp_comm._backend import INTERFACE_VERSION, Backend
from mfsdp_comm._errors import SelectionError

_ENTRY_POINT_GROUP = "mfsdp.backends"


def choices() -> list[str]:
    return ["auto", *sorted(_installed(tuple(sys.path)))]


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
    entry = _installed(tuple(sys.path)).get(name)
    if entry is None:
        raise SelectionError(
            "unknown backend. Check the spelling, or install the package that provides it."
        )
    try:
        backend = entry.load()
    except Exception as error:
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
