"""The DTensor form of a parameter: its tensor-parallel cuts, and then the data-parallel ones."""

from __future__ import annotations

import torch
from mfsdp_layout import GlobalLayout
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from .. import _compat as compat
from .._device.mesh import DataParallel
from .._state.parameter import ModelParallel
from .._tensor import Bounds, Cut, Sharding, stock_sharding
from .parameter_info import ParameterInfo


def model_parallel_of(info: ParameterInfo) -> ModelParallel | None:
    if not isinstance(info.tensor, DTensor):
        return info.annotated
    reduced = info.mesh.all_dims if info.mesh.holds_parameters else ()
    return ModelParallel(info.tensor.device_mesh, info.tensor.placements, reduced)


def shardings_for(info: ParameterInfo, layout: GlobalLayout) -> tuple[Sharding, Sharding]:
    """How the whole parameter is cut, and how data parallelism alone cuts its piece."""
    tensor, mesh = info.tensor, info.mesh
    if info.annotated is not None:
        meta = torch.empty(tensor.shape, device="meta")
        tensor = DTensor.from_local(meta, mesh.mesh, info.annotated.placements, run_check=False)
    device_mesh, positions = mesh.mesh, list(range(mesh.mesh.ndim))
    if info.is_stock and len(mesh.shard_dims) > 1:
        device_mesh, positions = _flatten_shard_dims(mesh)
    theirs = positions
    if isinstance(tensor, DTensor) and not mesh.holds_parameters:
        device_mesh = compat.join_meshes(mesh.mesh, tensor.device_mesh)
        theirs = list(range(mesh.mesh.ndim, device_mesh.ndim))
    whole = Sharding(device_mesh, tensor.shape)
    for mesh_dim, placement in zip(theirs, getattr(tensor, "placements", ()), strict=False):
        if isinstance(placement, Shard):
            whole = whole.evenly_cut(mesh_dim, placement.dim)
    piece = Sharding(device_mesh, info.piece.shape)
    if info.is_stock:
        for mesh_dim in dict.fromkeys(positions[each] for each in mesh.cut_dims):
            whole, piece = (each.evenly_cut(mesh_dim, info.dim) for each in (whole, piece))
        # As read back from a DTensor, which lists cuts of different dimensions in its own order.
        return stock_sharding(device_mesh, whole.placements, whole.shape) or whole, piece
    rows = Cut(mesh.cut_dims, info.dim, Bounds.in_layout(layout, info.name))
    cuts = (rows,) if mesh.depth else ()
    whole = Sharding(device_mesh, whole.shape, whole.cuts + cuts)
    return whole, Sharding(device_mesh, piece.shape, cuts)


def shard_mesh(mesh: DataParallel) -> DeviceMesh:
    """The shard axis alone, as all-gather hooks are given it."""
    if mesh.mesh.ndim == 1:
        return mesh.mesh
    if (names := mesh.mesh.mesh_dim_names) is None:
        return DeviceMesh.from_group(mesh.backend.group, mesh.mesh.device_type)
    chosen = tuple(names[dim] for dim in mesh.shard_dims)
    return mesh.mesh[chosen] if len(chosen) == 1 else compat.flatten_mesh(mesh.mesh, chosen)


def _flatten_shard_dims(mesh: DataParallel) -> tuple[DeviceMesh, list[int]]:
    """Chunks of chunks are not even. Returns the new mesh, and where each dimension has gone."""
    names, first = mesh.mesh.mesh_dim_names or (), min(mesh.shard_dims)
    kept = [dim for dim in range(len(names)) if dim == first or dim not in mesh.shard_dims]
    parts = [shard_mesh(mesh) if dim == first else mesh.mesh[names[dim]] for dim in kept]
    positions = [kept.index(dim if dim in kept else first) for dim in range(len(names))]
    return compat.join_meshes(*parts), positions
