"""Turns parameters into groups of sharded ones."""

from __future__ import annotations

from typing import Any

import torch
from mfsdp_layout import GlobalLayout, TensorAtomic, plan
from torch.distributed.tensor import DTensor, Shard

from .. import _compat as compat
from .._state.group import Group
from .._state.parameter import ManagedParameter, ModelParallel, as_parameter, mark_replaced
from .._state.settings import Settings
from .._tensor import Bounds, Cut, ShardedDTensor, Sharding, stock_cut
from .managed_modules import ParameterInfo
from .padding import warn_of_padding

# What each rank of a mesh owns of whole tensors so far, so that owners rotate between groups.
OwnerLoads = dict[tuple[Any, ...], list[float]]


def shard_parameters(
    infos: list[ParameterInfo], real: set[str], settings: Settings, all_loads: OwnerLoads
) -> list[Group]:
    """Replace the parameters, and group them. Those named in `real` have values. Collective."""
    alike: dict[tuple[Any, ...], list[ParameterInfo]] = {}
    for each in infos:
        dtypes = (each.tensor.dtype, each.dtype_override)
        kind = (each.mesh, dtypes, each.tensor.requires_grad, each.is_quantized)
        alike.setdefault(kind, []).append(each)
    groups = []
    for members in alike.values():
        group = meta_group(members, _shared_loads(members, settings, all_loads), settings)
        for info, parameter in zip(members, group.parameters, strict=True):
            if info.name in real:
                _take_values(parameter, info, settings)
            parameter.set_sharded(as_parameter(parameter.sharded, like=info.tensor))
        group.main.pack()
        groups.append(group)
    # Only now that nothing can fail does the model change.
    for members, group in zip(alike.values(), groups, strict=True):
        for info, parameter in zip(members, group.parameters, strict=True):
            mark_replaced(info.tensor, info.name)
            parameter.bind(parameter.sharded)
    return groups


def meta_group(members: list[ParameterInfo], loads: list[float], settings: Settings) -> Group:
    """A planned group on the meta device. Its whole tensors are added to `loads`."""
    mesh = members[0].mesh
    shapes = {each.name: each.rows_first_shape for each in members}
    placements = {each.name: each.placement for each in members}
    ranks, cost = mesh.count(mesh.cut_dims), settings.owner_cost
    if _has_owners(members):
        before = loads or [0] * ranks
        layout = plan(shapes, ranks, placements, settings.max_lanes, cost=cost, loads=before)
        loads[:] = [old + new for old, new in zip(before, layout.owner_loads(cost), strict=True)]
    else:
        layout = plan(shapes, ranks, placements, settings.max_lanes)
    warn_of_padding(layout, members, settings.max_lanes)
    parameters = [_meta_parameter(each, layout) for each in members]
    return Group(parameters, layout, mesh, settings, members[0].is_quantized)


def _has_owners(members: list[ParameterInfo]) -> bool:
    return any(isinstance(each.placement, TensorAtomic) for each in members)


def _shared_loads(
    members: list[ParameterInfo], settings: Settings, all_loads: OwnerLoads
) -> list[float]:
    mesh = members[0].mesh
    if not _has_owners(members) or not mesh.axes:
        return []
    # Costs in different units cannot be added up.
    unit = getattr(settings.owner_cost, "__qualname__", None)
    key = (unit, *(axis.global_ranks for axis in mesh.axes[: mesh.depth]))
    # The first rank's count stands: others may have sharded more models on these ranks.
    all_loads[key] = mesh.control.gather(all_loads.get(key, []), "fully_shard")[0][0]
    return all_loads[key]


def _meta_parameter(info: ParameterInfo, layout: GlobalLayout) -> ManagedParameter:
    sharding, model_parallel = _sharding_for(info, layout)
    local = torch.empty(sharding.local_shape, dtype=info.tensor.dtype, device="meta")
    return ManagedParameter(
        info.name,
        ShardedDTensor(local, sharding),
        info.locations,
        info.piece.shape,
        info.dim,
        model_parallel,
    )


def _take_values(parameter: ManagedParameter, info: ParameterInfo, settings: Settings) -> None:
    mesh, piece = info.mesh, info.piece
    if any(axis.rank for axis in mesh.axes):  # the user may still hold the original
        piece = torch.empty(piece.shape, dtype=piece.dtype, device=mesh.device)
    mesh.take_first_rank(piece)
    rows = parameter.own_rows(piece) if mesh.axes else piece.new_empty(parameter.local_shape)
    local = rows.to(settings.home(mesh.device), copy=True).contiguous()
    parameter.set_sharded(ShardedDTensor(local, parameter.sharding))


def _sharding_for(
    info: ParameterInfo, layout: GlobalLayout
) -> tuple[Sharding, ModelParallel | None]:
    tensor, mesh = info.tensor, info.mesh
    device_mesh, model_parallel = mesh.mesh, None
    cuts: list[Cut] = []
    if isinstance(tensor, DTensor):
        reduced = mesh.all_dims if mesh.holds_parameters else ()
        model_parallel = ModelParallel(tensor.device_mesh, tensor.placements, reduced)
        if not mesh.holds_parameters:
            device_mesh = compat.join_meshes(mesh.mesh, tensor.device_mesh)
        first = device_mesh.ndim - tensor.device_mesh.ndim
        for mesh_dim, placement in enumerate(tensor.placements, first):
            if isinstance(placement, Shard):
                so_far = Sharding(device_mesh, tensor.shape, tuple(cuts))
                length = so_far.local_shape[placement.dim]
                cuts.append(stock_cut(device_mesh, mesh_dim, placement.dim, length))
    if mesh.depth:
        cuts.append(Cut(mesh.cut_dims, info.dim, Bounds.in_layout(layout, info.name)))
    return Sharding(device_mesh, tensor.shape, tuple(cuts)), model_parallel
