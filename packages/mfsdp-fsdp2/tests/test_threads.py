"""Models on different process groups run in different threads. On one group, the second raises."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import BF16, Twins, assert_same_rows, batch, on_ranks, spy, square_loss
from mfsdp_comm import shared_backend
from torch.distributed.device_mesh import DeviceMesh


def twins_on_a_new_group(**options):
    return Twins(mesh=DeviceMesh.from_group(dist.new_group(), "cpu"), **options)


def in_another_thread(action):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(action).result(60)


def during(phase, twins, action):
    """Runs one step, and `action` in another thread while a block is at work."""

    def hook(*_):
        in_another_thread(action)

    layer = twins.model.blocks[2].up
    register = (
        layer.register_forward_hook if phase == "forward" else layer.register_full_backward_hook
    )
    handle = register(hook)
    twins.backward()
    handle.remove()
    twins.step()


@pytest.mark.parametrize("phase", ["forward", "backward"])
@on_ranks()
def test_another_model_is_used_in_the_middle_of_a_pass(phase):
    first, second = twins_on_a_new_group(), twins_on_a_new_group()
    for action in (second.evaluate, second.assert_weights, second.train):
        during(phase, first, action)


@pytest.mark.parametrize("backend", ["torch", "shm"])
@on_ranks()
def test_two_models_train_at_once(backend):
    both = [twins_on_a_new_group(backend=backend, strategy=each) for each in ("zero2", "zero3")]
    with ThreadPoolExecutor(2) as pool:
        for running in [pool.submit(twins.train, 10) for twins in both]:
            running.result(60)


@pytest.mark.parametrize("phase", ["forward", "backward"])
@on_ranks()
def test_a_second_thread_on_one_group_is_refused_and_disturbs_nothing(phase):
    twins, other = Twins().train(1), Twins().train(1)
    waiting = square_loss(other.model, batch(), 0)
    uses = [twins.evaluate, twins.model.reshard, other.evaluate, waiting.backward]

    def try_each():
        for use in uses:
            with pytest.raises(RuntimeError, match=r"Another thread .* its own process group"):
                use()

    during(phase, twins, try_each)
    twins.train(1)
    in_another_thread(other.train)


@pytest.mark.parametrize("phase", ["forward", "backward"])
@on_ranks()
def test_a_second_thread_reads_the_main_weights(phase):
    twins = Twins(mp_policy=BF16)
    expected = twins.plain.state_dict()

    def read():
        for name, value in twins.model.state_dict().items():
            assert_same_rows(value, expected[name], name, rtol=0, atol=0)

    during(phase, twins, read)


@on_ranks()
def test_threads_may_take_turns():
    def loss(model, x, rank):
        return in_another_thread(lambda: square_loss(model, x, rank))

    Twins().train(2, loss)


@on_ranks()
def test_a_step_regathers_only_the_weights_that_its_optimizer_holds():
    twins, other = Twins(strategy="zero2").train(1), Twins()
    twins.evaluate()
    other.train(1)
    with pytest.MonkeyPatch.context() as patch:
        gathers = spy(patch, shared_backend(), "all_gather")
        twins.evaluate()
    assert not gathers


class RawSGD(torch.optim.Optimizer):
    """Like a fused kernel, it moves no version counter."""

    def __init__(self, parameters):
        self.arrays = [each.detach().numpy() for each in parameters]
        super().__init__(parameters, {})

    def step(self):
        for array in self.arrays:
            array *= 0.5


@on_ranks()
def test_a_step_on_local_tensors_reaches_the_next_forward():
    twins = Twins(strategy="zero2")
    with torch.no_grad():
        ours = RawSGD([each.to_local() for each in twins.model.parameters()])
    twins.evaluate()
    ours.step(), RawSGD(list(twins.plain.parameters())).step()
    twins.evaluate()
