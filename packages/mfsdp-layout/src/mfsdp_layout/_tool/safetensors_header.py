"""Reads shapes from a safetensors header.

The `safetensors` package would need NumPy or torch and would map the whole file; the header is
only a little-endian 64-bit length followed by that much JSON.
"""

from pathlib import Path
from typing import NamedTuple

from .._integers import Shape, as_shape
from .._json_text import parse_json

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


class Stored(NamedTuple):
    shape: Shape
    dtype: str


def read_header(path: Path) -> dict[str, Stored]:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = _header_length(file.read(_LENGTH_BYTES), size)
        header = parse_json(file.read(length))
    if not isinstance(header, dict):
        raise ValueError("The safetensors header is not a JSON object.")
    header.pop("__metadata__", None)
    tensors, data_bytes = {}, 0
    for name, record in header.items():
        match record:
            case {"shape": shape, "dtype": str(dtype), "data_offsets": [int(), int(stop)]}:
                tensors[name] = Stored(as_shape(name, shape), dtype)
                data_bytes = max(data_bytes, stop)
            case _:
                raise ValueError(f"The header gives {name!r} no shape, dtype and data_offsets.")
    _require(_LENGTH_BYTES + length + data_bytes, size)
    return tensors


def _header_length(prefix: bytes, size: int) -> int:
    _require(_LENGTH_BYTES, size)
    if prefix == b"version ":
        raise ValueError("This is a Git LFS pointer. Run `git lfs pull`, or pass config.json.")
    length = int.from_bytes(prefix, "little")
    if length > _MAX_HEADER_BYTES:
        raise ValueError(
            f"Its header length, {length:,} bytes, is over the limit of {_MAX_HEADER_BYTES:,}: "
            "the file is damaged or is not safetensors."
        )
    _require(_LENGTH_BYTES + length, size)
    return length


def _require(needed: int, size: int) -> None:
    if size < needed:
        raise ValueError(
            f"The file is truncated: it has {size:,} bytes and needs at least {needed:,}. "
            "Fetch it again."
        )
