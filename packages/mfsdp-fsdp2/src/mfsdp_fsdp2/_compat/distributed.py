"""Device meshes and process groups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

_C: Any = torch._C


def join_meshes(outer: DeviceMesh, inner: DeviceMesh) -> DeviceMesh:
    return DeviceMesh._concatenate([outer, inner])


def update_unpickled_mesh(mesh: DeviceMesh) -> None:
    """Torch 2.15 added an attribute that older files lack, and cannot compare meshes without it."""
    vars(mesh).setdefault("_preserve_rank_order", False)


def flatten_mesh(mesh: DeviceMesh, names: tuple[str, ...]) -> DeviceMesh:
    return mesh[names]._flatten("_".join(names))


def new_subgroup(parent: dist.ProcessGroup, ranks: Sequence[int]) -> dist.ProcessGroup:
    """A process group that only its own ranks need to create."""
    world: Any = dist.group.WORLD
    # While the world is bound to a device, torch splits its communicator, which takes every rank.
    device, world.bound_device_id = world.bound_device_id, None
    try:
        group: dist.ProcessGroup = dist.new_group(
            list(ranks),
            backend=dist.get_backend(parent),
            use_local_synchronization=True,
            device_id=device,
        )
    finally:
        world.bound_device_id = device
    return group


def init_fake_process_group(world_size: int) -> None:
    """Be the first of `world_size` ranks whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # registers the backend

    dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())


def default_device_type() -> str:
    return str(_C._get_accelerator().type)
