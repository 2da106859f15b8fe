"""Models on streams of the user's own, and what happens when one of the engine's waits goes."""

import contextlib
from unittest import mock

import pytest
import torch
from device_harness import DEVICE, DevicePool, gpu, on_devices
from device_training import train_unwatched, twins_on_device
from fsdp_harness import Net, assert_same, square_loss
from mfsdp_comm import TorchBackend
from mfsdp_fsdp2 import _compat as compat
from mfsdp_fsdp2 import summary
from mfsdp_fsdp2._device import streams
from mfsdp_fsdp2._device.timing import DeviceWaits

DELAY = 5_000_000  # cycles: on a real GPU, time enough for a missing wait to show


@contextlib.contextmanager
def forked(stream):
    stream.wait_stream(gpu.current_stream())
    with gpu.stream(stream):
        yield


def slow_down(model):
    for block in model.blocks:
        block.up.register_forward_pre_hook(lambda *_: gpu._sleep(DELAY))


class SlabBackend(TorchBackend):
    """Its slots are fixed, and start inside an allocation, as those of `nccl` do."""

    def _allocate(self, nbytes, header):
        return super()._allocate(nbytes + 512, header)[512:]


@pytest.mark.parametrize("backend", [None, SlabBackend])
@pytest.mark.parametrize("first", ["teacher", "student"])
@pytest.mark.parametrize("options", [{}, {"reshard_after_forward": False}], ids=str)
@on_devices(2)
def test_a_teacher_on_a_side_stream_keeps_its_weights(options, first, backend):
    student = twins_on_device(backend=backend).train(1)
    teacher = twins_on_device(backend=backend, **options).train(2)
    side, targets = gpu.Stream(), []
    slow_down(teacher.model if first == "teacher" else student.model)

    def distil(model, x, rank):
        if model is student.plain:
            return (model(x) - teacher.plain(x).detach()).square().mean()
        side.wait_stream(gpu.current_stream())
        output = model(x) if first == "student" else None
        with gpu.stream(side), torch.no_grad():
            targets.append(teacher.model(x))
        output = model(x) if output is None else output
        gpu.current_stream().wait_stream(side)
        return (output - targets[-1]).square().mean()

    train_unwatched(student, 3, distil)


@pytest.mark.parametrize("strategy", ["zero3", "zero2"])
@on_devices(2)
def test_one_model_evaluates_on_two_streams_at_once(strategy):
    twins = twins_on_device(strategy=strategy).train(1)
    slow_down(twins.model)
    x, outputs = twins.batch(0), []
    for stream in (gpu.Stream(), gpu.Stream()):
        with forked(stream), torch.no_grad():
            outputs.append(twins.model(x))
    gpu.synchronize()
    for output in outputs:
        assert_same(output, twins.plain(x))


class Towers(Net):
    def __init__(self, unshards):
        super().__init__(4)
        self.side, self.unshards = gpu.Stream(), unshards

    def forward(self, x):
        x = self.first(x)
        if self.unshards and hasattr(self.blocks[0], "unshard"):
            self.blocks[0].unshard()  # on the main stream
        with forked(self.side):
            x.record_stream(self.side)
            left = self.blocks[0](x) if self.unshards else self.blocks[1](self.blocks[0](x))
        right = self.blocks[3](self.blocks[2](self.blocks[1](x) if self.unshards else x))
        gpu.current_stream().wait_stream(self.side)
        left.record_stream(gpu.current_stream())
        return self.head(left * right)


@pytest.mark.parametrize(
    "strategy, unshards", [("zero3", False), ("zero3", True), ("zero1", False)]
)
@on_devices(2)
def test_units_of_one_model_train_on_different_streams(strategy, unshards):
    twins = twins_on_device(lambda: Towers(unshards), strategy=strategy)
    slow_down(twins.model)
    train_unwatched(twins.train(1))


@on_devices(2)
def test_record_stream_keeps_a_weight_for_a_reader_on_another_stream():
    twins, side, copies = twins_on_device().train(1), gpu.Stream(), []

    def copy_slowly(module, _):
        with forked(side):
            gpu._sleep(DELAY)
            copies.append(module.weight.detach().clone())
        module.weight.record_stream(side)

    twins.model.blocks[0].up.register_forward_pre_hook(copy_slowly)
    with torch.no_grad():
        twins.model(twins.batch(0))
    gpu.synchronize()
    assert_same(copies[0], twins.plain.blocks[0].up.weight)


@pytest.mark.parametrize("as_on_torch_2_11", [False, True])
@on_devices(2)
def test_record_stream_accepts_a_view_of_a_weight_inside_a_slab(as_on_torch_2_11):
    can_swap = compat.storage._CAN_SWAP_POINTERS and not as_on_torch_2_11
    with mock.patch.object(compat.storage, "_CAN_SWAP_POINTERS", can_swap):
        twins, side = twins_on_device(backend=SlabBackend), gpu.Stream()
        layer = twins.model.blocks[0].up
        layer.register_forward_pre_hook(lambda *_: layer.weight.t().record_stream(side))
        twins.train(1)


def no_wait(self):
    pass


REMOVED = {
    "side streams do not wait for compute": ("torch.sim.Stream.wait_stream", lambda *_: None),
    "compute does not wait for gathers": (f"{streams.__name__}.InFlight.wait", no_wait),
    "compute does not wait for reductions": (f"{streams.__name__}.InFlight.wait_readable", no_wait),
    "nothing waits for NCCL's stream": ("mfsdp_comm.TorchBackend._wait", lambda *_: None),
}


def train_without(removed):
    twins = twins_on_device().train(1)
    with mock.patch(*REMOVED[removed]):
        train_unwatched(twins)


@pytest.mark.simulated
@pytest.mark.parametrize("removed", REMOVED)
def test_removing_a_wait_is_noticed(removed):
    for outcome in DevicePool(2).run_each(train_without, removed):
        assert "races with" in str(outcome)


@pytest.mark.simulated
@on_devices(2)
def test_summary_counts_the_time_that_compute_stands_still():
    import simulated_gpu

    twins = twins_on_device().train(1)
    x = twins.batch(0)

    def step(latency):
        before = summary(twins.model).wait_seconds
        with mock.patch.object(simulated_gpu.cost, "latency", latency):
            cost = simulated_gpu.measure(lambda: square_loss(twins.model, x, 0).backward())
        return summary(twins.model).wait_seconds - before, cost

    (quick, _), (slow, cost) = step(0), step(1)
    assert quick < 0.01
    assert slow == pytest.approx(cost["seconds"], abs=0.01)
    assert slow == pytest.approx(cost["collectives"], abs=0.01)


@pytest.mark.simulated
@on_devices(2)
def test_until_the_total_is_read_a_sample_of_the_waits_stands_for_all():
    import simulated_gpu

    waits, count = DeviceWaits(torch.device(DEVICE)), 8000
    with mock.patch.object(gpu, "Event", wraps=gpu.Event) as events:
        cost = simulated_gpu.measure(
            lambda: [waits.time(lambda: gpu._sleep(DELAY)) for _ in range(count)]
        )
    assert events.call_count < count / 4
    total = waits.seconds()
    assert total == pytest.approx(cost["seconds"], rel=0.1)
    waits.time(lambda: gpu._sleep(DELAY))
    assert waits.seconds() - total == pytest.approx(cost["seconds"] / count, rel=0.05)
