"""Checks that a tensor from one rank's `torch.save` is used only where its rows belong.

An unpickled mesh keeps its writer's coordinate, and the names of its writer's process groups.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .. import _compat as compat

_SECONDS_FOR_PEERS = 5.0
_CURE = (
    "A torch.save of sharded tensors holds only its writer's rows. Save a file on every rank and "
    "load each on the same rank and mesh, or use torch.distributed.checkpoint or "
    "save_safetensors, which load anywhere."
)


class Origin:
    """Who wrote a tensor that is cut over these dimensions of an unpickled mesh."""

    def __init__(self, mesh: DeviceMesh, cut_mesh_dims: Sequence[int]) -> None:
        self._mesh = mesh
        self._writer, self._ranks = compat.saved_ranks(mesh)
        self._coordinate = mesh.get_coordinate()
        uncut = [dim for dim in range(mesh.ndim) if dim not in cut_mesh_dims]
        self._is_agreed = False
        self._groups: dict[int, list[int]] = {}  # the writer's, by mesh dimension
        self._least_world_size = max(self._ranks.values()) + 1
        # The ranks that hold the same piece as the writer. None if it was outside the mesh.
        self.holders = None if self._coordinate is None else frozenset(self._along(uncut))

    def is_here(self) -> bool:
        if not dist.is_initialized() or dist.get_world_size() < self._least_world_size:
            return False
        if self.holders is None:
            return dist.get_rank() not in self._ranks.values()
        return dist.get_rank() in self.holders

    def check_rows(self) -> None:
        if not self.is_here():
            raise RuntimeError(self._refusal())

    def check_with_peers(self, mesh: DeviceMesh) -> None:
        """Like `check_rows`, but all the ranks that load onto `mesh` raise if one does."""
        if not self._is_agreed:
            if refusal := _share(None if self.is_here() else self._refusal(), mesh):
                raise RuntimeError(refusal)
            self._is_agreed = True

    def _refusal(self) -> str:
        writer = "a rank outside" if self._writer is None else f"rank {self._writer} of"
        reader = "a process with no process group"
        if dist.is_initialized():
            reader = f"rank {dist.get_rank()} of {dist.get_world_size()}"
        return (
            f"This sharded tensor was saved by {writer} a mesh of shape {self._mesh.shape}, and "
            f"does not hold the rows of {reader}. {_CURE}"
        )

    def check_group(self, mesh_dim: int) -> None:
        """Groups are found by name, and in another job that name may stand for other ranks."""
        if mesh_dim not in self._groups:
            self._groups[mesh_dim] = sorted(self._along([mesh_dim]))
        wanted = self._groups[mesh_dim]
        try:
            found = sorted(dist.get_process_group_ranks(self._mesh.get_group(mesh_dim)))
        except (RuntimeError, KeyError):
            found = []
        if found != wanted:
            raise RuntimeError(
                f"This sharded tensor was saved on a mesh of shape {self._mesh.shape}, whose "
                f"process group of {len(wanted)} ranks this job does not have, so its rows cannot "
                f"be brought together. {_CURE}"
            )

    def _along(self, mesh_dims: Sequence[int]) -> list[int]:
        """The ranks whose coordinates differ from the writer's only in these dimensions."""
        fixed = [pair for pair in enumerate(self._coordinate or ()) if pair[0] not in mesh_dims]
        return [
            rank
            for coordinate, rank in self._ranks.items()
            if all(coordinate[dim] == index for dim, index in fixed)
        ]


def check_loaded(value: object, parameter: object) -> None:
    """Refuse a DTensor, ours or stock, that came from the file of a rank with other rows."""
    if isinstance(value, DTensor) and compat.is_unpickled(value.device_mesh):
        cut = tuple(dim for dim, each in enumerate(value.placements) if not each.is_replicate())
        origin = origin_of(value.device_mesh, cut)
        if origin and isinstance(parameter, DTensor) and dist.is_initialized():
            origin.check_with_peers(parameter.device_mesh)
        elif origin:
            origin.check_rows()


def _share(refusal: str | None, mesh: DeviceMesh) -> str | None:
    """This rank's refusal, or else that of a peer which loads at about the same time.

    It is no collective, because ranks may take turns to load. One that hears nothing goes on:
    its own rows are right.
    """
    if mesh.get_coordinate() is None or mesh.size() == 1:
        return refusal
    ranks = tuple(mesh.mesh.flatten().tolist())
    store = compat.job_store(f"mfsdp/loads/{hash(ranks)}")
    load = store.add(f"by/{dist.get_rank()}", 1)
    if refusal:
        store.set(f"{load}/verdict", refusal)
        return refusal
    if store.add(f"{load}/accepted", 1) == len(ranks):
        store.set(f"{load}/verdict", "")
    deadline = time.monotonic() + _SECONDS_FOR_PEERS
    while not store.check([f"{load}/verdict"]):  # `wait` would log its timeout as an error
        if time.monotonic() > deadline:
            return None
        time.sleep(0.02)
    return str(store.get(f"{load}/verdict"), "utf-8")


def origin_of(mesh: DeviceMesh, cut_mesh_dims: tuple[int, ...]) -> Origin | None:
    """None for a mesh that this process built, and for a tensor that every rank holds in full."""
    if not (cut_mesh_dims and compat.is_unpickled(mesh)):
        return None
    return _cached_origin(mesh, cut_mesh_dims, id(mesh))


@functools.lru_cache(maxsize=64)
def _cached_origin(mesh: DeviceMesh, cut_mesh_dims: tuple[int, ...], mesh_id: int) -> Origin:
    """All ranks' meshes are equal, so the key has the mesh's identity."""
    return Origin(mesh, cut_mesh_dims)
