"""What is in a part: a header's length, the header as JSON, and then each box's elements.

A rank's sharded tensors make one part for each kind of placements, since those decide which ranks
are replicas. Its plain tensors make another part, and its plain values a third.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._local_tensors import LocalTensors, Shards, inspect
from .._planner.boxes import ceil_div, extents
from .._planner.manifest import Manifest
from . import values
from .state import is_sharded, is_tensor

SHARDED, TENSORS, VALUES = "sharded tensors", "plain tensors", "plain values"
_LENGTH_BYTES = 8
_ALIGNMENT = 64


class Entry(NamedTuple):
    name: str
    shape: Sequence[int]
    dtype: str
    boxes: Any
    mesh: str


class Layout:
    """Where a part's tensors lie in its file."""

    def __init__(self, kind: str, entries: Sequence[Entry], header: bytes | None = None) -> None:
        self.kind, self.entries = kind, entries
        if header is None:
            text = json.dumps({"kind": kind, "entries": entries}).encode()
            header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
        self.header, self.nbytes = header, len(header)
        self._places = []
        for entry in entries:
            dtype = getattr(torch, entry.dtype)
            for shape in map(extents, entry.boxes):
                start = ceil_div(self.nbytes, _ALIGNMENT) * _ALIGNMENT
                self.nbytes = start + math.prod(shape) * dtype.itemsize
                self._places.append((slice(start, self.nbytes), dtype, shape))

    @classmethod
    def read(cls, data: torch.Tensor) -> "Layout":
        length = int.from_bytes(data[:_LENGTH_BYTES].numpy().tobytes(), "little")
        header = data[: _LENGTH_BYTES + length].numpy().tobytes()
        fields = json.loads(header[_LENGTH_BYTES:])
        return cls(fields["kind"], [Entry(*entry) for entry in fields["entries"]], header)

    def views(self, data: torch.Tensor) -> list[torch.Tensor]:
        """A tensor for each box of each entry."""
        return [data[span].view(dtype).view(shape) for span, dtype, shape in self._places]

    def shards(self, data: torch.Tensor) -> dict[str, Shards]:
        views = iter(self.views(data))
        return {
            entry.name: Shards(
                tuple(entry.shape),
                getattr(torch, entry.dtype),
                [([start for start, _ in box], next(views)) for box in entry.boxes],
            )
            for entry in self.entries
        }


class Part(NamedTuple):
    layout: Layout
    tensors: list[torch.Tensor]
    """The state's own, one for each box."""


class Packer:
    """Splits states into parts. It keeps the layouts for as long as they fit."""

    def __init__(self, global_ranks: Sequence[int]) -> None:
        self._global_ranks = global_ranks
        self._key: tuple[Manifest, set[str]] | None = None
        self._layouts: list[Layout] = []

    def split(self, leaves: Mapping[str, Any]) -> list[Part]:
        tensors = {name: leaf for name, leaf in leaves.items() if is_tensor(leaf)}
        local = inspect(tensors, "state", self._global_ranks)
        plain = {name for name, tensor in tensors.items() if not is_sharded(tensor)}
        if self._key != (local.manifest, plain):
            self._key, self._layouts = (local.manifest, plain), _lay_out(local, plain)
        parts = [
            Part(layout, [box for entry in layout.entries for box in local.locals[entry.name]])
            for layout in self._layouts
        ]
        content = values.encode({k: leaf for k, leaf in leaves.items() if k not in tensors})
        entry = Entry("", [len(content)], "uint8", [[(0, len(content))]], "")
        data = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        return [*parts, Part(Layout(VALUES, [entry]), [data])]


def _lay_out(local: LocalTensors, plain: set[str]) -> list[Layout]:
    groups: dict[tuple[str, str, str], list[Entry]] = {}
    for position, name in enumerate(local.manifest.names):
        meta = local.meta(position)
        assert meta is not None
        key = (TENSORS if name in plain else SHARDED, meta.mesh, meta.placements)
        entry = Entry(name, meta.shape, meta.dtype, meta.boxes, meta.mesh)
        groups.setdefault(key, []).append(entry)
    return [Layout(kind, entries) for (kind, _, _), entries in groups.items()]
