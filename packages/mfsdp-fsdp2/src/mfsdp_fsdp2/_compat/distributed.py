"""Device meshes and process groups."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import _disable_current_modes

_C: Any = torch._C
_UNPICKLED = "_mfsdp_unpickled"

# Newer releases of torch deprecate the second name.
all_gather_single: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def join_meshes(*meshes: DeviceMesh) -> DeviceMesh:
    return DeviceMesh._concatenate(list(meshes)) if len(meshes) > 1 else meshes[0]


def mark_unpickled(mesh: DeviceMesh) -> None:
    vars(mesh)[_UNPICKLED] = True
    # Torch 2.15 added an attribute that older files lack, and cannot compare meshes without it.
    vars(mesh).setdefault("_preserve_rank_order", False)


def is_unpickled(mesh: DeviceMesh) -> bool:
    return _UNPICKLED in vars(mesh)


def mark_unpickled_meshes() -> None:
    """From now on. Stock DTensors are unpickled without any code of ours."""
    original = getattr(DeviceMesh, "__setstate__", lambda mesh, state: mesh.__dict__.update(state))

    def set_state(mesh: DeviceMesh, state: dict[str, Any]) -> None:
        original(mesh, state)
        mark_unpickled(mesh)

    DeviceMesh.__setstate__ = set_state  # type: ignore[method-assign, assignment]


def saved_ranks(mesh: DeviceMesh) -> tuple[int | None, dict[tuple[int, ...], int]]:
    """The rank that pickled `mesh`, if it was a member, and that mesh's ranks by coordinate.

    For a slice of a larger mesh, `mesh.mesh` would give the slice that the reader is in.
    """
    _require_attributes(mesh, "_layout _rank_map")
    root = mesh._get_root_mesh()
    with _disable_current_modes():  # torch.compile may be tracing
        coordinate = root.get_coordinate()
        writer = None if coordinate is None else int(root.mesh[tuple(coordinate)])
        slices = mesh._layout.remap_to_tensor(mesh._rank_map).flatten(1).tolist()
    ranks = next((each for each in slices if writer in each), slices[0])
    return writer, dict(zip(itertools.product(*map(range, mesh.shape)), ranks, strict=True))


def _require_attributes(mesh: DeviceMesh, names: str) -> None:
    if missing := sorted(set(names.split()).difference(dir(mesh))):
        raise RuntimeError(
            f"mfsdp cannot tell whose rows this file holds, since its DeviceMesh has no "
            f"{missing[0]}. Upgrade mfsdp-fsdp2, or use torch.distributed.checkpoint."
        )


def flatten_mesh(mesh: DeviceMesh, names: tuple[str, ...]) -> DeviceMesh:
    return mesh[names]._flatten("_".join(names))


def init_fake_process_group(world_size: int) -> None:
    """Be the first of `world_size` ranks whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # registers the backend

    dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())


def job_store(prefix: str) -> Any:
    c10d: Any = dist.distributed_c10d
    return c10d.PrefixStore(prefix, c10d._get_default_store())


def default_device_type() -> str:
    return str(_C._get_accelerator().type)
