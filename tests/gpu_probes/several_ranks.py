"""Two and four ranks, which share GPUs where there are too few."""

import os

import mfsdp_fsdp2
import mfsdp_reshard
from fsdp_harness import BF16
from mfsdp_comm.testing import HostileBackend, check_contract
from mfsdp_layout import BlockAtomic, TensorAtomic
from torch.distributed.device_mesh import init_device_mesh
from vendor_suite import check_registered_collectives, two_lane_net

from .machine import placing
from .rank import Skip
from .training import make_twins


def contract(rank):
    device = rank.join()
    check_contract("torch", device=device)
    check_registered_collectives("torch", device=device)
    return placing(rank)


def hsdp(rank):
    device = rank.join()
    mesh = two_replicas(rank)
    for options in ({}, {"mp_policy": BF16}, {"spread_optimizer": True}):
        make_twins(device, mesh=mesh, **options).train(2)
    return placing(rank)


def lanes(rank):
    """Unequal shards, and padding. New memory holds NaNs, which NCCL refuses to reduce."""
    os.environ["TORCH_NCCL_NAN_CHECK"] = "1"
    device = rank.join()
    make_twins(device, placement=TensorAtomic(), backend=HostileBackend).train(2)
    make_twins(device, build=two_lane_net, backend=HostileBackend).train(2)
    return placing(rank)


def attach(rank):
    twins = make_twins(rank.join(), "fsdp2")
    mfsdp_fsdp2.attach(twins.model, backend="torch")
    twins.train()
    return placing(rank)


def reshard(rank):
    if rank.on_gloo:
        raise Skip("Gloo cannot send GPU tensors from one rank to another.")
    twins = make_twins(rank.join()).train(1)
    moved = []
    for change in ({"placement": BlockAtomic(8)}, {"mesh": two_replicas(rank)}):
        moved.append(mfsdp_reshard.reshard(twins.model, twins.optimizer, **change).bytes_moved)
        twins.train(2)
    assert all(moved)
    return placing(rank) | {"bytes_moved": moved}


def stages(rank):
    """Of two pipeline stages, only the first makes a further process group."""
    device = rank.join()
    grid = init_device_mesh(device.type, (2, rank.size // 2), mesh_dim_names=("stage", "shard"))
    mesh = grid["shard"]
    twins = make_twins(device, mesh=mesh, group=mesh.get_group())
    if grid.get_local_rank("stage") == 0:
        twins.model.set_separate_reduce_scatter_group(True)
    twins.train(2)
    return placing(rank)


def two_replicas(rank):
    shape, names = (2, rank.size // 2), ("replicate", "shard")
    return init_device_mesh(rank.device_type, shape, mesh_dim_names=names)
