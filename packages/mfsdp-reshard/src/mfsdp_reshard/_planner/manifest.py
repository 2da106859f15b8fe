"""What each rank tells the others about its tensors."""

import json
import zlib
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from .boxes import Box


class TensorMetadata(NamedTuple):
    """One rank's view of one tensor. `boxes` are disjoint, and none is empty."""

    shape: tuple[int, ...]
    dtype: str
    boxes: tuple[Box, ...]
    mesh: str = ""
    """Ranks that name the same mesh must name the same `placements`."""
    placements: str = ""


class Manifest(NamedTuple):
    """`names[i]`, in sorted order, has `metas[index[i]]`: None if the rank passed no tensor."""

    names: tuple[str, ...]
    index: tuple[int, ...]  # type: ignore[assignment]
    metas: tuple[TensorMetadata | None, ...]
    owners: tuple[int, ...] = ()
    """The ranks that these tensors are spread over, as far as they say."""

    @classmethod
    def of(
        cls,
        names: Iterable[str],
        metas: Iterable[TensorMetadata | None],
        owners: Iterable[int] = (),
    ) -> "Manifest":
        distinct: dict[TensorMetadata | None, int] = {}
        index = tuple([distinct.setdefault(meta, len(distinct)) for meta in metas])
        return cls(tuple(names), index, tuple(distinct), tuple(sorted(owners)))


class Request(NamedTuple):
    """Everything that a plan needs to know of one rank."""

    source: Manifest
    destination: Manifest
    node: str
    staging_bytes: int

    def encode(self) -> bytes:
        fields = (*self.source, *self.destination, self.node, self.staging_bytes)
        return zlib.compress("\n".join(map(json.dumps, fields)).encode(), 1)


def decode(payloads: Sequence[bytes]) -> list[Request]:
    """Most lines are the same on every rank, so each distinct one is parsed once."""
    flat = cache(lambda line: tuple(json.loads(line)))
    nested = cache(lambda line: _frozen(json.loads(line)))

    def manifest(lines: list[bytes]) -> Manifest:
        metas = tuple(meta and TensorMetadata(*meta) for meta in nested(lines[2]))
        return Manifest(flat(lines[0]), flat(lines[1]), metas, flat(lines[3]))

    documents = (zlib.decompress(payload).split(b"\n") for payload in payloads)
    return [
        Request(manifest(lines[:4]), manifest(lines[4:8]), *map(json.loads, lines[8:]))
        for lines in documents
    ]


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
