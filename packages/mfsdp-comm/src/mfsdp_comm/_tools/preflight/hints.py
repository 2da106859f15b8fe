"""What a backend's class may tell preflight, in attributes that are all optional."""

from typing import NamedTuple

from mfsdp_comm import _registry
from mfsdp_comm._errors import SelectionError


class Hints(NamedTuple):
    must_match: tuple[str, ...] = ()  # Facts from `diagnose` in which nodes may not differ.
    shard_bytes: int = 0  # A shard this large takes the path that large layers take.
    between_nodes: tuple[str, ...] = ()  # Variables that only a group on several nodes may have.


def hints_of(name: str) -> Hints:
    try:
        backend = _registry.find(name)
    except SelectionError:  # As for "auto". `inspect_node` reports any other.
        return Hints()
    defaults = Hints()._asdict().items()
    return Hints._make(getattr(backend, f"preflight_{field}", usual) for field, usual in defaults)
