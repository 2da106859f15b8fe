"""Layouts as the command line spells them, and the manifests that their ranks would send."""

import itertools
import math
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import mfsdp_layout
from mfsdp_layout.models import split_into_units

from .._planner.boxes import chunk, volume, whole
from .._planner.manifest import Manifest, TensorMetadata

Shapes = Mapping[str, tuple[int, ...]]

MAX_RANKS = 4096
SYNTAX = (
    "Axes such as replicate:2,shard0:8, outermost first, then @FIRST_RANK unless that is 0. An "
    "axis is replicate, shardDIM as in DTensor, or one of mfsdp's: rows, blocksSIZE, tensors."
)
_AXIS = re.compile(r"(replicate|rows|tensors|shard(?=\d)|blocks(?=[1-9]))(\d*):([1-9]\d*)")


class Axis(NamedTuple):
    style: str
    parameter: int
    ranks: int

    @property
    def placement(self) -> mfsdp_layout.Placement | None:
        if self.style == "blocks":
            return mfsdp_layout.BlockAtomic(self.parameter)
        ours = {"rows": mfsdp_layout.RowAtomic(), "tensors": mfsdp_layout.TensorAtomic()}
        return ours.get(self.style)


@dataclass(frozen=True)
class Layout:
    axes: tuple[Axis, ...]
    first_rank: int

    @classmethod
    def parse(cls, text: str) -> "Layout":
        body, at, first = text.partition("@")
        axes = []
        for word in body.split(","):
            match = _AXIS.fullmatch(word.strip())
            if not match or bool(match[2]) != (match[1] in ("shard", "blocks")):
                raise ValueError(f"Cannot read the axis {word!r}. {SYNTAX}")
            axes.append(Axis(match[1], int(match[2] or 0), int(match[3])))
        if at and not first.isdecimal():
            raise ValueError(f"Cannot read the first rank, {first!r}. {SYNTAX}")
        if any(a.placement for a in axes) and sum(a.style != "replicate" for a in axes) > 1:
            raise ValueError("rows, blocks and tensors can be combined only with replicate.")
        layout = cls(tuple(axes), int(first or 0))
        if layout.stop > MAX_RANKS:
            raise ValueError(f"It needs {layout.stop:,} ranks; the most is {MAX_RANKS:,}.")
        return layout

    @property
    def stop(self) -> int:
        return self.first_rank + math.prod(axis.ranks for axis in self.axes)

    def manifests(self, shapes: Shapes, dtype: str, world_size: int) -> list[Manifest]:
        names = tuple(sorted(shapes))
        bounds = self._row_bounds(shapes)
        distinct: dict[tuple[tuple[int, ...], tuple[int, ...]], int] = {}
        index = tuple(distinct.setdefault((shapes[n], bounds[n]), len(distinct)) for n in names)
        inside = []
        for place in itertools.product(*(range(axis.ranks) for axis in self.axes)):
            brief = Manifest.of([], (self._meta(*each, dtype, place) for each in distinct))
            inside.append(Manifest(names, tuple([brief.index[i] for i in index]), brief.metas))
        outside = [Manifest.of([], [])]
        return outside * self.first_rank + inside + outside * (world_size - self.stop)

    def _meta(
        self, shape: tuple[int, ...], rows: tuple[int, ...], dtype: str, place: tuple[int, ...]
    ) -> TensorMetadata:
        box, held = list(whole(shape)), True
        for axis, at in zip(self.axes, place, strict=True):
            if axis.style == "shard" and axis.parameter < len(shape):
                offset, end = box[axis.parameter]
                start, stop = chunk(end - offset, axis.ranks, at)
                box[axis.parameter] = (offset + start, offset + stop)
            elif axis.style not in ("shard", "replicate"):
                held = rows[at] < rows[at + 1]
                box[:1] = [(rows[at], rows[at + 1])] if shape else []
        return TensorMetadata(shape, dtype, (tuple(box),) if held and volume(tuple(box)) else ())

    def _row_bounds(self, shapes: Shapes) -> dict[str, tuple[int, ...]]:
        """Where mfsdp would cut each tensor, given one `fully_shard` call for each block."""
        bounds: dict[str, tuple[int, ...]] = dict.fromkeys(shapes, ())
        for axis in self.axes:
            if (placement := axis.placement) is None:
                continue
            loads: list[float] = [0] * axis.ranks
            for unit in split_into_units(shapes).values():
                layout = mfsdp_layout.plan(unit, axis.ranks, placement, loads=loads)
                loads = list(map(operator.add, loads, layout.owner_loads()))
                bounds |= {name: layout.row_bounds(name) for name in unit}
        return bounds
