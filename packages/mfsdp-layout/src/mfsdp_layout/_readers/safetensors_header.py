"""Reads shapes from a safetensors header.

The `safetensors` package would need NumPy or torch and would map the whole file; the header is
only a little-endian 64-bit length followed by that much JSON.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

from .._integers import Shape, as_shape
from .._json_text import MAX_BYTES, parse_json
from .files import blaming, check_names

_LENGTH_BYTES = 8
_MAX_DIMENSIONS = 64
_BITS = {
    dtype: bits
    for bits, dtypes in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E4M3 F8_E5M2 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
        16: "U16 I16 F16 BF16",
        32: "U32 I32 F32",
        64: "U64 I64 F64 C64",
    }.items()
    for dtype in dtypes.split()
}


class Stored(NamedTuple):
    shape: Shape
    dtype: str  # as safetensors spells it


def read_header(path: Path) -> dict[str, Stored]:
    """The shape and dtype of each tensor in a safetensors file, which must be whole."""
    with blaming(path):
        size = path.stat().st_size
        _require(_LENGTH_BYTES, size)
        with path.open("rb") as file:
            length = _header_length(file.read(_LENGTH_BYTES), size)
            header = parse_json(file.read(length))
        if not isinstance(header, dict):
            raise ValueError("The safetensors header is not a JSON object.")
        header.pop("__metadata__", None)
        check_names(header)
        tensors = {name: _stored(name, record) for name, record in header.items()}
        _require(_LENGTH_BYTES + length + _data_bytes(header), size)
        return tensors


def stored_shape(name: str, shape: Any) -> Shape:
    if isinstance(shape, list) and len(shape) > _MAX_DIMENSIONS:
        raise ValueError(f"{name!r} has {len(shape):,} dimensions; the limit is {_MAX_DIMENSIONS}.")
    return as_shape(name, shape)


def _stored(name: str, record: Any) -> Stored:
    match record:
        case {"shape": shape, "dtype": str(dtype), "data_offsets": [int(start), int(stop)]}:
            shape = stored_shape(name, shape)
        case _:
            raise ValueError(f"The header gives {name!r} no shape, dtype and data_offsets.")
    # A dtype that is newer than this table still has a shape.
    if dtype in _BITS and (bits := math.prod(shape) * _BITS[dtype]) != 8 * (stop - start):
        raise ValueError(
            f"{name!r} is {dtype} of shape {list(shape)}, which takes {bits // 8:,} bytes, but the "
            f"header gives it {stop - start:,}. The file is damaged: fetch it again."
        )
    return Stored(shape, dtype)


def _data_bytes(header: dict[str, Any]) -> int:
    """The format wants the tensors end to end."""
    end = 0
    for name in sorted(header, key=lambda name: header[name]["data_offsets"]):
        start, stop = header[name]["data_offsets"]
        if not end == start <= stop:
            raise ValueError(
                f"{name!r} lies from byte {start:,} to {stop:,} of the data, but should start at "
                f"{end:,}. The file is damaged: fetch it again."
            )
        end = stop
    return end


def _header_length(prefix: bytes, size: int) -> int:
    if prefix == b"version ":
        raise ValueError("This is a Git LFS pointer. Run `git lfs pull`, or pass config.json.")
    length = int.from_bytes(prefix, "little")
    if length > MAX_BYTES:
        raise ValueError(
            f"Its header length, {length:,} bytes, is over the limit of {MAX_BYTES:,}: "
            "the file is damaged or is not safetensors."
        )
    _require(_LENGTH_BYTES + length, size)
    return length


def _require(needed: int, size: int) -> None:
    if size < needed:
        raise ValueError(
            f"It is truncated, not a whole safetensors file: it has {size:,} bytes and needs at "
            f"least {needed:,}. Fetch it again."
        )
