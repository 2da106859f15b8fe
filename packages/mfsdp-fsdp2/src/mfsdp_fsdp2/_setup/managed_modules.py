"""Finds and checks what a `fully_shard` call is to manage."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from mfsdp_layout import Placement, TensorAtomic
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard

from .. import _compat as compat
from .._device.mesh import DataParallel
from .._state.parameter import REPLACED, STANDS_FOR, Location, is_sharded
from .._state.settings import Settings
from .._state.subclass import check_hooks, has_hooks
from .._state.unit import Unit, unit_of
from .annotations import read_annotations
from .checks import check_gradient_dtype, tied_across_units
from .parameter_info import ParameterInfo
from .placements import default_placement, placements_by_name, quantized_names, subclass_placement
from .walk import Buffer, walk


class ManagedModules:
    """What a `fully_shard` call finds: everything in its modules that no earlier call took."""

    def __init__(self, modules: Sequence[nn.Module], ignored: set[nn.Parameter]) -> None:
        self.modules: list[nn.Module] = []
        self.children: list[Unit] = []
        self.ignored: list[Location] = []
        self.parameters: list[ParameterInfo] = []  # once `plan` has run
        self._buffers: list[Buffer] = []
        self._found: dict[int, tuple[str, torch.Tensor, list[Location]]] = {}
        self._norms_and_biases: set[int] = set()
        self._hooks_modules: dict[int, nn.Module] = {}
        for module in modules:
            if unit_of(module) is not None:
                raise ValueError(f"This {type(module).__name__} is already sharded. Shard it once.")
        ignored_ids = set(map(id, ignored))
        for visit in walk(modules, enter_units=False):
            if visit.unit is not None:
                self.children.append(visit.unit)
                continue
            self.modules.append(visit.module)
            self._buffers += visit.buffers()
            for name, location in visit.parameters():
                tensor = location.table[location.key]
                if id(tensor) in ignored_ids:
                    self.ignored.append(location)
                elif tensor is not None:
                    _check_shardable(name, tensor)
                    self._found.setdefault(id(tensor), (name, tensor, []))[2].append(location)
                    if has_hooks(compat.local_part(tensor)):
                        self._hooks_modules.setdefault(id(tensor), visit.module)
                    if "Norm" in type(visit.module).__name__ or name.endswith("bias"):
                        self._norms_and_biases.add(id(tensor))

    def plan(
        self,
        placement: Placement | Mapping[str, Placement] | None,
        locate: Callable[[Any], tuple[DataParallel, int]],
        settings: Settings,
    ) -> None:
        """Give each parameter its mesh, dimension, placement and compute dtype."""
        tensors = {name: tensor for name, tensor, _ in self._found.values()}
        by_name = placements_by_name(placement, list(tensors))
        default = default_placement()
        quantized = quantized_names(settings.quantize, tensors) if settings.quantize else set()
        for name, tensor, locations in self._found.values():
            mesh, dim = locate(tensor)
            ndim = max(tensor.ndim, 1)
            if not -ndim <= dim < ndim:
                raise ValueError(
                    f"shard_placement_fn chose dimension {dim} for {name!r}, whose shape is "
                    f"{tuple(tensor.shape)}."
                )
            if (annotated := read_annotations(name, tensor, mesh)) is None:
                _check_model_parallel(name, tensor, mesh)
            settings.check_mesh(mesh.count(mesh.shard_dims))
            wanted = by_name.get(name, default)
            if id(tensor) in self._hooks_modules:
                named = placement.get(name) if isinstance(placement, Mapping) else None
                wanted = subclass_placement(name, named, mesh)
            info = ParameterInfo(
                name,
                tensor,
                locations,
                mesh,
                dim % ndim,
                is_quantized=name in quantized and id(tensor) not in self._norms_and_biases,
                dtype_override=_dtype_override(name, tensor, settings.precision),
                hooks_module=self._hooks_modules.get(id(tensor)),
                annotated=annotated,
            ).placed(wanted, settings)
            if settings.owner_cost is not None and isinstance(info.placement, TensorAtomic):
                info = replace(info, cost=settings.owner_cost(name, info.rows_first_shape))
            self.parameters.append(info)
        if settings.owner_cost and self.parameters and all(p.cost is None for p in self.parameters):
            raise ValueError("owner_cost needs placement=TensorAtomic() for some parameter.")
        overrides = {p.name: p.dtype_override for p in self.parameters if p.dtype_override}
        settings.update(dtype_overrides=overrides)

    def describe(self) -> list[tuple[str, str]]:
        """What ranks must agree on."""
        lines = []
        for each in self.parameters:
            tensor = each.tensor
            subject = f"parameter {each.name!r}"
            lines += [
                (subject, f"shape {tuple(tensor.shape)}"),
                (subject, str(tensor.dtype)),
                (subject, f"requires_grad={tensor.requires_grad}"),
                (subject, f"{each.placement} on dimension {each.dim}, cost {each.cost}"),
                (subject, f"param_dtype_override_fn giving {each.dtype_override}"),
                (subject, f"all-gather hooks: {each.hooks_module is not None}"),
                (subject, f"quantized={each.is_quantized}"),
                (subject, f"placements {getattr(tensor, 'placements', None)}"),
            ]
        for name, buffer in self._persistent_buffers():
            lines.append((f"buffer {name!r}", f"shape {tuple(buffer.shape)}, {buffer.dtype}"))
        return lines

    def names_with_values(self, mesh: DataParallel) -> set[str]:
        """The names of the tensors that the first rank has values for. Collective."""
        named = [(each.name, each.tensor) for each in self.parameters] + self._persistent_buffers()
        with_values = [name for name, tensor in named if not tensor.is_meta]
        (first, first_ranks), *others = mesh.control.gather(with_values, "fully_shard")
        for theirs, ranks in others:
            if extra := [name for name in theirs if name not in first]:
                raise ValueError(
                    f"{extra[0]!r} has values on rank {ranks[0]} but is on the meta device on rank "
                    f"{first_ranks[0]}, whose values all ranks take. Load the model on that rank."
                )
        return set(first)

    def share_buffers(self, mesh: DataParallel, with_values: set[str]) -> None:
        """Move buffers to the device. Persistent ones take the first rank's values."""
        for name, module, key in self._buffers:
            buffer = getattr(module, key)
            if buffer.is_meta and name in with_values:
                setattr(module, key, buffer := torch.empty_like(buffer, device=mesh.device))
            elif not buffer.is_meta and buffer.device != mesh.device:
                buffer.data = buffer.to(mesh.device)
            if name in with_values:
                mesh.share_buffer(buffer)

    def _persistent_buffers(self) -> list[tuple[str, torch.Tensor]]:
        return [(each.name, each.tensor) for each in self._buffers if each.is_persistent]


def _dtype_override(
    name: str, tensor: torch.Tensor, policy: MixedPrecisionPolicy
) -> torch.dtype | None:
    choose = getattr(policy, "param_dtype_override_fn", None)
    own = tensor.dtype
    chosen = choose(tensor) if choose else None
    if chosen is None or chosen is policy.param_dtype:
        return None
    if chosen is not own:
        raise ValueError(
            f"param_dtype_override_fn returned {chosen!r} for {name!r}. It must return "
            f"None, param_dtype ({policy.param_dtype}) or the parameter's own dtype ({own})."
        )
    return tensor.dtype


def _check_shardable(name: str, tensor: torch.Tensor) -> None:
    if is_sharded(tensor) or STANDS_FOR in vars(tensor):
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
    if has_hooks(local):
        check_hooks(name, local)
    elif compat.is_wrapper(local) or local.layout is not torch.strided or local.is_quantized:
        frozen = "" if tensor.requires_grad else ", list it in ignored_params"
        raise ValueError(
            f"Parameter {name!r} is a {type(local).__name__} whose values are not one dense "
            "array, which mfsdp cannot lay out. Give its class fsdp_pre_all_gather and "
            f"fsdp_post_all_gather{frozen}, or store its parts as separate plain parameters."
        )


def _check_model_parallel(name: str, tensor: torch.Tensor, mesh: DataParallel) -> None:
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
