"""What the engine holds on a device, by the allocator's own count."""

import gc

import pytest
import torch
from device_harness import gpu, on_devices
from device_training import train_unwatched, twins_on_device
from fsdp_harness import BF16, Block, Net, square_loss
from mfsdp_comm import TorchBackend
from mfsdp_fsdp2 import MXFP8, release_memory, summary
from test_device_graphs import Captured, warmed_up
from test_memory_controls import with_budget
from test_step_in_backward import step_in_hooks, train_in_hooks

BLOCKS, HIDDEN = 6, 2048
BLOCK_BYTES = 4 * sum(each.numel() for each in Block(HIDDEN).parameters())


def wide():
    return Net(BLOCKS, lambda: Block(HIDDEN))


def allocated():
    gc.collect()
    gpu.synchronize()
    return torch.accelerator.memory_allocated()


def peak_of_a_step(twins):
    """Above what was allocated before it, with cleared gradients freed."""
    x = twins.batch(0)
    release_memory(twins.model)
    before = allocated()
    torch.accelerator.reset_peak_memory_stats()
    square_loss(twins.model, x, 0).backward()
    twins.optimizer.zero_grad()
    return torch.accelerator.max_memory_allocated() - before


@on_devices(2)
def test_between_steps_no_buffer_has_memory():
    twins = train_unwatched(twins_on_device(wide).train(1))
    assert summary(twins.model).buffer_bytes == 0


@pytest.mark.parametrize("options", [{}, {"strategy": "zero2"}, {"quantize": MXFP8()}], ids=str)
@on_devices(2)
def test_release_memory_leaves_only_the_shards(options):
    twins = twins_on_device(wide, mp_policy=BF16, **options)
    x, shards = twins.batch(0), allocated()
    for _ in range(2):
        square_loss(twins.model, x, 0).backward()
        twins.optimizer.zero_grad()
        assert allocated() > shards + BLOCK_BYTES
        release_memory(twins.model)
        assert allocated() <= shards + 4096  # libraries may keep a few scalars


class Registered(TorchBackend):
    needs_own_memory = True

    def step_finished(self):
        self.register()


@on_devices(2)
def test_registered_buffers_outlast_release_memory():
    twins, addresses = twins_on_device(backend=Registered).train(1), []
    layer = twins.model.blocks[1].up
    layer.register_forward_pre_hook(lambda *_: addresses.append(layer.weight.data_ptr()))
    held = summary(twins.train(1).model).buffer_bytes
    release_memory(twins.model)
    assert summary(twins.model).buffer_bytes == held > 0
    twins.train(1)
    assert addresses[0] == addresses[1]


@on_devices(2)
def test_release_memory_refuses_a_captured_model():
    captured = Captured(warmed_up())
    with pytest.raises(RuntimeError, match="CUDA graph has captured"):
        release_memory(captured.twins.model)
    captured.train()


@on_devices(2)
def test_the_peak_rises_by_no_more_than_the_budget():
    peaks = {}
    for budget in (0, BLOCK_BYTES // 2, 5 * BLOCK_BYTES // 2, 7 * BLOCK_BYTES, 9 * BLOCK_BYTES):
        twins = twins_on_device(wide, with_budget, budget=budget)
        peaks[budget] = peak_of_a_step(train_unwatched(twins.train(1)))
        assert peaks[budget] <= peaks[0] + budget
    assert peaks[7 * BLOCK_BYTES] > peaks[0]


@on_devices(2)
def test_a_step_in_hooks_trains_and_lowers_the_peak():
    train_in_hooks(twins_on_device())
    plain, hooked = (twins_on_device(lambda: Net(12, lambda: Block(HIDDEN))) for _ in range(2))
    step_in_hooks(hooked.model)
    peak_of_a_step(hooked)  # makes the optimizers' state
    shard = BLOCK_BYTES // plain.size
    assert peak_of_a_step(hooked) < peak_of_a_step(plain) - 5 * shard
