"""The ranks of one mesh, sharing the orthogonalization of the matrices on it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from mfsdp_comm.control import Control
from torch.distributed.device_mesh import DeviceMesh

from .. import _compat as compat
from .._tensor import Sharding
from ._muon_bucket import Bucket, Steps
from ._muon_exchange import Exchange, make_header
from ._muon_plan import Box, Matrix, numel, plan_buckets


class Team:
    """Serves one list of shardings. A matrix's key is its place in that list."""

    def __init__(self, shardings: Sequence[Sharding]) -> None:
        mesh = shardings[0].mesh
        self._device = torch.device(mesh.device_type)
        self._group = _group_of(mesh)
        self._matrices = _describe_matrices(shardings, self._group)
        self._is_cut = any(matrix.is_cut for matrix in self._matrices)
        self._keys: list[int] = []
        self._buckets: list[Bucket] = []

    def run(self, steps: Steps) -> None:
        """Update the matrices in `steps`. Collective, unless every matrix is whole somewhere."""
        if self._is_cut:
            _run_pipelined(self._plan(list(steps)), steps, self._device)
        else:
            for step in steps.values():
                step.run_alone(self._device)

    def _plan(self, keys: list[int]) -> list[Bucket]:
        if keys != self._keys:
            matrices = {key: self._matrices[key] for key in keys if self._matrices[key].boxes}
            layout = [(key, matrix.shape, matrix.boxes) for key, matrix in matrices.items()]
            header = make_header(layout, self._device)
            self._keys = keys
            self._buckets = [
                Bucket(owners, self._matrices, header, self._group)
                for owners in plan_buckets(matrices, self._group.size())
            ]
        return self._buckets


def _run_pipelined(buckets: list[Bucket], steps: Steps, device: torch.device) -> None:
    """While one bucket is orthogonalized, the next arrives and the one before goes back."""
    arrivals = (each.send_directions(steps) if each.communicates else None for each in buckets)
    upcoming = next(arrivals, None)
    returning = None
    for bucket in buckets:
        arriving, upcoming = upcoming, next(arrivals, None)
        # Matrices that are already with their owners hide this bucket's own two exchanges.
        for key in bucket.at_home[::2]:
            steps[key].run_alone(device)
        earlier = returning
        returning = None if arriving is None else bucket.send_updates(steps, arriving.finish())
        for key in bucket.at_home[1::2]:
            steps[key].run_alone(device)
        _apply(earlier, steps)
    _apply(returning, steps)


def _apply(updates: Exchange | None, steps: Steps) -> None:
    if updates is not None:
        for (_, key), update in updates.finish().items():
            steps[key].apply(update)


def _describe_matrices(shardings: Sequence[Sharding], group: dist.ProcessGroup) -> list[Matrix]:
    """Every rank's box of every matrix. Collective on a mesh of several dimensions."""
    mesh = shardings[0].mesh
    if mesh.ndim == 1:
        coordinates: list[tuple[int, ...]] = [(rank,) for rank in range(group.size())]
        boxes = [[_box_at(each, rank) for each in shardings] for rank in range(group.size())]
    else:
        coordinates, boxes = _ask_ranks(shardings, group)
    replicas = functools.cache(functools.partial(_replicas, coordinates))
    return [
        Matrix(
            tuple(sharding.shape),
            {rank: theirs[key] for rank, theirs in enumerate(boxes) if numel(theirs[key])},
            replicas(sharding.cut_mesh_dims),
        )
        for key, sharding in enumerate(shardings)
    ]


def _box_at(sharding: Sharding, position: int) -> Box:
    box = [range(size) for size in sharding.shape]
    for cut in sharding.cuts:
        box[cut.dim] = range(*cut.bounds[position : position + 2])
    return tuple(box)


def _ask_ranks(
    shardings: Sequence[Sharding], group: dist.ProcessGroup
) -> tuple[list[tuple[int, ...]], list[list[Box]]]:
    """Tensor-parallel ranks plan their own layouts, so no rank can work out another's rows."""
    control, tag = Control.of(group), "setting up Muon"
    shapes = [(f"Muon's matrix {at}", str(tuple(each.shape))) for at, each in enumerate(shardings)]
    control.agree(shapes, tag, "Give Muon the same parameters in the same order.")
    bounds = [[(side.start, side.stop) for side in each.box] for each in shardings]
    answers = control.gather([shardings[0].mesh.get_coordinate() or (), bounds], tag)
    by_rank = {rank: answer for answer, ranks in answers for rank in ranks}
    in_order = [by_rank[rank] for rank in dist.get_process_group_ranks(group)]
    return (
        [tuple(coordinate) for coordinate, _ in in_order],
        [[tuple(itertools.starmap(range, box)) for box in boxes] for _, boxes in in_order],
    )


def _replicas(
    coordinates: Sequence[tuple[int, ...]], cut_dims: tuple[int, ...]
) -> list[tuple[int, ...]]:
    return [tuple(at for dim, at in enumerate(each) if dim not in cut_dims) for each in coordinates]


def _group_of(mesh: DeviceMesh) -> dist.ProcessGroup:
    if mesh.ndim == 1:
        return mesh.get_group(0)
    if mesh.size() == dist.get_world_size() and dist.group.WORLD is not None:
        return dist.group.WORLD
    return _new_group(mesh.get_group(0), tuple(sorted(mesh.mesh.flatten().tolist())))


_new_group = functools.cache(compat.new_subgroup)
