"""Turns a module's parameters into groups of sharded ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from mfsdp_layout import GlobalLayout, Placement, RowAtomic, TensorAtomic, plan
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from .. import _torch_compat as compat
from .._tensor import Cut, ShardedDTensor, Sharding, stock_cut
from .faults import Facts
from .group import Group
from .inventory import tied_across_units
from .mesh import DataParallel
from .optimizer_guard import REPLACED, mark_replaced
from .parameter import ManagedParameter, ModelParallel, Site, as_parameter
from .settings import Settings
from .unit import Unit, unit_of

# What each rank already owns of whole tensors, so that owners rotate from group to group.
_loads: dict[tuple[tuple[int, ...], ...], list[float]] = {}


@dataclass(eq=False)
class Candidate:
    """A parameter that is about to be sharded."""

    name: str
    tensor: torch.Tensor
    sites: list[Site] = field(default_factory=list)
    mesh: DataParallel = field(init=False)
    dim: int = 0
    placement: Placement = field(default_factory=RowAtomic)

    @property
    def piece(self) -> torch.Tensor:
        return compat.local_part(self.tensor).detach()

    @property
    def rows_first_shape(self) -> tuple[int, ...]:
        shape = list(self.piece.shape)
        return (shape.pop(self.dim), *shape) if shape else ()


class Survey:
    """What a `fully_shard` call finds: everything in its modules that no earlier call took."""

    def __init__(self, modules: Sequence[nn.Module], ignored: set[nn.Parameter]) -> None:
        self.modules: list[nn.Module] = []
        self.children: list[Unit] = []
        self.ignored_sites: list[Site] = []
        self.buffers: list[tuple[str, nn.Module, str]] = []
        self._found: dict[int, Candidate] = {}
        self._ignored = set(map(id, ignored))
        self._visited: set[nn.Module] = set()
        for index, module in enumerate(modules):
            if unit_of(module) is not None:
                raise ValueError(f"This {type(module).__name__} is already sharded. Shard it once.")
            self._visit(module, f"{index}." if len(modules) > 1 else "")
        self.candidates = list(self._found.values())

    def _visit(self, module: nn.Module, prefix: str) -> None:
        if module in self._visited:
            return
        self._visited.add(module)
        if (child := unit_of(module)) is not None:
            self.children.append(child)
            return
        self.modules.append(module)
        table = compat.parameter_table(module)
        for key, tensor in table.items():
            if id(tensor) in self._ignored:
                self.ignored_sites.append(Site(table, key))
            elif tensor is not None:
                _check_shardable(prefix + key, tensor)
                candidate = self._found.setdefault(id(tensor), Candidate(prefix + key, tensor))
                candidate.sites.append(Site(table, key))
        self.buffers += [(prefix + key, module, key) for key, _ in module.named_buffers("", False)]
        for name, submodule in module.named_children():
            self._visit(submodule, f"{prefix}{name}.")

    def choose(
        self,
        placement: Placement | Mapping[str, Placement] | None,
        locate: Callable[[Any], tuple[DataParallel, int]],
    ) -> None:
        """Give each candidate its mesh, dimension and placement."""
        by_name = _placements_by_name(placement, [each.name for each in self.candidates])
        for each in self.candidates:
            each.mesh, dim = locate(each.tensor)
            ndim = max(each.tensor.ndim, 1)
            if not -ndim <= dim < ndim:
                raise ValueError(
                    f"shard_placement_fn chose dimension {dim} for {each.name!r}, whose shape is "
                    f"{tuple(each.tensor.shape)}."
                )
            each.dim, each.placement = dim % ndim, by_name[each.name]
            _check_model_parallel(each)

    def facts(self) -> Facts:
        facts = []
        for each in self.candidates:
            tensor = each.tensor
            subject = f"parameter {each.name!r}"
            facts += [
                (subject, f"shape {tuple(tensor.shape)}"),
                (subject, str(tensor.dtype)),
                (subject, f"requires_grad={tensor.requires_grad}"),
                (subject, f"{each.placement} on dimension {each.dim}"),
                (subject, f"placements {getattr(tensor, 'placements', None)}"),
            ]
        for name, buffer in self._persistent_buffers():
            facts.append((f"buffer {name!r}", f"shape {tuple(buffer.shape)}, {buffer.dtype}"))
        return facts

    def settle_meta(self, mesh: DataParallel) -> set[str]:
        """The names of the tensors that the first rank has values for. Collective."""
        named = [(each.name, each.tensor) for each in self.candidates] + self._persistent_buffers()
        real = [name for name, tensor in named if not tensor.is_meta]
        (first, first_ranks), *others = mesh.exchange(real, "fully_shard")
        for theirs, ranks in others:
            if extra := [name for name in theirs if name not in first]:
                raise ValueError(
                    f"{extra[0]!r} has values on rank {ranks[0]} but is on the meta device on rank "
                    f"{first_ranks[0]}, whose values all ranks take. Load the model on that rank."
                )
        return set(first)

    def share_buffers(self, mesh: DataParallel, real: set[str]) -> None:
        """Move buffers to the device. Persistent ones take the first rank's values."""
        for name, module, key in self.buffers:
            buffer = getattr(module, key)
            if buffer.is_meta and name in real:
                setattr(module, key, buffer := torch.empty_like(buffer, device=mesh.device))
            elif not buffer.is_meta and buffer.device != mesh.device:
                buffer.data = buffer.to(mesh.device)
            if name in real and not isinstance(buffer, DTensor):
                mesh.take_first_rank(buffer)

    def _persistent_buffers(self) -> list[tuple[str, torch.Tensor]]:
        return [
            (name, getattr(module, key))
            for name, module, key in self.buffers
            if compat.is_persistent(module, key)
        ]


def shard_candidates(
    candidates: list[Candidate],
    real: set[str],
    settings: Settings,
    nearby: Callable[[DataParallel], Any],
) -> list[Group]:
    """Replace the parameters, one group for each mesh, dtype and trainability. Collective."""
    alike: dict[tuple[Any, ...], list[Candidate]] = {}
    for each in candidates:
        alike.setdefault((each.mesh, each.tensor.dtype, each.tensor.requires_grad), []).append(each)
    groups = []
    for (mesh, _, _), members in alike.items():
        layout = plan_layout(members, mesh)
        parameters = [_shard(each, layout, each.name in real, settings) for each in members]
        groups.append(Group(parameters, layout, mesh, settings, nearby(mesh)))
        groups[-1].master.pack()
    # Only now that nothing can fail does the model change.
    replaced = [each for members in alike.values() for each in members]
    managed = [each for group in groups for each in group.parameters]
    for candidate, parameter in zip(replaced, managed, strict=True):
        mark_replaced(candidate.tensor, candidate.name)
        parameter.register(parameter.sharded)
    return groups


def plan_layout(members: list[Candidate], mesh: DataParallel) -> GlobalLayout:
    shapes = {each.name: each.rows_first_shape for each in members}
    placements = {each.name: each.placement for each in members}
    if not any(isinstance(placement, TensorAtomic) for placement in placements.values()):
        return plan(shapes, mesh.shards, placements)
    key = tuple(axis.global_ranks for axis in mesh.axes[: mesh.depth])
    # Ranks that also shard over other meshes could have counted differently.
    loads = mesh.exchange(_loads.get(key, [0] * mesh.shards), "fully_shard")[0][0]
    layout = plan(shapes, mesh.shards, placements, loads=loads)
    _loads[key] = [old + new for old, new in zip(loads, layout.owner_loads(), strict=True)]
    return layout


def _shard(
    candidate: Candidate, layout: GlobalLayout, is_real: bool, settings: Settings
) -> ManagedParameter:
    tensor, mesh, piece = candidate.tensor, candidate.mesh, candidate.piece
    sharding, model_parallel = _sharding_for(candidate, layout)
    blank = torch.empty(sharding.local_shape, dtype=tensor.dtype, device="meta")
    parameter = ManagedParameter(
        candidate.name,
        ShardedDTensor(blank, sharding),
        candidate.sites,
        piece.shape,
        candidate.dim,
        model_parallel,
    )
    sharded = parameter.sharded
    if is_real:
        if any(axis.rank for axis in mesh.axes):  # the user may still hold the original
            piece = torch.empty(piece.shape, dtype=piece.dtype, device=mesh.device)
        mesh.take_first_rank(piece)
        local = parameter.own_rows(piece).to(settings.home(mesh.device), copy=True).contiguous()
        sharded, parameter.was_meta = ShardedDTensor(local, sharding), False
    parameter.sharded = as_parameter(sharded, like=tensor)
    return parameter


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


def _placements_by_name(
    placement: Placement | Mapping[str, Placement] | None, names: list[str]
) -> dict[str, Placement]:
    if placement is None or isinstance(placement, Placement):
        return dict.fromkeys(names, placement or RowAtomic())
    if not isinstance(placement, Mapping) or not all(
        isinstance(each, Placement) for each in placement.values()
    ):
        raise ValueError(
            "placement must be RowAtomic(), BlockAtomic(n) or TensorAtomic() from mfsdp_layout, "
            f"or a dictionary of those by parameter name, not {placement!r}."
        )
    if unknown := [name for name in placement if name not in names]:
        raise ValueError(f"placement names {unknown[0]!r}, but this call manages only {names}.")
    return {name: placement.get(name, RowAtomic()) for name in names}


def _check_shardable(name: str, tensor: torch.Tensor) -> None:
    if isinstance(tensor, ShardedDTensor) or "_mfsdp_gathered" in vars(tensor):
        raise ValueError(
            f"Parameter {name!r} already belongs to another fully_shard call. Shard submodules "
            "before their parents; to shard tied weights, pass their modules as one list."
        )
    if REPLACED in vars(tensor):
        raise ValueError(tied_across_units(name, repr(vars(tensor)[REPLACED])))
    if isinstance(tensor, nn.UninitializedParameter):
        raise ValueError(f"Parameter {name!r} is lazy. Run one forward before fully_shard.")
    local = compat.local_part(tensor)
    if type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or (
        local.layout is not torch.strided or local.is_quantized
    ):
        raise ValueError(
            f"Parameter {name!r} is a {type(local).__name__} whose values are not one dense "
            "array, which mfsdp cannot lay out. List it in ignored_params, or store its parts as "
            "separate plain parameters."
        )


def _check_model_parallel(candidate: Candidate) -> None:
    name, tensor, mesh = candidate.name, candidate.tensor, candidate.mesh
    if mesh.holds_parameters and getattr(tensor, "device_mesh", None) != mesh.mesh:
        raise ValueError(
            f"With dp_mesh_dims, every parameter must be a DTensor on the given mesh, and {name!r} "
            "is not. Distribute the module first, or pass only the data-parallel mesh."
        )
    for mesh_dim, placement in enumerate(tensor.placements if isinstance(tensor, DTensor) else ()):
        is_ours = mesh.holds_parameters and mesh_dim in mesh.all_dims
        if type(placement) is not Replicate and (is_ours or type(placement) is not Shard):
            raise ValueError(
                f"Parameter {name!r} has placement {placement!r} on mesh dimension {mesh_dim}. "
                "fully_shard needs Replicate() on data-parallel dimensions, and Shard or "
                "Replicate on the others."
            )
