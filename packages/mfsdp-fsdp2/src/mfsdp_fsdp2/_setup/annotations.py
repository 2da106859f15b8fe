"""Reads model parallelism from the `spmd_types` annotations that FSDP2 accepts on plain tensors."""

# mypy: disable-error-code="import-not-found, import-untyped"

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from .._device.mesh import DataParallel
from .._state.parameter import ModelParallel


def read_annotations(name: str, tensor: torch.Tensor, mesh: DataParallel) -> ModelParallel | None:
    """How a plain parameter is spread over the mesh of `dp_mesh_dims`, if it is annotated."""
    spmd = sys.modules.get("spmd_types")  # Nothing is annotated unless the user has imported it.
    if spmd is None or isinstance(tensor, DTensor):
        return None
    if not (types := dict(spmd.get_local_type(tensor))):
        return None
    if not mesh.holds_parameters:
        raise ValueError(
            f"Parameter {name!r} has spmd_types annotations. Give fully_shard the whole mesh that "
            "they refer to, and name its data-parallel dimensions with dp_mesh_dims."
        )
    from spmd_types._mesh_axis import flatten_axes
    from spmd_types.types import partition_spec_to_shard_types

    if (spec := spmd.get_partition_spec(tensor)) is not None:
        types.update(partition_spec_to_shard_types(spec))
    axes = [spmd.MeshAxis.of(group) for group in mesh.mesh.get_all_groups()]
    placements: list[Placement] = [Replicate()] * len(axes)
    partial_dims = []
    for dim, axis in enumerate(axes):
        if dim in mesh.all_dims or axis.size() == 1:
            continue
        kind = types.pop(axis, None)
        if isinstance(kind, spmd.Shard):
            placements[dim] = Shard(kind.dim % tensor.ndim)
        elif kind is spmd.R:  # Unlike with I, each rank gets only an addend of the gradient.
            partial_dims.append(dim)
        elif kind is not spmd.I:
            raise ValueError(_misannotated(name, kind, axis))
    data_parallel = flatten_axes(tuple(axes[dim] for dim in mesh.all_dims))
    for axis, kind in types.items():
        if kind is not spmd.R or not axis <= data_parallel:
            raise ValueError(_misannotated(name, kind, axis))
    return ModelParallel(mesh.mesh, tuple(placements), mesh.all_dims, True, tuple(partial_dims))


def _misannotated(name: str, kind: Any, axis: Any) -> str:
    return (
        f"Parameter {name!r} has the spmd_types annotation {kind} on {axis}. fully_shard needs R "
        "or none on data-parallel axes, R, I or S(dim) on the mesh's others, and none elsewhere."
    )
