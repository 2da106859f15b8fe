"""Joins all ranks' requests into one job, or refuses them. See Note [Planning terms]."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from .._errors import LayoutError, by_rank, name_ranks, some
from .boxes import Box, spell
from .cells import Cells, Ints, overlaps
from .manifest import Manifest, Request, TensorMetadata


@dataclass(frozen=True)
class Side:
    shape: tuple[int, ...]
    dtype: torch.dtype
    cells: Cells
    metas: Mapping[int, TensorMetadata]


@dataclass(frozen=True)
class Kind:
    number: int
    names: tuple[str, ...]
    source: Side
    destination: Side

    @property
    def wire_dtype(self) -> torch.dtype:
        """The narrower dtype, if a rank that passes a piece on can recover it exactly."""
        old, new = self.source.dtype, self.destination.dtype
        widens = new in (torch.float32, torch.float64) and old.itemsize < new.itemsize
        return old if widens and old.is_floating_point else new


@dataclass(frozen=True)
class Job:
    kinds: list[Kind]
    node_of: Ints
    staging_bytes: int


def join(requests: Sequence[Request], global_ranks: Sequence[int]) -> Job:
    """Raises `LayoutError`, naming tensors and `global_ranks`, unless the requests fit."""
    caps = {rank: each.staging_bytes for rank, each in zip(global_ranks, requests, strict=True)}
    _require_agreement("staging_bytes", caps, "Pass the same value on every rank.")
    numbers: dict[str, int] = {}
    node_of = np.array([numbers.setdefault(each.node, len(numbers)) for each in requests], np.int64)
    source = _Manifests("source", [each.source for each in requests], global_ranks, node_of)
    target = _Manifests(
        "destination", [each.destination for each in requests], global_ranks, node_of
    )
    _require_same_names(source.names, target.names)
    target.require_owners()

    alike: dict[object, list[int]] = {}
    for position, key in enumerate(zip(source.keys, target.keys, strict=True)):
        alike.setdefault(key, []).append(position)
    kinds = []
    for number, positions in enumerate(alike.values()):
        names = tuple(source.names[position] for position in positions)
        kinds.append(Kind(number, names, source.side(positions[0]), target.side(positions[0])))
        _require_cover(kinds[-1], global_ranks)
    return Job(kinds, node_of, requests[0].staging_bytes)


class _Manifests:
    """The manifests of one side. Tensors with equal `keys` have equal metadata on every rank."""

    def __init__(
        self, label: str, manifests: list[Manifest], global_ranks: Sequence[int], node_of: Ints
    ) -> None:
        self._label, self._global_ranks, self._node_of = label, global_ranks, node_of
        self._manifests = {rank: each for rank, each in enumerate(manifests) if each.names}
        self.names = self._common_names()
        rows = dict.fromkeys(each.index for each in self._manifests.values())
        numbers: dict[tuple[int, ...], int] = {}
        self.keys = [numbers.setdefault(key, len(numbers)) for key in zip(*rows, strict=True)]
        self._sides: dict[int, Side] = {}

    def side(self, position: int) -> Side:
        key = self.keys[position]
        if key not in self._sides:
            self._sides[key] = self._build(position)
        return self._sides[key]

    def require_owners(self) -> None:
        expected = set().union(*{each.owners for each in self._manifests.values()})
        if absent := sorted(expected - self._manifests.keys()):
            raise LayoutError(
                f"The {self._label} ({some(map(repr, self.names))}) has parts on "
                f"{name_ranks(self._global_ranks[rank] for rank in absent)}, which passed an "
                "empty dictionary. Only ranks outside its mesh may do that."
            )

    def _common_names(self) -> tuple[str, ...]:
        first, names = next(((r, each.names) for r, each in self._manifests.items()), (0, ()))
        for rank, manifest in self._manifests.items():
            if manifest.names is not names and manifest.names != names:
                lines = {
                    self._global_ranks[who]: f"lacks {some(map(repr, sorted(lacking)))}"
                    for who, lacking in (
                        (first, set(manifest.names) - set(names)),
                        (rank, set(names) - set(manifest.names)),
                    )
                    if lacking
                }
                raise LayoutError(
                    f"Ranks disagree on the names in the {self._label}:{by_rank(lines)}\nPass the "
                    "same names, with None for a tensor that a rank has no part of."
                )
        return names

    def _build(self, position: int) -> Side:
        name = self.names[position]
        metas = {
            rank: meta
            for rank, manifest in self._manifests.items()
            if (meta := manifest.metas[manifest.index[position]])
        }
        if not metas:
            raise LayoutError(f"{name!r} is None in every rank's {self._label}. Pass a tensor.")
        ranks_of: dict[TensorMetadata, list[int]] = {}
        for rank, meta in metas.items():
            ranks_of.setdefault(meta, []).append(rank)
        if len({(f.shape, f.dtype, f.mesh, f.placements) for f in ranks_of}) > 1:
            self._compare(name, {self._global_ranks[rank]: meta for rank, meta in metas.items()})
        holders: dict[Box, list[int]] = {}
        for meta, ranks in ranks_of.items():
            for box in meta.boxes:
                holders.setdefault(box, []).extend(ranks)
        shape, dtype = next(iter(ranks_of))[:2]
        return Side(shape, getattr(torch, dtype), Cells(holders, len(shape), self._node_of), metas)

    def _compare(self, name: str, metas: dict[int, TensorMetadata]) -> None:
        what, cure = f"of {name!r} in the {self._label}", "Build it the same way on every rank."
        _require_agreement(f"the shape {what}", {r: f.shape for r, f in metas.items()}, cure)
        _require_agreement(f"the dtype {what}", {r: f.dtype for r, f in metas.items()}, cure)
        meshes: dict[str, dict[int, str]] = {}
        for rank, meta in metas.items():
            meshes.setdefault(meta.mesh, {})[rank] = meta.placements
        for placements in meshes.values():
            _require_agreement(f"the placements {what}", placements, cure)


def _require_agreement(subject: str, values: Mapping[int, object], cure: str) -> None:
    if len(set(values.values())) > 1:
        raise LayoutError(f"Ranks disagree on {subject}:{by_rank(values)}\n{cure}")


def _require_same_names(source: tuple[str, ...], destination: tuple[str, ...]) -> None:
    faults = [
        f"Only the {label} has {some(map(repr, sorted(extra)))}."
        for label, extra in (
            ("destination", set(destination) - set(source)),
            ("source", set(source) - set(destination)),
        )
        if extra
    ]
    if faults:
        raise LayoutError(" ".join([*faults, "Give both sides the same names."]))


def _require_cover(kind: Kind, global_ranks: Sequence[int]) -> None:
    source, destination = kind.source, kind.destination
    if source.shape != destination.shape:
        raise LayoutError(
            f"{kind.names[0]!r} has shape {source.shape} in the source and {destination.shape} "
            "in the destination. A transfer changes layout and dtype, not shape."
        )
    have, want = source.cells, destination.cells
    if have.volume.sum() == math.prod(source.shape):
        return
    covered = overlaps(have, np.arange(len(have)), want, np.arange(len(want))).sum(0)
    for cell in np.flatnonzero(covered < want.volume):
        raise LayoutError(
            f"The source does not cover {kind.names[0]!r}: no rank has all of "
            f"{spell(want.boxes[cell])}, which rank {global_ranks[want.members[want.first[cell]]]} "
            "needs. Every rank that holds a part of the source must pass it."
        )
