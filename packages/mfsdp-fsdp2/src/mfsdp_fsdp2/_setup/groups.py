"""Turns parameters into groups of sharded ones."""

from __future__ import annotations

from typing import Any

import torch
from mfsdp_layout import GlobalLayout, TensorAtomic, plan

from .._state.group import Group
from .._state.parameter import ManagedParameter, as_parameter, mark_replaced
from .._state.settings import Settings
from .._state.subclass import Extension
from .._tensor import make_dtensor
from .padding import warn_of_padding
from .parameter_info import ParameterInfo
from .shardings import model_parallel_of, shard_mesh, shardings_for

# What each rank of a mesh owns of whole tensors so far, so that owners rotate between groups.
OwnerLoads = dict[tuple[Any, ...], list[float]]


def shard_parameters(
    infos: list[ParameterInfo], with_values: set[str], settings: Settings, all_loads: OwnerLoads
) -> list[Group]:
    """Replace the parameters, and group them. Those not in `with_values` stay meta. Collective."""
    alike: dict[tuple[Any, ...], list[ParameterInfo]] = {}
    for each in infos:
        dtypes = (each.tensor.dtype, each.dtype_override)
        formats = (each.is_quantized, each.hooks_module is not None)
        kind = (each.mesh, dtypes, each.tensor.requires_grad, formats)
        alike.setdefault(kind, []).append(each)
    groups = []
    for members in alike.values():
        group = meta_group(members, _shared_loads(members, settings, all_loads), settings)
        for info, parameter in zip(members, group.parameters, strict=True):
            if parameter.extension is not None:
                _take_subclass(parameter, info, settings, info.name in with_values)
            elif info.name in with_values:
                _take_values(parameter, info, settings)
            parameter.follow_memory_format(info.tensor)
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
    # All take the first rank's loads, since ranks may have sharded different numbers of models.
    all_loads[key] = mesh.control.gather(all_loads.get(key, []), "fully_shard")[0][0]
    return all_loads[key]


def _meta_parameter(info: ParameterInfo, layout: GlobalLayout) -> ManagedParameter:
    shardings = whole, piece = shardings_for(info, layout)
    local = torch.empty(whole.local_shape, dtype=info.tensor.dtype, device="meta")
    extension = None
    if info.hooks_module is not None:
        extension = Extension(info.name, info.hooks_module, shard_mesh(info.mesh), piece, info.dim)
    sharded = make_dtensor(local, whole, info.is_stock)
    return ManagedParameter(
        info.name, sharded, info.locations, shardings, info.dim, model_parallel_of(info), extension
    )


def _take_values(parameter: ManagedParameter, info: ParameterInfo, settings: Settings) -> None:
    mesh, piece = info.mesh, info.piece
    if any(axis.rank for axis in mesh.axes):  # the user may still hold the original
        piece = torch.empty(piece.shape, dtype=piece.dtype, device=mesh.device)
    mesh.take_first_rank(piece)
    rows = parameter.own_rows(piece) if mesh.axes else piece.new_empty(parameter.local_shape)
    local = rows.to(settings.home(mesh.device), copy=True).contiguous()
    parameter.set_sharded(parameter.wrap(local))


def _take_subclass(
    parameter: ManagedParameter, info: ParameterInfo, settings: Settings, has_values: bool
) -> None:
    """Only the subclass can make more of its kind, so this starts from the original."""
    piece, home = info.piece, settings.home(info.mesh.device)
    if has_values:
        piece = torch.empty_like(piece, device=home) if piece.is_meta else piece
        info.mesh.take_first_rank(piece)
    local = parameter.own_rows(piece)
    if has_values and local.device != home:
        local = local.to(home)
    if has_values and settings.pin_memory and home != info.mesh.device:
        local = local.pin_memory()
    parameter.set_sharded(parameter.wrap(local))
