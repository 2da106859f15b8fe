"""Gradients that travel in 16 bits, and reductions that go on behind the computation."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from device_harness import DEVICE, device_mesh, on_devices
from device_training import no_host_wait, train_unwatched, twins_on_device
from fsdp_harness import BF16, Net, forget_slots, spy, square_loss
from mfsdp_comm import shared_backend
from mfsdp_fsdp2 import CPUOffloadPolicy, fully_shard
from test_step_in_backward import train_in_hooks
from torch import nn


class Dot(nn.Module):
    """Its gradient is its input."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(64, 8))

    def forward(self, x):
        return (self.weight * x).sum()


def reduced(values):
    """The mean over ranks of the sum of `values`, and the dtypes that ranks sent."""
    model = fully_shard(Dot(), mesh=device_mesh(), mp_policy=BF16)
    backend = shared_backend(None, device_mesh().get_group(), device=DEVICE)
    with pytest.MonkeyPatch.context() as patch:
        calls = [spy(patch, backend, each) for each in ("all_to_all", "reduce_scatter")]
        for count, value in enumerate(values, 1):
            model.set_requires_gradient_sync(count == len(values))
            model(torch.full((64, 8), value, device=DEVICE)).backward()
    sent = [arguments[1].dtype for each in calls for arguments, _, _ in each]
    return model.weight.grad.full_tensor().unique().item(), sent


@on_devices(4)
def test_bf16_gradients_travel_as_they_are_and_are_summed_in_fp32():
    mine = 2.0 ** (-7 * dist.get_rank())  # a sum in bf16 would lose the last two
    assert reduced([mine]) == ((1 + 2**-7 + 2**-14 + 2**-21) / 4, [torch.bfloat16])


@on_devices(4)
def test_a_sum_of_microbatches_travels_in_fp32():
    assert reduced([1.0, 2.0**-12]) == (1 + 2**-12, [torch.float32])


@pytest.mark.parametrize("last_syncs", [False, True])
@on_devices(2)
def test_ranks_that_summed_different_numbers_of_gradients_choose_one_collective(last_syncs):
    def skipping(model, x, rank):
        return model(x, [0, 2, 3] if rank == 0 else None).float().square().mean()

    twins = twins_on_device(strategy="zero1", mp_policy=BF16)
    twins.backward()
    if last_syncs:  # The weights stay gathered, and rank 0 starts with no gradient for block 1.
        twins.assert_gradients()
        twins.zero_grad()
    twins.backward(skipping)
    if last_syncs:
        twins.model.set_requires_gradient_sync(True)
        twins.backward()
    twins.step()


@on_devices(4)
def test_the_all_to_all_can_be_turned_off():
    forget_slots(group=device_mesh().get_group())
    with mock.patch.dict(os.environ, MFSDP_ALL_TO_ALL="off"):
        assert reduced([3.0]) == (3, [torch.float32])
    forget_slots(group=device_mesh().get_group())


@pytest.mark.parametrize("spread", [False, True])
@on_devices(4)
def test_replicas_accumulate_and_step_in_hooks(spread):
    options = {"mesh": device_mesh(2, 2), "spread_optimizer": spread}
    twins = train_unwatched(twins_on_device(mp_policy=BF16, **options).train(1))
    for all_reduces in (False, True, True):
        twins.model.set_requires_all_reduce(all_reduces)
        twins.backward()
    twins.step()
    train_in_hooks(twins_on_device(**options))


@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=str)
@on_devices(4)
def test_offloaded_gradients_accumulate_and_step_in_hooks(shape):
    options = {"mesh": device_mesh(*shape), "offload_policy": CPUOffloadPolicy()}
    twins = twins_on_device(mp_policy=BF16, **options)
    for _ in range(2):
        twins.backward()
        twins.backward()
        twins.step()
    train_in_hooks(twins_on_device(**options))


@on_devices(2)
def test_offloaded_gradients_keep_a_penalty_that_autograd_adds_meanwhile():
    def penalized(model, x, _):
        penalty = sum(each.square().sum() for each in model.parameters())
        if model is twins.model:
            penalty = penalty.full_tensor()
        return penalty.to(DEVICE) + model(x).square().mean()

    twins = twins_on_device(offload_policy=CPUOffloadPolicy())
    for _ in range(2):
        twins.backward(penalized)
        twins.backward(penalized)
        twins.step()


@on_devices(2)
def test_under_offload_the_host_waits_for_no_unit_during_backward():
    twins = twins_on_device(lambda: Net(6), offload_policy=CPUOffloadPolicy()).train(2)
    guard = contextlib.ExitStack()
    first, last = twins.model.blocks[0].norm, twins.model.head
    last.register_full_backward_pre_hook(lambda *_: guard.enter_context(no_host_wait()))
    first.register_full_backward_hook(lambda *_: guard.close())
    twins.backward(square_loss)
    twins.step()
