"""Block FP8 at the source. Each quantized link gets a second link, for its scales."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from mfsdp_comm import BlockFormat

from .._errors import LayoutError
from .._local_tensors import dtype_name
from .._planner.boxes import Box, ceil_div, extents
from .._planner.manifest import TensorMetadata
from .casts import SCALE_SUFFIXES, scales_beside
from .links import Link
from .survey import Entry
from .views import clip

_VALUES = torch.float8_e4m3fn
# Quantizing takes a few float32 copies of what it is given.
_ELEMENTS_AT_ONCE = 1 << 22

Parts = dict[str, list[torch.Tensor]]


class Quantizer:
    """Quantizes every FP8 tensor of the destination.

    Where the source's shards cut blocks, they are *realigned* first: each block goes to the rank
    that holds its first element.
    """

    def __init__(self, format: BlockFormat, destination: Mapping[str, Entry]) -> None:
        self._format = format
        self.scales_of = {
            name: self._find_scales(name, destination)
            for name, entry in destination.items()
            if entry.dtype == _VALUES
        }
        if not self.scales_of:
            raise LayoutError(
                f"quantize matches nothing: the destination has no {_VALUES} tensor. Remove it."
            )
        self._scale_links: dict[str, str] = {}
        self.cut: dict[str, TensorMetadata | None] = {}
        self.realigned: dict[str, TensorMetadata | None] = {}
        """The links whose blocks are cut, as this rank holds them before and after."""

    def add(self, link: Link, source: Entry, metas: dict[str, TensorMetadata | None]) -> Link:
        """Turn `link` in the source's `metas` into values and scales. Returns the scales' link."""
        if source.dtype.itemsize < 2 or not source.dtype.is_floating_point or len(link.shape) < 2:
            raise LayoutError(
                f"quantize cannot make {link.name!r} from {source.dtype} of shape {link.shape}. "
                "It takes matrices of 16-bit or wider floats. Remove it to copy FP8 as it is."
            )
        scales, meta = self._link_scales(link), metas[link.name]
        boxes = filter(None, (clip(link.source, held) for held in source.boxes))
        if any(self._realign(box, link.shape) != box for box in boxes):
            self.cut[link.name] = meta
            if meta:
                moved = (self._realign(box, link.shape) for box in meta.boxes)
                meta = meta._replace(boxes=tuple(box for box in moved if all(extents(box))))
            self.realigned[link.name] = meta
        self._scale_links[link.name], metas[scales.name] = scales.name, None
        if meta:
            metas[link.name] = meta._replace(dtype=dtype_name(_VALUES))
            metas[scales.name] = meta._replace(
                shape=scales.shape,
                dtype=dtype_name(self._format.scale_dtype),
                boxes=tuple(map(self._box_in_blocks, meta.boxes)),
            )
        return scales

    def allocate_realigned(self, parts: Parts) -> Parts:
        return {
            name: [parts[name][0].new_empty(extents(box)) for box in meta.boxes] if meta else []
            for name, meta in self.realigned.items()
        }

    def quantize(self, parts: Parts) -> None:
        """Replace the source's parts with their values, and add their scales."""
        for name, scales in self._scale_links.items():
            pairs = [self._quantize(part) for part in parts[name]]
            parts[name], parts[scales] = [pair[0] for pair in pairs], [pair[1] for pair in pairs]

    def in_blocks(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(map(ceil_div, sizes, self._block(len(sizes))))

    def _quantize(self, part: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        values = part.new_empty(part.shape, dtype=_VALUES)
        scales = part.new_empty(self.in_blocks(part.shape), dtype=self._format.scale_dtype)
        height = self._block(part.ndim)[0]
        blocks = max(_ELEMENTS_AT_ONCE // (height * math.prod(part.shape[1:])), 1)
        rows = blocks * height
        for old, *new in zip(
            part.split(rows), values.split(rows), scales.split(blocks), strict=True
        ):
            for target, result in zip(new, self._format.quantize(old), strict=True):
                target.copy_(result)
        return values, scales

    def _find_scales(self, name: str, destination: Mapping[str, Entry]) -> str:
        shape, dtype = self.in_blocks(destination[name].shape), self._format.scale_dtype
        found = scales_beside(name, destination)
        if found is None:
            raise LayoutError(
                f"{name!r} in the destination is FP8, but has no scales beside it. Pass them as "
                f"{name + SCALE_SUFFIXES[0]!r}."
            )
        if destination[found][:2] != (shape, dtype):
            raise LayoutError(
                f"{found!r} in the destination is {destination[found].dtype} of shape "
                f"{destination[found].shape}, which does not fit {self._format}. It must be "
                f"{dtype} of shape {shape}."
            )
        return found

    def _link_scales(self, link: Link) -> Link:
        window, block = link.destination, self._block(len(link.shape))
        for (start, stop), shift, size in zip(window.box, window.shift, block, strict=True):
            if start < stop and (start % size or shift % size):
                raise LayoutError(
                    f"{link.name!r} in the destination begins inside a block of "
                    f"{self._format.block}, so no scale fits it. Every fused part and every "
                    "tensor-parallel slice must be whole blocks. Use fewer tensor-parallel "
                    "ranks, or keep this tensor in 16 bits."
                )
        scales = replace(
            window,
            tensor=self.scales_of[window.tensor],
            box=self._box_in_blocks(window.box),
            shift=self.in_blocks(window.shift),
        )
        return Link(f"the scales of {link.name}", self.in_blocks(link.shape), link.source, scales)

    def _realign(self, box: Box, shape: tuple[int, ...]) -> Box:
        spans = zip(self._box_in_blocks(box), self._block(len(box)), shape, strict=True)
        return tuple((min(a * size, end), min(b * size, end)) for (a, b), size, end in spans)

    def _box_in_blocks(self, box: Box) -> Box:
        starts, stops = zip(*box, strict=True)
        return tuple(zip(self.in_blocks(starts), self.in_blocks(stops), strict=True))

    def _block(self, ndim: int) -> tuple[int, ...]:
        return (*[1] * ndim, *self._format.block)[2:]
