"""Finds and checks what a `fully_shard` call is to manage."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from mfsdp_layout import Placement, RowAtomic, TensorAtomic
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard

from .. import _compat as compat
from .._tensor import ShardedDTensor
from .faults import Facts
from .inventory import check_gradient_dtype, tied_across_units
from .mesh import DataParallel
from .optimizer_guard import REPLACED
from .parameter import Site
from .quantize import quantized_names, quantized_placement
from .settings import Settings
from .unit import Unit, unit_of


@dataclass(eq=False)
class Candidate:
    """A parameter that is about to be sharded."""

    name: str
    tensor: torch.Tensor
    sites: list[Site] = field(default_factory=list)
    mesh: DataParallel = field(init=False)
    dim: int = 0
    placement: Placement = field(default_factory=RowAtomic)
    is_quantized: bool = False
    is_norm_or_bias: bool = False
    dtype_override: torch.dtype | None = None
    cost: float | None = None  # to its owner, if the user gave a function

    def place(self, wanted: Placement | None, settings: Settings) -> None:
        if self.is_quantized and settings.quantize is not None:
            format = settings.quantize.format
            wanted = quantized_placement(format, self.name, self.tensor, self.dim, wanted)
        self.placement = wanted or RowAtomic()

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
                candidate.is_norm_or_bias |= "Norm" in type(module).__name__ or key.endswith("bias")
        self.buffers += [(prefix + key, module, key) for key, _ in module.named_buffers("", False)]
        for name, submodule in module.named_children():
            self._visit(submodule, f"{prefix}{name}.")

    def choose(
        self,
        placement: Placement | Mapping[str, Placement] | None,
        locate: Callable[[Any], tuple[DataParallel, int]],
        settings: Settings,
    ) -> None:
        """Give each candidate its mesh, dimension, placement and compute dtype."""
        tensors = {each.name: each.tensor for each in self.candidates}
        by_name = placements_by_name(placement, list(tensors))
        quantized = quantized_names(settings.quantize, tensors) if settings.quantize else set()
        for each in self.candidates:
            each.mesh, dim = locate(each.tensor)
            ndim = max(each.tensor.ndim, 1)
            if not -ndim <= dim < ndim:
                raise ValueError(
                    f"shard_placement_fn chose dimension {dim} for {each.name!r}, whose shape is "
                    f"{tuple(each.tensor.shape)}."
                )
            each.dim, each.is_quantized = (
                dim % ndim,
                each.name in quantized and not each.is_norm_or_bias,
            )
            _check_model_parallel(each)
            settings.check_mesh(each.mesh.count(each.mesh.shard_dims))
            each.place(by_name.get(each.name), settings)
            each.dtype_override = _dtype_override(each, settings.precision)
            if each.dtype_override is not None:
                settings.dtype_overrides[each.name] = each.dtype_override
            if settings.owner_cost is not None and isinstance(each.placement, TensorAtomic):
                each.cost = settings.owner_cost(each.name, each.rows_first_shape)
        if settings.owner_cost and self.candidates and all(c.cost is None for c in self.candidates):
            raise ValueError("owner_cost needs placement=TensorAtomic() for some parameter.")

    def facts(self) -> Facts:
        facts = []
        for each in self.candidates:
            tensor = each.tensor
            subject = f"parameter {each.name!r}"
            facts += [
                (subject, f"shape {tuple(tensor.shape)}"),
                (subject, str(tensor.dtype)),
                (subject, f"requires_grad={tensor.requires_grad}"),
                (subject, f"{each.placement} on dimension {each.dim}, cost {each.cost}"),
                (subject, f"param_dtype_override_fn giving {each.dtype_override}"),
                (subject, f"quantized={each.is_quantized}"),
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
            if name in real:
                mesh.share_buffer(buffer)

    def _persistent_buffers(self) -> list[tuple[str, torch.Tensor]]:
        return [
            (name, getattr(module, key))
            for name, module, key in self.buffers
            if compat.is_persistent(module, key)
        ]


def placements_by_name(
    placement: Placement | Mapping[str, Placement] | None, names: list[str]
) -> dict[str, Placement]:
    if placement is None or isinstance(placement, Placement):
        return dict.fromkeys(names, placement) if placement else {}
    if not isinstance(placement, Mapping) or not all(
        isinstance(each, Placement) for each in placement.values()
    ):
        raise ValueError(
            "placement must be RowAtomic(), BlockAtomic(n) or TensorAtomic() from mfsdp_layout, "
            f"or a dictionary of those by parameter name, not {placement!r}."
        )
    if unknown := [name for name in placement if name not in names]:
        raise ValueError(
            f"placement names {unknown[0]!r}, but this call manages only {names[:20]}."
        )
    return dict(placement)


def _dtype_override(candidate: Candidate, policy: MixedPrecisionPolicy) -> torch.dtype | None:
    choose = getattr(policy, "param_dtype_override_fn", None)
    own = candidate.tensor.dtype
    chosen = choose(candidate.tensor) if choose else None
    if chosen is None or chosen is policy.param_dtype:
        return None
    if chosen is not own:
        raise ValueError(
            f"param_dtype_override_fn returned {chosen!r} for {candidate.name!r}. It must return "
            f"None, param_dtype ({policy.param_dtype}) or the parameter's own dtype ({own})."
        )
    return candidate.tensor.dtype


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
    check_gradient_dtype(name, tensor)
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
