"""Works out a `Sharding` from DTensor placements, ours or PyTorch's."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from .. import _compat as compat
from .sharding import EVEN_CURE, RowShard, Sharding


def sharding_in(placements: Sequence[Placement]) -> Sharding | None:
    """That of the tensor of ours which these placements come from; None if all are PyTorch's."""
    return next((each.sharding for each in placements if isinstance(each, RowShard)), None)


def sharding_for(mesh: DeviceMesh, placements: Sequence[Placement], shape: torch.Size) -> Sharding:
    """For a tensor that borrows the placements of one of ours."""
    known = sharding_in(placements)
    assert known is not None
    if mesh != known.mesh or tuple(placements) != known.placements or not known.has_rows_of(shape):
        raise ValueError(
            f"The placements of an mfsdp tensor name the rows of its own shape, "
            f"{tuple(known.shape)}, and hold only all together and on its mesh. They cannot "
            f"describe shape {tuple(shape)} as {tuple(placements)}. {EVEN_CURE}"
        )
    return Sharding(mesh, torch.Size(shape), known.cuts)


def sharding_from(mesh: DeviceMesh, placements: Sequence[Placement], shape: torch.Size) -> Sharding:
    """For a tensor of ours that torch.compile has taken apart."""
    if (known := sharding_in(placements)) is not None:
        # Placements from torch.compile's cache on disk carry the mesh of an earlier process.
        return known if known.mesh is mesh else Sharding(mesh, shape, known.cuts)
    sharding = stock_sharding(mesh, placements, shape)
    assert sharding is not None
    return sharding


def stock_sharding(
    mesh: DeviceMesh, placements: Sequence[Placement], shape: torch.Size
) -> Sharding | None:
    """What PyTorch's own placements mean; None if they are partial, or give a rank no one box."""
    order: list[tuple[int, int]] = []  # of the cuts, as (mesh dimension, tensor dimension)
    for mesh_dim, placement in reversed(list(enumerate(placements))):
        if type(placement) is Shard or type(placement) is compat.StridedShard:
            at, pieces, wanted = 0, 1, getattr(placement, "split_factor", 1)
            while pieces < wanted and at < len(order):
                pieces *= mesh.size(order[at][0]) if order[at][1] == placement.dim else 1
                at += 1
            if pieces != wanted:
                return None
            order.insert(at, (mesh_dim, placement.dim))
        elif type(placement) is not Replicate:
            return None
    sharding = Sharding(mesh, shape)
    for mesh_dim, dim in order:
        sharding = sharding.evenly_cut(mesh_dim, dim)
    return sharding


def sharding_of_stock(tensor: DTensor) -> Sharding | None:
    mesh = tensor.device_mesh
    return _cached_stock_sharding(mesh, tensor.placements, tensor.shape, id(mesh))


@functools.lru_cache(maxsize=4096)
def _cached_stock_sharding(
    mesh: DeviceMesh, placements: tuple[Placement, ...], shape: torch.Size, mesh_id: int
) -> Sharding | None:
    """Equal meshes may have different process groups, so the key has the mesh's identity."""
    return stock_sharding(mesh, placements, shape)
