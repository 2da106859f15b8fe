"""FSDP2's own shards, and tensor subclasses, on the device path."""

import pytest
from device_harness import device_mesh, on_devices
from device_training import train_unwatched, twins_on_device
from fsdp_harness import BF16, Net, shard_blocks
from mfsdp_fsdp2 import CPUOffloadPolicy
from mfsdp_layout import EvenChunks
from subclass_weights import Doubled, with_weights

OPTIONS = {
    "zero3": {},
    "zero1": {"strategy": "zero1"},
    "bf16": {"mp_policy": BF16},
    "offload": {"offload_policy": CPUOffloadPolicy()},
}


def shard_evenly(model, **options):
    return shard_blocks(model, placement=EvenChunks(), **options)


def shard_subclasses(model, **options):
    return shard_blocks(with_weights(model, Doubled), **options)


def train(shard, name, mesh):
    twins = twins_on_device(lambda: Net(3), shard, mesh=mesh, **OPTIONS[name]).train(1)
    if name == "offload":  # whose optimizer runs on the host, and so waits for the device
        twins.train(2)
    else:
        train_unwatched(twins)


@pytest.mark.parametrize("shard", [shard_evenly, shard_subclasses])
@pytest.mark.parametrize("name", OPTIONS)
@on_devices(2)
def test_fsdp(name, shard):
    train(shard, name, device_mesh())


@pytest.mark.parametrize("shard", [shard_evenly, shard_subclasses])
@on_devices(4)
def test_hsdp(shard):
    train(shard, "bf16", device_mesh(2, 2))
