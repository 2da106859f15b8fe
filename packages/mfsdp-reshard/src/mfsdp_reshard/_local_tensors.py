"""Finds out which boxes of its tensors a rank has, and where in memory."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from . import _compat as compat
from ._errors import LayoutError
from ._planner.boxes import Box, chunk, contains, extents, spell, whole
from ._planner.manifest import Manifest, TensorMetadata
from ._planner.schedule import LocalBox

PLAIN = (torch.Tensor, torch.nn.Parameter)
_CACHED_VIEWS = 2**14


class Shards(NamedTuple):
    """A rank's parts of a tensor that has no distributed type: offsets and contents of each."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: Sequence[tuple[Sequence[int], torch.Tensor]]


class LocalTensors:
    """A rank's part of the source or the destination. `locals[name]` has a tensor for each box."""

    def __init__(
        self,
        manifest: Manifest,
        locals: dict[str, list[torch.Tensor]],
        *,
        caches_views: bool = False,
        may_be_source: bool = False,
    ) -> None:
        self.manifest, self.locals = manifest, locals
        self.may_be_source = may_be_source
        """Whether any of a destination's boxes is also the source's, and must not be written."""
        self._views: dict[object, list[torch.Tensor]] = {}
        self._room = _CACHED_VIEWS if caches_views else 0

    @cached_property
    def parts(self) -> list[torch.Tensor]:
        return [part for parts in self.locals.values() for part in parts]

    @cached_property
    def devices(self) -> set[torch.device]:
        return {part.device for part in self.parts}

    @cached_property
    def has_lazy_parts(self) -> bool:
        """Whether any is conjugated or negated by a flag, and not in memory."""
        return any(part.is_conj() or part.is_neg() for part in self.parts)

    def meta(self, position: int) -> TensorMetadata | None:
        return self.manifest.metas[self.manifest.index[position]]

    def views(self, origin: LocalBox, box: Box) -> list[torch.Tensor]:
        """`box` of the stack, as one view for each tensor."""
        names = origin.names[slice(*box[0])]
        key = (names, origin.number, box[1:])
        if views := self._views.get(key):
            return views
        views = [self.locals[name][origin.number] for name in names]
        for dim, (wanted, local) in enumerate(zip(box[1:], origin.box, strict=True)):
            if wanted != local:
                start, length = wanted[0] - local[0], wanted[1] - wanted[0]
                views = [view.narrow(dim, start, length) for view in views]
        if len(views) <= self._room:
            self._room -= len(views)
            self._views[key] = views
        return views


def inspect(tensors: Mapping[str, Any], label: str, global_ranks: Sequence[int]) -> LocalTensors:
    if not isinstance(tensors, Mapping):
        raise LayoutError(
            f"The {label} must be a dictionary of names and tensors, not a "
            f"{type(tensors).__name__}. A rank that has none passes {{}}."
        )
    for name in tensors:
        if not isinstance(name, str):
            raise LayoutError(f"Names in the {label} must be strings, not {name!r}.")
    inspector, names = _Inspector(), sorted(tensors)
    metas, contents = [], {}
    for name in names:
        try:
            meta, contents[name] = inspector.inspect(name, tensors[name])
        except LayoutError as error:
            raise LayoutError(f"{name!r} in the {label} {error}") from None
        metas.append(meta)
    owners = [rank for rank, known_as in enumerate(global_ranks) if known_as in inspector.owners]
    return LocalTensors(Manifest.of(names, metas, owners), contents)


class _StockLayout(NamedTuple):
    """How stock DTensors of one layout hold their boxes. No `slices`: the local tensor is one."""

    meta: TensorMetadata
    local_shape: tuple[int, ...] | None
    slices: list[tuple[slice, ...]] | None


class _Inspector:
    """Lives for one call, during which the meshes that it knows by `id` stay alive."""

    def __init__(self) -> None:
        self.owners: set[int] = set()
        self._stock: dict[object, _StockLayout] = {}
        self._mesh_names: dict[int, str] = {}

    def inspect(self, name: str, value: Any) -> tuple[TensorMetadata | None, list[torch.Tensor]]:
        if isinstance(value, DTensor):
            if _lists_own_boxes(value):
                return self._by_protocol(name, value)
            return self._by_placements(value)
        if value is None:
            return None, []
        if isinstance(value, compat.ShardedTensor):
            return _from_shards(self._sharded_tensor(value))
        if isinstance(value, Shards):
            return _from_shards(value)
        if not isinstance(value, torch.Tensor):
            raise LayoutError(
                f"is a {type(value).__name__}. Pass only tensors, in a flat dictionary."
            )
        local = _plain(value)
        boxes = (whole(local.shape),) if local.numel() else ()
        return TensorMetadata(tuple(local.shape), dtype_name(local.dtype), boxes), [local] * len(
            boxes
        )

    def _by_placements(self, tensor: DTensor) -> tuple[TensorMetadata, list[torch.Tensor]]:
        local = _plain(compat.local_tensor(tensor))
        key = (compat.spec_key(tensor), local.dtype)
        if (stock := self._stock.get(key)) is None:
            stock = self._stock[key] = self._lay_out(tensor)
        if stock.local_shape is None:
            return stock.meta, []
        if local.shape != stock.local_shape and (local.numel() or stock.meta.boxes):
            raise LayoutError(
                f"has a local tensor of shape {tuple(local.shape)}, but {tensor.placements} of "
                f"{stock.meta.shape} gives this rank {stock.local_shape}. Split it as torch.chunk "
                "does, and pass shape= and stride= to from_local."
            )
        if stock.slices is None:
            return stock.meta, [local]
        return stock.meta, [local.detach()[each] for each in stock.slices]

    def _lay_out(self, tensor: DTensor) -> _StockLayout:
        meta = TensorMetadata(
            tuple(tensor.shape), dtype_name(tensor.dtype), (), *self._mesh_labels(tensor)
        )
        coordinate = tensor.device_mesh.get_coordinate()
        if coordinate is None:
            return _StockLayout(meta, None, None)
        runs = _runs_by_dimension(tensor, coordinate)
        boxes = tuple(itertools.product(*runs))
        edges = [[0, *itertools.accumulate(extents(tuple(each)))] for each in runs]
        spans = [[slice(*pair) for pair in itertools.pairwise(each)] for each in edges]
        slices = None if len(boxes) == 1 else list(itertools.product(*spans))
        return _StockLayout(meta._replace(boxes=boxes), tuple(each[-1] for each in edges), slices)

    def _by_protocol(self, name: str, tensor: DTensor) -> tuple[TensorMetadata, list[torch.Tensor]]:
        mesh, placements = self._mesh_labels(tensor)
        inside = tensor.device_mesh.get_coordinate() is not None
        parts = [
            (each.offsets, tensor.__get_tensor_shard__(MetadataIndex(name, each.offsets, number)))
            for number, each in enumerate(tensor.__create_chunk_list__() if inside else [])
        ]
        meta, contents = _from_shards(Shards(tuple(tensor.shape), tensor.dtype, parts))
        return TensorMetadata(meta.shape, meta.dtype, meta.boxes, mesh, placements), contents

    def _sharded_tensor(self, tensor: Any) -> Shards:
        metadata = tensor.metadata()
        self.owners.update(shard.placement.rank() for shard in metadata.shards_metadata)
        parts = [(shard.metadata.shard_offsets, shard.tensor) for shard in tensor.local_shards()]
        return Shards(tuple(metadata.size), metadata.tensor_properties.dtype, parts)

    def _mesh_labels(self, tensor: DTensor) -> tuple[str, str]:
        if any(placement.is_partial() for placement in tensor.placements):
            raise LayoutError(
                f"is Partial, {tensor.placements}: no rank has its values. Redistribute it to "
                "Shard or Replicate first."
            )
        labels = (f"{type(p).__name__}({getattr(p, 'dim', '')})" for p in tensor.placements)
        return self._mesh_name(tensor.device_mesh), ", ".join(labels)

    def _mesh_name(self, mesh: DeviceMesh) -> str:
        if id(mesh) not in self._mesh_names:
            ranks = mesh.mesh.flatten().tolist()
            self.owners.update(ranks)
            # Sorted, so that ranks which arrange the same members differently are compared.
            name = hashlib.sha256(str(sorted(ranks)).encode()).hexdigest()[:16]
            self._mesh_names[id(mesh)] = name
        return self._mesh_names[id(mesh)]


def _lists_own_boxes(tensor: DTensor) -> bool:
    """Subclasses need not split evenly, so they are asked, as a checkpoint would ask them."""
    if type(tensor).__create_chunk_list__ is not DTensor.__create_chunk_list__:
        return True
    local = compat.local_tensor(tensor)
    return type(local) not in PLAIN and hasattr(local, "__create_chunk_list__")


def _runs_by_dimension(tensor: DTensor, coordinate: Sequence[int]) -> list[list[tuple[int, int]]]:
    """The ranges of each dimension that the local tensor holds, in its own order.

    A stock DTensor's chunk list will not do: it has one box even where strided shards hold many.
    """
    if not compat.shards_left_to_right(tensor):
        raise LayoutError("has its own shard order. Redistribute it to the default order first.")
    runs = [[(0, size)] if size else [] for size in tensor.shape]
    for placement, ranks, at in zip(
        tensor.placements, tensor.device_mesh.shape, coordinate, strict=True
    ):
        if type(placement) is Replicate:
            continue
        if type(placement) not in (Shard, compat.StridedShard):
            raise LayoutError(f"has the placement {placement!r}. Use Shard or Replicate.")
        dim, groups = placement.dim, int(getattr(placement, "split_factor", 1))  # type: ignore[attr-defined]
        size, taken = sum(extents(tuple(runs[dim]))), []
        for first, last in (chunk(size, groups, group) for group in range(groups)):
            start, stop = chunk(last - first, ranks, at)
            taken += _take(runs[dim], first + start, first + stop)
        runs[dim] = taken
    return runs


def _take(runs: list[tuple[int, int]], start: int, stop: int) -> list[tuple[int, int]]:
    """Positions `start:stop` of the indices that `runs` list."""
    taken = []
    for first, last in runs:
        if (low := first + max(start, 0)) < (high := min(first + stop, last)):
            taken.append((low, high))
        start, stop = start - (last - first), stop - (last - first)
    return taken


def _from_shards(shards: Shards) -> tuple[TensorMetadata, list[torch.Tensor]]:
    boxes: list[Box] = []
    contents = []
    for offsets, part in shards.parts:
        if not (local := _plain(part)).numel():
            continue
        box = tuple((at, at + size) for at, size in zip(offsets, local.shape, strict=False))
        fits = len(offsets) == local.ndim == len(shards.shape) and contains(
            whole(shards.shape), box
        )
        if not fits or local.dtype != shards.dtype:
            raise LayoutError(
                f"is {shards.dtype} of shape {shards.shape}, but has a {local.dtype} shard at "
                f"{spell(box)}. Correct its metadata."
            )
        boxes.append(box)
        contents.append(local)
    return TensorMetadata(shards.shape, dtype_name(shards.dtype), tuple(boxes)), contents


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) not in PLAIN:
        if isinstance(tensor, compat.AsyncCollectiveTensor):
            return _plain(tensor.wait())
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise LayoutError(f"is a {type(tensor).__name__}. Pass the tensors that it wraps.")
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise LayoutError("is sparse, nested or quantized. Pass its dense parts.")
    if tensor.is_meta or (not tensor.data_ptr() and tensor.numel()):
        raise LayoutError("has no memory: it is on the meta device, or was freed. Allocate it.")
    return tensor


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
