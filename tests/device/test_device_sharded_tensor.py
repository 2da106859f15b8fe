"""What gathering, clipping and initializing sharded tensors cost on the device."""

import sys
from unittest import mock

import pytest
import torch
from device_harness import DEVICE, device_mesh, gpu, on_devices
from fsdp_harness import Net, assert_same, seeded
from mfsdp_fsdp2 import CPUOffloadPolicy, OffloadPolicy, fully_shard
from mfsdp_fsdp2._tensor import collectives
from torch import nn
from torch.distributed import fsdp

ROWS, COLUMNS = 250, 128
NBYTES = ROWS * COLUMNS * 4


def extra_cost(step):
    """As `simulated_gpu.measure`, with the peak counted from what was allocated before."""
    before = torch.accelerator.memory_allocated()
    cost = sys.modules["simulated_gpu"].measure(step)
    return cost | {"peak_bytes": cost["peak_bytes"] - before}


def matrices(count, device="cpu"):
    return nn.ParameterList(torch.randn(ROWS, COLUMNS, device=device) for _ in range(count))


@pytest.mark.simulated
@pytest.mark.parametrize("broadcasts, count", [(4, 4), (0, 1)])
@on_devices(4)
def test_full_tensor_needs_no_memory_but_its_result(broadcasts, count):
    (plain,) = seeded(lambda: matrices(1))
    (ours,) = fully_shard(seeded(lambda: matrices(1)), mesh=device_mesh())
    with mock.patch.object(collectives, "_MOST_BROADCASTS", broadcasts):
        assert_same(ours, plain)
        cost = extra_cost(ours.full_tensor)
    assert (cost["collectives"], cost["host_waits"]) == (count, 0)
    assert NBYTES <= cost["peak_bytes"] < 1.01 * NBYTES


@pytest.mark.simulated
@on_devices(4)
def test_clipping_launches_no_more_than_under_fsdp2():
    def cost_under(shard):
        parameters = list(shard(Net(), mesh=device_mesh()).parameters())
        for each in parameters:
            each.grad = torch.ones_like(each)
        return extra_cost(lambda: nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True))

    ours, theirs = cost_under(fully_shard), cost_under(fsdp.fully_shard)
    assert (ours["collectives"], ours["host_waits"]) == (1, 0)
    assert ours["kernels"] <= theirs["kernels"]


def blank_matrices(offload_policy):
    model = fully_shard(matrices(6, "meta"), mesh=device_mesh(), offload_policy=offload_policy)
    return model.to_empty(device=DEVICE if type(offload_policy) is OffloadPolicy else "cpu")


def initialize(model, **options):
    torch.manual_seed(1)
    for each in model:
        nn.init.normal_(each, **options)


@pytest.mark.parametrize("policy", [OffloadPolicy(), CPUOffloadPolicy()], ids=str)
@on_devices(4)
def test_random_fills_are_the_devices_and_hold_one_tensor_at_a_time(policy):
    model, plain = blank_matrices(policy), matrices(6, DEVICE)
    gpu.synchronize()
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    initialize(model)
    assert NBYTES <= torch.accelerator.max_memory_allocated() - before < 2.01 * NBYTES
    initialize(plain)
    for ours, theirs in zip(model, plain, strict=True):
        assert_same(ours, theirs, rtol=0, atol=0)

    noises = [seeded(lambda each=each: torch.randn_like(each[0])) for each in (model, plain)]
    assert noises[0].device == model[0].device
    assert_same(*noises, rtol=0, atol=0)


@on_devices()
def test_a_cpu_generator_still_draws_on_the_cpu_under_offload():
    model, plain = blank_matrices(CPUOffloadPolicy()), matrices(6)
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    for each in model, plain:
        initialize(each, generator=torch.default_generator)
    assert torch.accelerator.max_memory_allocated() == before
    for ours, theirs in zip(model, plain, strict=True):
        assert_same(ours, theirs, rtol=0, atol=0)
