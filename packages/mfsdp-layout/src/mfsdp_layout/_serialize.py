"""The JSON form of a layout. Every version ever written must stay readable."""

import json
from collections.abc import Sequence
from typing import Any

from ._entry import Entry
from ._json_text import parse_json
from ._lane import Lane
from ._placement import BlockAtomic, EvenChunks, Placement, RowAtomic, TensorAtomic

_FORMAT = "mfsdp-layout"
_NEWEST_VERSION = 2  # which added the atom "even"
_PLACEMENTS = {"row": RowAtomic, "block": BlockAtomic, "tensor": TensorAtomic, "even": EvenChunks}


def dumps(world_size: int, lanes: Sequence[Lane], entries: Sequence[Entry]) -> str:
    document = {
        "format": _FORMAT,
        # The oldest that will do, so that earlier releases read all that they can.
        "version": 2 if any(entry.placement == EvenChunks() for entry in entries) else 1,
        "world_size": world_size,
        "lanes": [{"numel": lane.numel, "boundaries": lane._boundaries} for lane in lanes],
        "tensors": [
            entry._asdict() | {"placement": _dump_placement(entry.placement)} for entry in entries
        ],
    }
    return json.dumps(document, separators=(",", ":"))


def loads(text: str | bytes) -> tuple[int, tuple[Lane, ...], tuple[Entry, ...]]:
    """Return the arguments of `GlobalLayout`, which validates them."""
    document = parse_json(text)
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ValueError(f'"format" is not "{_FORMAT}". Pass the text that to_json() returned.')
    version = _field(document, "version", int)
    if not 1 <= version <= _NEWEST_VERSION:
        raise ValueError(
            f"It has version {version}, and this release reads 1 to {_NEWEST_VERSION}. "
            "Upgrade mfsdp-layout."
        )
    world_size = _field(document, "world_size", int)
    lanes = tuple(
        Lane(world_size, _field(lane, "numel", int), lane.get("boundaries"))
        for lane in _field(document, "lanes", list)
    )
    return world_size, lanes, tuple(map(_load_entry, _field(document, "tensors", list)))


def _dump_placement(placement: Placement) -> dict[str, Any]:
    atom = next(atom for atom, kind in _PLACEMENTS.items() if isinstance(placement, kind))
    return {"atom": atom, **vars(placement)}


def _load_entry(tensor: Any) -> Entry:
    placement = _field(tensor, "placement", dict)
    atom = _field(placement, "atom", str)
    if atom not in _PLACEMENTS:
        raise ValueError(f'"atom" must be one of {", ".join(_PLACEMENTS)}, not {atom!r}.')
    arguments = [_field(placement, "block_size", int)] if atom == "block" else []
    return Entry(
        _field(tensor, "name", str),
        _field(tensor, "shape", list),
        _PLACEMENTS[atom](*arguments),
        _field(tensor, "lane", int),
        _field(tensor, "offset", int),
    )


def _field(record: Any, key: str, kind: type) -> Any:
    if not isinstance(record, dict) or type(record.get(key)) is not kind:
        raise ValueError(f'"{key}" is missing or is not of type {kind.__name__}.')
    return record[key]
