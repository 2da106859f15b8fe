"""A step captured in a CUDA graph trains as an unsharded run does."""

import functools

import pytest
import torch
from device_harness import DEVICE, device_mesh, gpu, on_devices
from device_training import step_plain, step_unseen, train_unwatched, twins_on_device
from fsdp_harness import BF16, Net, assert_same, square_loss
from mfsdp_fsdp2 import MXFP8, CPUOffloadPolicy
from test_device_streams import SlabBackend
from test_quantized_gather import QuantizedTwins

OPTIONS = {
    "zero3": {},
    "zero2": {"strategy": "zero2"},
    "zero1": {"strategy": "zero1"},
    "bf16": {"mp_policy": BF16},
    "fixed slots": {"backend": SlabBackend},
}


def capture(work):
    graph = gpu.CUDAGraph()
    with gpu.graph(graph):
        result = work()
    return graph, result


def warmed_up(*args, **options):
    side = gpu.Stream()
    side.wait_stream(gpu.current_stream())
    with gpu.stream(side):
        twins = twins_on_device(*args, **options).train(2)
    gpu.current_stream().wait_stream(side)
    return twins


class Captured:
    """Forward and backward, with or without the optimizer."""

    def __init__(self, twins, with_optimizer=True):
        self.twins, self._with_optimizer = twins, with_optimizer
        self._x, self._seed = twins.batch(0), 500
        self._graph, self._loss = capture(self._step)

    def _step(self):
        loss = square_loss(self.twins.model, self._x, 0)
        loss.backward()
        if self._with_optimizer:
            self.twins.optimizer.step()
            self.twins.optimizer.zero_grad()
        return loss.detach()

    def train(self, steps=3):
        twins = self.twins
        for _ in range(steps):
            self._seed += twins.size
            batches = [twins.batch(self._seed + rank) for rank in range(twins.size)]
            if isinstance(twins, QuantizedTwins):
                twins.masters = {n: p.full_tensor() for n, p in twins.model.state_dict().items()}
            self._x.copy_(batches[twins.rank])
            self._graph.replay()
            if not self._with_optimizer:
                twins.optimizer.step()
            assert_same(self._loss, step_plain(twins, batches), "loss", **twins.tolerance)
        twins.assert_weights()
        return self


@pytest.mark.parametrize("with_optimizer", [True, False])
@pytest.mark.parametrize("name", OPTIONS)
@on_devices(2)
def test_replays_train_and_eager_evaluations_see_their_weights(name, with_optimizer):
    twins = warmed_up(lambda: Net(3), **OPTIONS[name])
    twins.evaluate()  # so that the capture finds weights that are gathered and current
    captured = Captured(twins, with_optimizer)
    for _ in range(2):
        captured.train(2)
        twins.evaluate()


@pytest.mark.parametrize("name", ["hsdp", "smaller mesh after forward"])
@on_devices(4)
def test_on_two_axes(name):
    options = {"mesh": device_mesh(2, 2)} if name == "hsdp" else {"reshard_after_forward": 2}
    twins = warmed_up(lambda: Net(2), **options)
    twins.evaluate()
    Captured(twins).train(2)


@on_devices(2)
def test_each_replay_quantizes_again():
    twins = warmed_up(MXFP8(), kind=QuantizedTwins)
    with torch.no_grad():
        twins.model(twins.batch(0))
    captured = Captured(twins).train(2)
    twins.model.to(DEVICE)  # The next forward sets the model up again, with new caches.
    with torch.no_grad():
        twins.model(twins.batch(0))
    captured.train(1)


@on_devices(2)
def test_gathers_in_the_current_stream():
    twins = warmed_up(lambda: Net(2))
    twins.model.set_unshard_in_current_stream(True)
    Captured(twins).train(2)


@on_devices(2)
def test_eager_steps_may_follow_replays():
    twins = warmed_up(lambda: Net(2), strategy="zero2")
    captured = Captured(twins)
    for _ in range(2):
        train_unwatched(captured.train(1).twins, 1)


@on_devices(2)
def test_a_captured_evaluation_may_replay_between_a_forward_and_its_backward():
    twins = warmed_up(lambda: Net(4))
    x = twins.batch(0)
    with torch.no_grad():
        graph, _ = capture(lambda: twins.model(x, [1, 0]))

    def loss(model, x, rank):
        value = square_loss(model, x, rank)
        if model is twins.model:
            graph.replay()
        return value

    twins.train(1, loss)


@on_devices(2)
def test_a_captured_optimizer_alone_reaches_weights_that_stay_gathered():
    twins = warmed_up(lambda: Net(2), strategy="zero2")
    twins.backward()
    graph, _ = capture(twins.optimizer.step)
    for _ in range(2):
        twins.evaluate()
        graph.replay()
        step_unseen(twins.plain_optimizer)
    twins.evaluate()


@on_devices(2)
def test_a_captured_optimizer_alone_gets_reduced_gradients():
    twins = warmed_up(lambda: Net(2), strategy="zero1")
    twins.backward()
    with pytest.raises(RuntimeError, match="not been reduced"):
        capture(twins.optimizer.step)
    twins.assert_gradients()
    graph, _ = capture(twins.optimizer.step)
    for _ in range(2):
        twins.zero_grad(set_to_none=False)
        twins.backward()
        graph.replay()
        step_unseen(twins.plain_optimizer)
    twins.assert_weights()


@on_devices(2)
def test_part_of_a_forward_cannot_be_captured():
    twins = warmed_up(lambda: Net(2))
    x, model = twins.batch(0), twins.model
    with (
        model.head.register_forward_pre_hook(lambda *_: capture(lambda: model.blocks[1](x))),
        pytest.raises(RuntimeError, match=r"'blocks\.1' apart from the forward"),
    ):
        model(x)
    twins.train(1)


@pytest.mark.parametrize("name", ["zero3", "fixed slots"])
@on_devices(2)
def test_replays_leave_another_models_weights_alone(name):
    other = twins_on_device(lambda: Net(3), **OPTIONS[name]).train(1)
    captured = Captured(warmed_up(lambda: Net(3), **OPTIONS[name]))
    other.model.unshard()
    for block in other.model.blocks:
        block.unshard()
    captured.train(1)
    for name, actual, expected in other.pairs():
        assert_same(actual, expected, name)


@pytest.mark.parametrize("strategy", ["zero3", "zero2"])
@pytest.mark.parametrize("blocks", [2, 5])
@on_devices(2)
def test_in_fixed_slots_each_weight_has_the_same_address_in_every_steady_step(blocks, strategy):
    options = {"strategy": strategy, "backend": SlabBackend}
    twins, steps = twins_on_device(lambda: Net(blocks), **options).train(1), []

    def note(module, *_):
        steps[-1].append(module.weight.data_ptr())

    for block in twins.model.blocks:
        block.up.register_forward_pre_hook(note)
        block.up.register_full_backward_pre_hook(note)
    for _ in range(3):
        steps.append([])
        twins.train(1)
    assert len(steps[0]) == 2 * blocks
    assert steps[0] == steps[1] == steps[2]


def cold():
    return twins_on_device(lambda: Net(1))


def with_unreduced_gradients():
    twins = warmed_up(lambda: Net(1), strategy="zero1")
    square_loss(twins.model, twins.batch(0), 0).backward()
    return twins


REFUSED = {
    "Run a few steps": cold,
    "offload": functools.partial(warmed_up, lambda: Net(1), offload_policy=CPUOffloadPolicy()),
    "not been reduced": with_unreduced_gradients,
}


@pytest.mark.parametrize("message", REFUSED)
@on_devices(2)
def test_what_a_graph_cannot_hold_is_refused(message):
    twins = REFUSED[message]()
    with pytest.raises(RuntimeError, match=message):
        Captured(twins)
    twins.zero_grad()
    twins.train(1)
