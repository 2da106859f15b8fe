"""The stand-ins' suites on real GPUs: `./nox -s nvidia`, `./nox -s amd`, or plain pytest.

One GPU is enough for all but MORI's own gathers. Without one they are skipped, unless
MFSDP_TEST_GPU names the vendor. If it says "simulated", the `torch` backend's tests are rehearsed
on the simulated GPU.
"""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import BF16
from mfsdp_comm.testing import RankError, RankPool, check_contract
from mfsdp_fsdp2 import summary
from torch.distributed.device_mesh import DeviceMesh
from vendor_suite import Trainer, check_registered_collectives, shard_stock, two_lane_net

SECONDS = 280  # MORI compiles its kernels on first use.
BACKENDS = {"nvidia": ("torch", "nccl"), "amd": ("torch", "rccl_sdma", "mori")}
MOST_RANKS = 4
SIMULATED = os.environ.get("MFSDP_TEST_GPU") == "simulated"
DEVICE, TRANSPORT = ("sim", "simcl") if SIMULATED else ("cuda", "nccl")
if SIMULATED:
    BACKENDS = {"nvidia": ("torch",)}


def cases(*combinations):
    return [pytest.param(*each, marks=getattr(pytest.mark, each[0])) for each in combinations]


every_backend = pytest.mark.parametrize(
    "vendor, name", cases(*[(vendor, name) for vendor in BACKENDS for name in BACKENDS[vendor]])
)


def count_gpus(vendor, least=1):
    build = torch.version.hip if vendor == "amd" else torch.version.cuda
    count = torch.get_device_module(DEVICE).device_count() if build or SIMULATED else 0
    if not count and os.environ.get("MFSDP_TEST_GPU") == vendor:
        pytest.fail(f"torch {torch.__version__} finds no {vendor.upper()} GPU.")
    if count < least:
        pytest.skip(f"Needs {least} {vendor.upper()} GPU(s), and there are {count}.")
    return min(count, MOST_RANKS)


def run(world_size, body, *arguments):
    """In new processes, because NCCL reads its environment once, and MORI starts once."""
    with RankPool(world_size, timeout=SECONDS) as pool:
        pool.run(on_a_gpu, body, *arguments)


def on_a_gpu(body, *arguments):
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("MORI_SOCKET_IFNAME", "lo")
    gpu = torch.get_device_module(DEVICE)
    gpu.set_device(dist.get_rank() % gpu.device_count())
    body(*arguments)
    gpu.synchronize()


@functools.cache
def nccl_group():
    return dist.new_group(backend=TRANSPORT)


def keep_the_contract(name):
    check_contract(name, group=nccl_group(), device=DEVICE)
    check_registered_collectives(name, nccl_group(), DEVICE)


def train(name, mesh):
    # The second model grows memory that is already registered.
    for options in ({}, {"mp_policy": BF16, "reshard_after_forward": False}):
        trainer = Trainer(name, mesh, two_lane_net, **options).train(3)
        assert summary(trainer.model).backend == name
        assert summary(trainer.model).registered == can_register(name, mesh)


def can_register(name, mesh):
    if name != "nccl":
        return name != "torch"
    try:
        return (
            mesh.get_group(mesh.ndim - 1)._get_backend(torch.device(DEVICE)).mem_allocator
            is not None
        )
    except RuntimeError:  # Some releases of torch have it only for GPUs with multicast.
        return False


def train_on_nccl(name):
    train(name, DeviceMesh.from_group(nccl_group(), DEVICE))


def train_stock(name):
    Trainer(name, DeviceMesh.from_group(nccl_group(), DEVICE), shard=shard_stock).train(3)


def train_on_gloo():
    train("torch", DeviceMesh.from_group(dist.group.WORLD, DEVICE))


def train_with_replicas(name):
    grid = torch.arange(4).view(2, 2)
    groups = [
        dist.new_subgroups_by_enumeration(rows.tolist(), backend=TRANSPORT)[0]
        for rows in (grid.T, grid)
    ]
    train(name, DeviceMesh.from_group(groups, DEVICE, grid, mesh_dim_names=("replicate", "shard")))


@every_backend
def test_keeps_the_contract(vendor, name):
    run(count_gpus(vendor), keep_the_contract, name)


@every_backend
def test_training_matches_an_unsharded_run(vendor, name):
    run(count_gpus(vendor), train_on_nccl, name)


@every_backend
def test_stock_fsdp2_trains_through_attach(vendor, name):
    run(count_gpus(vendor), train_stock, name)


@every_backend
def test_hsdp_matches_an_unsharded_run(vendor, name):
    ranks = count_gpus(vendor, least=4)
    if name != "mori":
        return run(ranks, train_with_replicas, name)
    # It takes a rank's place in the shard group for its GPU, so it cannot serve GPUs 2 and 3.
    with pytest.raises(RankError, match="HIP_VISIBLE_DEVICES"):
        run(ranks, train_with_replicas, name)


@pytest.mark.parametrize("vendor", cases(("nvidia",), ("amd",)))
def test_two_ranks_can_share_one_gpu(vendor):
    """NCCL refuses that, so gloo moves the data. Shards, slots and streams are the real ones."""
    count_gpus(vendor)
    run(2, train_on_gloo)
