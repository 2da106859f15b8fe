"""Every rank's tensors, as all ranks know them."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from .._aliasing import same_view, share_memory, span_bytes
from .._errors import LayoutError, by_rank, name_ranks
from .._local_tensors import LocalTensors
from .._planner.boxes import Box, volume
from .._planner.manifest import Manifest, TensorMetadata
from .options import Options
from .patterns import Patterns


class Entry(NamedTuple):
    """One name on one side. A tensor-parallel slice has its own shape here, not the whole's."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_plain: bool
    boxes: frozenset[Box]
    """Those of all ranks."""
    ranks: tuple[int, ...]


def metas_of(manifest: Manifest) -> dict[str, TensorMetadata]:
    pairs = zip(manifest.names, (manifest.metas[at] for at in manifest.index), strict=True)
    return {name: meta for name, meta in pairs if meta}


def survey(label: str, manifests: Mapping[int, Manifest]) -> dict[str, Entry]:
    """From one side's manifests, by global rank. Ranks may have different names."""
    holders: dict[str, dict[int, TensorMetadata]] = {}
    for rank, manifest in manifests.items():
        for name, at in zip(manifest.names, manifest.index, strict=True):
            metas = holders.setdefault(name, {})
            if meta := manifest.metas[at]:
                metas[rank] = meta
    if not holders:
        raise LayoutError(f"The {label} is empty on every rank. Pass its tensors.")
    return {name: _entry(f"{name!r} in the {label}", holders[name]) for name in sorted(holders)}


def _entry(subject: str, metas: Mapping[int, TensorMetadata]) -> Entry:
    if not metas:
        raise LayoutError(f"{subject} is None on every rank. Pass a tensor, or leave it out.")
    distinct = set(metas.values())
    if len({(meta.shape, meta.dtype) for meta in distinct}) > 1:
        forms = {rank: f"{meta.dtype} of shape {meta.shape}" for rank, meta in metas.items()}
        raise LayoutError(
            f"Ranks disagree on {subject}:{by_rank(forms)}\nBuild it the same way on every rank."
        )
    shape, dtype = next(iter(distinct))[:2]
    boxes = frozenset(box for meta in distinct for box in meta.boxes)
    if sum(map(volume, boxes)) < math.prod(shape):
        raise LayoutError(
            f"{subject} is sharded, and only {name_ranks(metas)} passed a part of it. Every rank "
            "that holds a part must pass it."
        )
    is_plain = all(not m.mesh and sum(map(volume, m.boxes)) == math.prod(shape) for m in distinct)
    return Entry(shape, getattr(torch, dtype), is_plain, boxes, tuple(metas))


def require_all_slices(
    destination: Mapping[str, Entry], places: Mapping[int, int | None], options: Options
) -> None:
    """`places` has each rank's `TensorParallel.rank`. A missing slice shows that one is wrong."""
    dims = Patterns("TensorParallel's dims", options.dims)
    # One name for each set of ranks, such as a pipeline stage. A name that is cut says more.
    names = sorted(destination, key=lambda name: dims.find(name) is not None)
    for ranks, name in {destination[name].ranks: name for name in names}.items():
        given = {rank: places[rank] for rank in ranks}
        if None in given.values():
            raise LayoutError(
                f"{name!r} is in the destination of "
                f"{name_ranks(rank for rank in ranks if given[rank] is None)}, which passed no "
                "tensor_parallel. Pass it on every rank of the destination."
            )
        if dims.find(name) and (absent := set(range(options.slices)) - set(given.values())):
            raise LayoutError(
                f"No rank has slice {min(absent)} of the {options.slices} of {name!r} in the "
                "destination. Give each rank its own place in the tensor-parallel group, as "
                "TensorParallel's rank."
            )


def ties_of(tensors: LocalTensors) -> list[list[str]]:
    """The sets of names under which this rank has the very same memory."""
    by_address: dict[int, list[list[str]]] = {}
    for name, parts in tensors.locals.items():
        if parts:
            sets = by_address.setdefault(parts[0].data_ptr(), [])
            if own := next((s for s in sets if _are_same(parts, tensors.locals[s[0]])), None):
                own.append(name)
            else:
                sets.append([name])
    return [names for sets in by_address.values() for names in sets if len(names) > 1]


def _are_same(left: Sequence[torch.Tensor], right: Sequence[torch.Tensor]) -> bool:
    return len(left) == len(right) and all(map(same_view, left, right))


def refuse_overlaps(tensors: LocalTensors, names: set[str]) -> None:
    """Raise if the memory of two of these names overlaps. Strided views may interleave."""
    parts = [(name, part) for name in sorted(names) for part in tensors.locals.get(name, ())]
    reaching: list[tuple[int, str, torch.Tensor]] = []  # The earlier parts, and where each ends.
    for name, part in sorted(parts, key=lambda each: each[1].data_ptr()):
        reaching = [each for each in reaching if each[0] > part.data_ptr()]
        for _, other, earlier in reaching:
            if share_memory(earlier, part):
                raise LayoutError(
                    f"The destination is covered twice where {other!r} and {name!r} share memory. "
                    "Leave one of them out."
                )
        reaching.append((part.data_ptr() + span_bytes(part), name, part))
