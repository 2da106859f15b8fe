"""Device meshes and process groups."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

_C: Any = torch._C


def join_meshes(*meshes: DeviceMesh) -> DeviceMesh:
    return DeviceMesh._concatenate(list(meshes)) if len(meshes) > 1 else meshes[0]


def update_unpickled_mesh(mesh: DeviceMesh) -> None:
    """Torch 2.15 added an attribute that older files lack, and cannot compare meshes without it."""
    vars(mesh).setdefault("_preserve_rank_order", False)


def flatten_mesh(mesh: DeviceMesh, names: tuple[str, ...]) -> DeviceMesh:
    return mesh[names]._flatten("_".join(names))


def init_fake_process_group(world_size: int) -> None:
    """Be the first of `world_size` ranks whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # registers the backend

    dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())


def default_device_type() -> str:
    return str(_C._get_accelerator().type)
