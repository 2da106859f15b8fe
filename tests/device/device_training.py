"""Sharded models on the device, beside their unsharded oracle."""

import contextlib

import torch
from device_harness import DEVICE, IS_SIMULATED, device_mesh, gpu
from fsdp_harness import Twins, square_loss

if IS_SIMULATED:
    import simulated_gpu


def twins_on_device(*args, kind=Twins, **options):
    return kind(*args, device=DEVICE, **{"mesh": device_mesh(), **options})


@contextlib.contextmanager
def no_host_wait():
    """CUDA's own check misses waits for events, so the simulated GPU counts them all."""
    before = simulated_gpu.native.host_waits() if IS_SIMULATED else 0
    gpu.set_sync_debug_mode("error")
    try:
        yield
    finally:
        gpu.set_sync_debug_mode("default")
    assert not IS_SIMULATED or simulated_gpu.native.host_waits() == before


def train_unwatched(twins, steps=3, loss=square_loss, guard=no_host_wait):
    """Compares only at the end, since each comparison waits for the device and so hides races."""
    seeds = range(100, 100 + steps * twins.size, twins.size)
    batches = [[twins.batch(seed + rank) for rank in range(twins.size)] for seed in seeds]
    losses = []
    with guard():
        for each in batches:
            losses.append(loss(twins.model, each[twins.rank], twins.rank))
            losses[-1].backward()
            twins.optimizer.step()
            twins.optimizer.zero_grad()
    for actual, each in zip(losses, batches, strict=True):
        expected = step_plain(twins, each, loss, step=lambda optimizer: optimizer.step())
        torch.testing.assert_close(actual, expected, **twins.tolerance)
    twins.assert_weights()
    return twins


def step_unseen(optimizer):
    """Without torch's hooks: any step that the engine sees makes it gather all weights again."""
    type(optimizer).step.__wrapped__(optimizer)


def step_plain(twins, batches, loss=square_loss, step=step_unseen):
    """One step of the oracle on every rank's batch. Returns this rank's loss."""
    losses = [twins.run_plain(loss, x, rank) for rank, x in enumerate(batches)]
    sum(losses).backward()
    step(twins.plain_optimizer)
    twins.plain_optimizer.zero_grad()
    return losses[twins.rank].detach()
