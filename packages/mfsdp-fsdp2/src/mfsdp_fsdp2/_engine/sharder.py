"""Turns parameters into groups of sharded ones."""

from __future__ import annotations

from typing import Any

import torch
from mfsdp_layout import GlobalLayout, TensorAtomic, plan
from torch.distributed.tensor import DTensor, Shard

from .. import _torch_compat as compat
from .._tensor import Cut, ShardedDTensor, Sharding, stock_cut
from .group import Group
from .optimizer_guard import mark_replaced
from .parameter import ManagedParameter, ModelParallel, as_parameter
from .settings import Settings
from .survey import Candidate

# What each rank of a mesh owns of whole tensors so far, so that owners rotate between groups.
_loads: dict[tuple[tuple[int, ...], ...], list[float]] = {}


def shard_candidates(
    candidates: list[Candidate], real: set[str], settings: Settings
) -> list[Group]:
    """Replace the parameters, with one group for each kind. Collective."""
    alike: dict[tuple[Any, ...], list[Candidate]] = {}
    for each in candidates:
        kind = (each.mesh, each.tensor.dtype, each.tensor.requires_grad, each.is_quantized)
        alike.setdefault(kind, []).append(each)
    groups = []
    for members in alike.values():
        group = blank_group(members, _shared_loads(members), settings)
        for candidate, parameter in zip(members, group.parameters, strict=True):
            if candidate.name in real:
                _take_values(parameter, candidate, settings)
            parameter.sharded = as_parameter(parameter.sharded, like=candidate.tensor)
        group.master.pack()
        groups.append(group)
    # Only now that nothing can fail does the model change.
    for members, group in zip(alike.values(), groups, strict=True):
        for candidate, parameter in zip(members, group.parameters, strict=True):
            mark_replaced(candidate.tensor, candidate.name)
            parameter.register(parameter.sharded)
    return groups


def blank_group(members: list[Candidate], loads: list[float], settings: Settings) -> Group:
    """A planned group on the meta device. Its whole tensors are added to `loads`."""
    mesh = members[0].mesh
    shapes = {each.name: each.rows_first_shape for each in members}
    placements = {each.name: each.placement for each in members}
    layout = plan(
        shapes,
        mesh.count(mesh.cut_dims),
        placements,
        loads=loads if loads and _has_owners(members) else None,
    )
    if _has_owners(members):
        loads[:] = map(
            sum, zip(loads or [0] * layout.world_size, layout.owner_loads(), strict=True)
        )
    parameters = [_blank_parameter(each, layout) for each in members]
    return Group(parameters, layout, mesh, settings, members[0].is_quantized)


def _has_owners(members: list[Candidate]) -> bool:
    return any(isinstance(each.placement, TensorAtomic) for each in members)


def _shared_loads(members: list[Candidate]) -> list[float]:
    mesh = members[0].mesh
    if not _has_owners(members) or not mesh.axes:
        return []
    key = tuple(axis.global_ranks for axis in mesh.axes[: mesh.depth])
    # The first rank's count stands: others may have sharded more models on these ranks.
    _loads[key] = mesh.exchange(_loads.get(key, []), "fully_shard")[0][0]
    return _loads[key]


def _blank_parameter(candidate: Candidate, layout: GlobalLayout) -> ManagedParameter:
    sharding, model_parallel = _sharding_for(candidate, layout)
    blank = torch.empty(sharding.local_shape, dtype=candidate.tensor.dtype, device="meta")
    return ManagedParameter(
        candidate.name,
        ShardedDTensor(blank, sharding),
        candidate.sites,
        candidate.piece.shape,
        candidate.dim,
        model_parallel,
    )


def _take_values(parameter: ManagedParameter, candidate: Candidate, settings: Settings) -> None:
    mesh, piece = candidate.mesh, candidate.piece
    if any(axis.rank for axis in mesh.axes):  # the user may still hold the original
        piece = torch.empty(piece.shape, dtype=piece.dtype, device=mesh.device)
    mesh.take_first_rank(piece)
    rows = parameter.own_rows(piece) if mesh.axes else piece.new_empty(parameter.local_shape)
    local = rows.to(settings.home(mesh.device), copy=True).contiguous()
    parameter.sharded, parameter.was_meta = ShardedDTensor(local, parameter.sharding), False


def _sharding_for(
    candidate: Candidate, layout: GlobalLayout
) -> tuple[Sharding, ModelParallel | None]:
    tensor, mesh = candidate.tensor, candidate.mesh
    device_mesh, cuts, model_parallel = mesh.mesh, [], None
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
        cuts.append(Cut(mesh.cut_dims, candidate.dim, layout.row_bounds(candidate.name)))
    return Sharding(device_mesh, tensor.shape, tuple(cuts)), model_parallel
