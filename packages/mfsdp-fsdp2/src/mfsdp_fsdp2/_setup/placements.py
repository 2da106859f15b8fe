"""Chooses each parameter's placement, from the user's wish and what its format allows."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Mapping

import torch
from mfsdp_comm import BlockFormat
from mfsdp_layout import BlockAtomic, EvenChunks, Placement, RowAtomic, TensorAtomic
from torch.distributed.tensor import DTensor, Shard

from .. import _compat as compat
from .._device.mesh import DataParallel
from .._integers import ceil_div
from .._state.quantize import Quantize
from .._state.subclass import has_hooks

PLACEMENT_VARIABLE = "MFSDP_PLACEMENT"
PLACEMENT_NAMES = ("rows", "even")  # its values


def placements_by_name(
    placement: Placement | Mapping[str, Placement] | None, names: list[str]
) -> dict[str, Placement]:
    if placement is None or isinstance(placement, Placement):
        return dict.fromkeys(names, placement) if placement else {}
    if not isinstance(placement, Mapping) or not all(
        isinstance(each, Placement) for each in placement.values()
    ):
        raise ValueError(
            "placement must be RowAtomic(), BlockAtomic(n), TensorAtomic() or EvenChunks() from "
            f"mfsdp_layout, or a dictionary of those by parameter name, not {placement!r}."
        )
    if unknown := [name for name in placement if name not in names]:
        raise ValueError(
            f"placement names {unknown[0]!r}, but this call manages only {names[:20]}."
        )
    return dict(placement)


def default_placement() -> Placement | None:
    """For the parameters that the `placement` argument leaves out."""
    name = os.environ.get(PLACEMENT_VARIABLE) or "rows"
    if name not in PLACEMENT_NAMES:
        raise ValueError(f"{PLACEMENT_VARIABLE} is {name!r}. Set it to 'rows' or 'even'.")
    return EvenChunks() if name == "even" else None


def subclass_placement(name: str, named: Placement | None, mesh: DataParallel) -> Placement:
    subject = f"Parameter {name!r} has all-gather hooks, which assume"
    if named not in (None, EvenChunks()):
        raise ValueError(f"{subject} EvenChunks(), not {named}. Leave it out of placement.")
    if mesh.depth != 1 or not mesh.axes:
        raise ValueError(
            f"{subject} one shard axis that includes this rank. Give its module a mesh with one, "
            "and no spread_optimizer."
        )
    return EvenChunks()


def quantized_names(quantize: Quantize, tensors: dict[str, torch.Tensor]) -> set[str]:
    excluded: set[str] = set()
    for pattern in quantize.exclude:
        if not (matches := [name for name in tensors if fnmatch.fnmatchcase(name, pattern)]):
            raise ValueError(f"exclude={pattern!r} matches none of {list(tensors)}.")
        excluded.update(matches)
    return {
        name
        for name, tensor in tensors.items()
        if name not in excluded
        and tensor.ndim in (2, 3)
        and tensor.is_floating_point()
        and tensor.itemsize > 1
        and not has_hooks(compat.local_part(tensor))
    }


def quantized_placement(
    format: BlockFormat,
    name: str,
    tensor: torch.Tensor,
    dim: int,
    wanted: Placement | None,
    ranks: int,
) -> Placement:
    """The placement that keeps blocks whole. One that the user asked for must do so too."""
    steps = (1,) * (tensor.ndim - 2) + format.block
    if dim != 0:
        raise ValueError(f"{name!r} is quantized, so it can be sharded only on dimension 0.")
    if isinstance(tensor, DTensor):
        _check_tensor_parallel(format, name, tensor, steps)
    if wanted is None:
        return BlockAtomic(steps[0]) if steps[0] > 1 else RowAtomic()
    rows = wanted.block_size if isinstance(wanted, BlockAtomic) else 1
    if isinstance(wanted, EvenChunks):
        rows = ceil_div(len(compat.local_part(tensor)), ranks) if ranks > 1 else steps[0]
    if not isinstance(wanted, TensorAtomic) and rows % steps[0]:
        raise ValueError(
            f"{wanted} would cut the blocks of {name!r}, which in {format} are {steps[0]} rows "
            f"high. Leave out the placement and MFSDP_PLACEMENT, or use a multiple of "
            f"BlockAtomic({steps[0]})."
        )
    return wanted


def _check_tensor_parallel(
    format: BlockFormat, name: str, tensor: DTensor, steps: tuple[int, ...]
) -> None:
    sizes = list(tensor.shape)
    for mesh_dim, placement in enumerate(tensor.placements):
        if isinstance(placement, Shard):
            dim = placement.dim
            sizes[dim] = ceil_div(sizes[dim], tensor.device_mesh.size(mesh_dim))
            if sizes[dim] % steps[dim]:
                raise ValueError(
                    f"Tensor parallelism cuts {name!r} into pieces of {sizes[dim]} along dimension "
                    f"{dim}, through {format}'s blocks of {steps[dim]}. Exclude it."
                )
