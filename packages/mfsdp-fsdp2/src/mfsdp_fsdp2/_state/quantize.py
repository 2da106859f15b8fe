"""The `quantize` option of `fully_shard`."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass

import torch
from mfsdp_comm import BlockFormat
from mfsdp_layout import BlockAtomic, EvenChunks, Placement, RowAtomic, TensorAtomic
from torch.distributed.tensor import DTensor, Shard

from .. import _compat as compat
from .._integers import ceil_div
from .subclass import has_hooks


@dataclass(frozen=True)
class Quantize:
    """Gather matrices, and stacks of them, in a block format. Shards keep their precision.

    Args:
        format: `MXFP8()`, `MXFP8("columns")` or `BlockFP8()`.
        exclude: Names or shell patterns, within the sharded module, of weights to leave alone.
        hook: Called once for each weight as `hook(values, scales, compute_dtype)`, instead of
            dequantizing. It returns a tensor subclass that holds the two without copying them,
            and which the module then sees as its parameter.
    """

    format: BlockFormat
    _: KW_ONLY
    exclude: Collection[str] = ()
    hook: Callable[[torch.Tensor, torch.Tensor, torch.dtype], torch.Tensor] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.format, BlockFormat):
            raise ValueError(f"The format must be MXFP8() or BlockFP8(), not {self.format!r}.")
        if isinstance(self.exclude, str):
            raise ValueError(f"exclude takes several names: pass [{self.exclude!r}].")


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
