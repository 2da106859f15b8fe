"""`save` copies on a side stream through pinned memory, and nothing overtakes that copy."""

import os
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from device_harness import DEVICE, DevicePool, gpu, on_devices
from device_training import no_host_wait, train_unwatched, twins_on_device
from fsdp_harness import square_loss
from mfsdp_reshard import Snapshots
from mfsdp_reshard._snapshots.peers import Peers
from mfsdp_reshard._snapshots.staging import Staging
from torch.utils._python_dispatch import TorchDispatchMode

DELAY = 200_000_000  # cycles: on a real GPU, time enough for a missing wait to show


def open_in(root, **options):
    node = os.environ["MFSDP_NODE"] = f"node{dist.get_rank()}"
    return Snapshots(root / node, **options)


def state_of(twins, **more):
    return {"model": twins.model, "optimizer": twins.optimizer, **more}


class SlowCopies(TorchDispatchMode):
    """Notes each copy to the host, and delays the first."""

    def __init__(self):
        super().__init__()
        self.copies = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.copy_.default and args[0].is_cpu and not args[1].is_cpu:
            if not self.copies:
                gpu._sleep(DELAY)
            is_async = args[0].is_pinned() and args[2:] == (True,)
            self.copies.append((torch.accelerator.current_stream(), is_async))
        return operator(*args, **(kwargs or {}))


def save_and_train_on(root, overlap):
    """The background stays away from the device until the next step has been issued."""
    twins, counter = twins_on_device().train(2), torch.ones(3, device=DEVICE)
    snapshots, x = open_in(root, overlap=overlap), twins.batch(0)
    issued, finish = threading.Event(), Staging.finish
    with mock.patch.object(Staging, "finish", lambda self: issued.wait(30) and finish(self)):
        try:
            with SlowCopies() as watched:
                snapshots.save(2, state_of(twins, counter=counter))
            counter += 1
            square_loss(twins.model, x, twins.rank).backward()
            twins.optimizer.step()
            twins.optimizer.zero_grad()
        finally:
            issued.set()
        snapshots.wait()
    return twins, watched.copies


@pytest.mark.parametrize("overlap", [False, True])
@on_devices(2)
def test_the_next_step_does_not_reach_the_snapshot(tmp_path, overlap):
    old, copies = save_and_train_on(tmp_path, overlap)
    assert copies
    assert all(is_async for _, is_async in copies)
    assert torch.accelerator.current_stream() not in [stream for stream, _ in copies]

    new, counter = twins_on_device(), torch.zeros(3, device=DEVICE)
    new.plain, new.plain_optimizer = old.plain, old.plain_optimizer
    assert open_in(tmp_path).restore(state_of(new, counter=counter)) == 2
    assert counter.tolist() == [1, 1, 1]
    new.assert_weights()
    train_unwatched(new.train(1), 2)


def _without_the_wait(root, overlap):
    with mock.patch.object(Staging, "_order_after_copies"):
        save_and_train_on(root, overlap)


def _without_the_hook(root):
    with mock.patch("mfsdp_reshard._snapshots.staging.register_optimizer_step_pre_hook"):
        save_and_train_on(root, overlap=True)


@pytest.mark.simulated
@pytest.mark.parametrize("fault", [(_without_the_wait, False), (_without_the_hook,)], ids=len)
def test_without_the_ordering_it_is_a_race(tmp_path, fault):
    (error,) = DevicePool(1).run_each(fault[0], tmp_path, *fault[1:])
    assert "simulated GPU:" in str(error) and "stream" in str(error)


@pytest.mark.simulated
@on_devices(2)
def test_save_does_not_wait_for_the_device(tmp_path):
    twins, snapshots = twins_on_device().train(2), open_in(tmp_path)
    for step in range(3):
        with mock.patch.object(Peers, "run_in_background") as held, no_host_wait():
            snapshots.save(step, state_of(twins))
        _, background_work = held.call_args.args
        background_work()
    assert snapshots.restore(state_of(twins)) == 2
    twins.assert_weights()
