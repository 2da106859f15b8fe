"""Ctrl-C and threads on the device, where autograd runs backward on a thread of its own."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from device_harness import DEVICE, device_ranks, gpu, on_devices
from device_training import twins_on_device
from fsdp_harness import Net, Twins, square_loss
from interrupting import moments, sweep
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint


def a_step(twins):
    def action(tracer):
        tracer.follow_into_backward(square_loss(twins.model, twins.batch(0), 0)).backward()

    return action


@pytest.mark.simulated  # only the race detector shows what an interrupt left in flight
def test_ctrl_c_at_each_line_that_a_cpu_never_runs():
    device_ranks(1).run(sweep_the_device_path, timeout=280)


def sweep_the_device_path():
    on_cpu = Twins(lambda: Net(2), mesh=DeviceMesh.from_group(dist.group.WORLD, "cpu"))
    moments(a_step(on_cpu.train(2)), seen := set())
    # Their lines are the same, but each has work in flight on another stream here.
    seen = {line for line in seen if not line[0].endswith(("slots.py", "gradient.py"))}
    twins, stream = twins_on_device(lambda: Net(2)), gpu.current_stream()
    assert {"streams.py", "ordering.py", "gradient.py"} <= sweep(twins, a_step(twins), seen)
    assert gpu.current_stream() == stream


def start(pool, action, *arguments):
    device = gpu.current_device()

    def on_this_device():
        gpu.set_device(device)
        return action(*arguments)

    return pool.submit(on_this_device)


@on_devices(2)
def test_one_model_evaluates_while_another_trains():
    meshes = [DeviceMesh.from_group(dist.new_group(), DEVICE) for _ in range(2)]
    teacher, student = (twins_on_device(mesh=mesh).train(1) for mesh in meshes)

    def evaluate():
        for _ in range(5):
            teacher.evaluate()

    with ThreadPoolExecutor(2) as pool:
        for running in [start(pool, evaluate), start(pool, student.train, 5)]:
            running.result(60)


@pytest.mark.parametrize("hook", ["register_forward_hook", "register_full_backward_hook"])
@on_devices(2)
def test_a_second_thread_on_one_group_is_refused(hook):
    twins, refusals = twins_on_device().train(1), []

    def intrude(*_):
        with ThreadPoolExecutor(1) as pool:
            refusals.append(start(pool, twins.evaluate).exception(60))

    handle = getattr(twins.model.blocks[2].up, hook)(intrude)
    twins.train(1)
    handle.remove()
    assert ["Another thread" in str(each) for each in refusals] == [True]
    twins.train(1)


class CheckpointedOnTheHost(Net):
    def forward(self, x):
        def block(x):
            return self.blocks[0](x).cpu()

        return self.head(checkpoint(block, self.first(x), use_reentrant=True).to(DEVICE))


@on_devices(2)
def test_a_backward_nested_on_the_cpus_thread_is_no_second_thread():
    twins_on_device(lambda: CheckpointedOnTheHost(1)).train(2)
