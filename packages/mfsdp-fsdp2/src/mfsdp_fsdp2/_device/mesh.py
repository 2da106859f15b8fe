"""The data-parallel axes of a device mesh, and their backends."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from mfsdp_comm import Backend, State, shared_backend
from mfsdp_comm.control import Control
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from .. import _compat as compat
from .._tensor import as_bytes, broadcast_first


@dataclass(frozen=True)
class DataParallel:
    """How one group is spread over ranks."""

    mesh: DeviceMesh
    device: torch.device
    # The shard axis, then the replicate axis; either may be absent. Outside the mesh, none.
    axes: tuple[Backend, ...]
    depth: int  # how many of the axes the main weights are sharded over
    shard_dims: tuple[int, ...]
    replicate_dims: tuple[int, ...]
    holds_parameters: bool  # parameters are already DTensors on `mesh` (dp_mesh_dims)

    @property
    def backend(self) -> Backend:
        """The backend that owns the slots."""
        if not self.axes:
            raise RuntimeError(
                f"Rank {dist.get_rank()} is not part of this model's mesh "
                f"({self.mesh.mesh.tolist()}), so it holds no weights. Run the model only on the "
                "mesh's ranks, or bring this one in with mfsdp_reshard.reshard."
            )
        return self.axes[0]

    @property
    def all_dims(self) -> tuple[int, ...]:
        return self.shard_dims + self.replicate_dims

    @property
    def cut_dims(self) -> tuple[int, ...]:
        return self.all_dims if self.depth == 2 else self.shard_dims

    @functools.cached_property
    def has_streams(self) -> bool:
        return self.device.type != "cpu"

    @functools.cached_property
    def size(self) -> int:
        return self.count(self.all_dims)

    def count(self, dims: tuple[int, ...]) -> int:
        return math.prod(self.mesh.size(dim) for dim in dims)

    @functools.cached_property
    def control(self) -> Control:
        """How the ranks of all axes agree."""
        return Control(*self.axes)

    @functools.cached_property
    def sharded_states(self) -> tuple[State, ...]:
        """The states of the main weights, on the axes that this rank has."""
        depth = self.depth
        return (State.SHARDED,) * depth + (State.REPLICATED,) * (len(self.axes) - depth)

    def states(self, on_both_axes: tuple[State, State]) -> tuple[State, ...]:
        """Of states for the shard and the replicate axis, those whose axis this mesh has."""
        if len(self.axes) == 1:
            return on_both_axes[:1] if self.shard_dims else on_both_axes[1:]
        return tuple(on_both_axes)

    def abort(self, reason: str) -> None:
        for axis in self.axes:
            axis.abort(reason)

    def take_first_rank(self, tensor: torch.Tensor, first_axis: int = 0) -> None:
        """Overwrite `tensor` with the first rank's values, along the axes from `first_axis`."""
        for axis in self.axes[first_axis:]:
            for inner in compat.inner_tensors(tensor):
                broadcast_first(inner, axis.group, self.device.type)

    def share_buffer(self, buffer: torch.Tensor) -> None:
        """Like `take_first_rank`, for a tensor that may be expanded, and is usually equal."""
        if type(buffer) is not torch.Tensor or buffer.layout is not torch.strided:
            return
        ours = buffer.clone(memory_format=torch.contiguous_format)
        theirs = ours.clone()
        self.take_first_rank(theirs)
        if not torch.equal(as_bytes(ours), as_bytes(theirs)):
            buffer.data = theirs

    def subgroup(self, size: int) -> Backend:
        """A backend for each run of `size` neighbours on the shard axis. Collective."""
        first = self.backend.rank // size * size
        ranks = self.backend.global_ranks[first : first + size]
        return _side_backend(self.backend, _new_group(self.backend.group, ranks))

    def second_backend(self) -> Backend:
        """Another backend for the shard axis, on a process group of its own. Collective."""
        group = _new_group(self.backend.group, self.backend.global_ranks)
        return _side_backend(self.backend, group)


def open_mesh(
    mesh: DeviceMesh,
    shard_dims: tuple[int, ...],
    replicate_dims: tuple[int, ...],
    *,
    backend: str | type[Backend] | None,
    spread: bool,
    holds_parameters: bool,
) -> DataParallel:
    if spread and not (shard_dims and replicate_dims):
        raise ValueError(
            "spread_optimizer=True spreads optimizer state over the replicas too, so it needs "
            f"a mesh with a replicate and a shard dimension, not {mesh}."
        )
    device, axes = _device_of(mesh), []
    if mesh.get_coordinate() is not None:
        first, *others = [_process_group(mesh, d) for d in (shard_dims, replicate_dims) if d]
        main = shared_backend(backend, first, device=device)
        axes = [main, *[_side_backend(main, group) for group in others]]
    depth = 2 if spread else int(bool(shard_dims))
    return DataParallel(
        mesh, device, tuple(axes), depth, shard_dims, replicate_dims, holds_parameters
    )


def split_dims(mesh: DeviceMesh, dp_mesh_dims: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shard and the replicate dimensions of `mesh`."""
    if dp_mesh_dims is None:
        if mesh.ndim > 2:
            raise ValueError(
                f"fully_shard takes a 1-D mesh, or a 2-D one of (replicate, shard), not {mesh}. "
                "Pass a slice of it, or name its data-parallel dimensions with dp_mesh_dims."
            )
        return ((0,), ()) if mesh.ndim == 1 else ((1,), (0,))
    names = mesh.mesh_dim_names or ()
    for name in (*dp_mesh_dims.shard_names, *dp_mesh_dims.replicate_names):
        if name not in names:
            raise ValueError(f"dp_mesh_dims names {name!r}, but the mesh's dimensions are {names}.")
    return (
        tuple(map(names.index, dp_mesh_dims.shard_names)),
        tuple(map(names.index, dp_mesh_dims.replicate_names)),
    )


def default_mesh() -> DeviceMesh:
    if not dist.is_initialized():
        dist.init_process_group()
    return _world_mesh(dist.group.WORLD)


@functools.lru_cache(maxsize=1)
def _world_mesh(world: dist.ProcessGroup) -> DeviceMesh:
    return init_device_mesh(compat.default_device_type(), (world.size(),))


def _device_of(mesh: DeviceMesh) -> torch.device:
    if mesh.device_type == "cpu":
        return torch.device("cpu")
    index = torch.get_device_module(mesh.device_type).current_device()
    return torch.device(mesh.device_type, index)


def _process_group(mesh: DeviceMesh, dims: tuple[int, ...]) -> dist.ProcessGroup:
    if len(dims) == 1:
        axis, dim = mesh, dims[0]
    else:
        names = mesh.mesh_dim_names or ()
        axis, dim = compat.flatten_mesh(mesh, tuple(names[dim] for dim in dims)), 0
    group = axis.get_group(dim)
    ranks = axis.mesh.movedim(dim, -1)
    if not torch.equal(ranks, ranks.sort().values):
        raise ValueError(f"fully_shard needs ranks in ascending order along each axis of {mesh}.")
    return group


def _side_backend(main: Backend, group: dist.ProcessGroup) -> Backend:
    """The chosen backend serves the shard axis. Other groups may span hosts that it cannot."""
    side = shared_backend("torch" if main.name == "torch" else "auto", group, device=main.device)
    main.lend_memory(side)  # Its collectives run in place, in the main backend's slots.
    return side


@functools.cache
def _new_group(parent: dist.ProcessGroup, ranks: tuple[int, ...]) -> dist.ProcessGroup:
    return compat.new_subgroup(parent, ranks)
