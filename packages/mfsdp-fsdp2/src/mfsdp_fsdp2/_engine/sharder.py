"""Turns parameters into groups of sharded ones."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from mfsdp_layout import GlobalLayout, TensorAtomic, plan
from torch.distributed.tensor import DTensor, Shard

from .. import _compat as compat
from .._tensor import Cut, ShardedDTensor, Sharding, stock_cut
from .group import Group
from .optimizer_guard import mark_replaced
from .parameter import ManagedParameter, ModelParallel, as_parameter
from .settings import Settings
from .survey import Candidate

_NOTABLE_PADDING = 2**24  # elements

# What each rank of a mesh owns of whole tensors so far, so that owners rotate between groups.
_loads: dict[tuple[Any, ...], list[float]] = {}


def shard_candidates(
    candidates: list[Candidate], real: set[str], settings: Settings
) -> list[Group]:
    """Replace the parameters, with one group for each kind. Collective."""
    alike: dict[tuple[Any, ...], list[Candidate]] = {}
    for each in candidates:
        dtypes = (each.tensor.dtype, each.dtype_override)
        kind = (each.mesh, dtypes, each.tensor.requires_grad, each.is_quantized)
        alike.setdefault(kind, []).append(each)
    groups = []
    for members in alike.values():
        group = blank_group(members, _shared_loads(members, settings), settings)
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
    ranks, cost = mesh.count(mesh.cut_dims), settings.owner_cost
    if _has_owners(members):
        before = loads or [0] * ranks
        layout = plan(shapes, ranks, placements, settings.max_lanes, cost=cost, loads=before)
        loads[:] = [old + new for old, new in zip(before, layout.owner_loads(cost), strict=True)]
    else:
        layout = plan(shapes, ranks, placements, settings.max_lanes)
    _warn_of_padding(layout, members)
    parameters = [_blank_parameter(each, layout) for each in members]
    return Group(parameters, layout, mesh, settings, members[0].is_quantized)


def _warn_of_padding(layout: GlobalLayout, members: list[Candidate]) -> None:
    held, sent = sum(each.piece.numel() for each in members), sum(x.numel for x in layout.lanes)
    if sent > max(2 * held, held + _NOTABLE_PADDING):
        warnings.warn(
            f"On {layout.world_size} ranks, the group of {members[0].name!r} is padded to "
            f"{sent / held:.1f} times its size. Shard over fewer ranks (HSDP), use smaller blocks, "
            "or put more parameters in the unit; `mfsdp-layout plan` compares the choices.",
            stacklevel=5,
        )


def _has_owners(members: list[Candidate]) -> bool:
    return any(isinstance(each.placement, TensorAtomic) for each in members)


def _shared_loads(members: list[Candidate], settings: Settings) -> list[float]:
    mesh = members[0].mesh
    if not _has_owners(members) or not mesh.axes:
        return []
    # Costs in different units cannot be added up.
    unit = getattr(settings.owner_cost, "__qualname__", None)
    key = (unit, *(axis.global_ranks for axis in mesh.axes[: mesh.depth]))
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
        cuts.append(Cut(mesh.cut_dims, candidate.dim, layout.row_bounds(candidate.name)))
    return Sharding(device_mesh, tensor.shape, tuple(cuts)), model_parallel
