"""Models on different process groups run in different threads. On one group, the second raises."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch.distributed as dist
from fsdp_harness import (
    BF16,
    Block,
    Twins,
    assert_same_rows,
    batch,
    on_ranks,
    seeded,
    sgd,
    shard_blocks,
    square_loss,
)
from mfsdp_comm import QuantizedDBuffer
from mfsdp_fsdp2 import MXFP8, fully_shard, load_safetensors, save_safetensors
from torch import nn
from torch.distributed.device_mesh import DeviceMesh


def new_mesh():
    return DeviceMesh.from_group(dist.new_group(), "cpu")


def twins_on_a_new_group(**options):
    return Twins(mesh=new_mesh(), **options)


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
def test_a_root_on_its_own_group_still_shares_its_blocks_group():
    def shard(model):
        for block in model.blocks:
            fully_shard(block)
        fully_shard(model, mesh=new_mesh())

    twins, other = Twins(shard=shard).train(1), Twins(shard=shard).train(1)

    def intrude():
        with pytest.raises(RuntimeError, match="Another thread"):
            other.evaluate()

    during("forward", twins, intrude)


@pytest.mark.parametrize("phase", ["forward", "backward"])
@on_ranks()
def test_a_second_thread_may_not_save_load_or_shard(phase, tmp_path):
    twins = Twins().train(1)
    save_safetensors(twins.model, tmp_path)

    def try_each():
        for use in (save_safetensors, load_safetensors, lambda *_: fully_shard(Block())):
            with pytest.raises(RuntimeError, match="Another thread"):
                use(twins.model, tmp_path)

    during(phase, twins, try_each)


@on_ranks(1)
def test_a_second_thread_may_not_run_a_model_that_is_being_saved(tmp_path):
    twins, refusals = Twins().train(1), []

    def intrude(*_):
        with ThreadPoolExecutor(1) as pool:
            refusals.append(pool.submit(twins.evaluate).exception(60))
            refusals.append(pool.submit(save_safetensors, twins.model, tmp_path).exception(60))

    handle = twins.model.register_state_dict_pre_hook(intrude)
    save_safetensors(twins.model, tmp_path)
    handle.remove()
    assert ["Another thread" in str(each) for each in refusals] == [True, True]
    in_another_thread(twins.evaluate)


@on_ranks()
def test_models_that_were_saved_together_still_run_in_different_threads(tmp_path):
    first, second = twins_on_a_new_group(), twins_on_a_new_group()
    save_safetensors(nn.ModuleDict({"first": first.model, "second": second.model}), tmp_path)
    during("forward", first, second.evaluate)


@on_ranks()
def test_a_backward_on_another_thread_quantizes_nothing_again():
    model = shard_blocks(seeded(), quantize=MXFP8())
    model.blocks[0].up.weight.to_local()
    sgd(model.parameters()).step()
    with pytest.MonkeyPatch.context() as patch:
        counted = mock.create_autospec(
            QuantizedDBuffer.quantize_, side_effect=QuantizedDBuffer.quantize_
        )
        patch.setattr(QuantizedDBuffer, "quantize_", counted)
        loss = square_loss(model, batch(), 0)
        in_forward = counted.call_count
        in_another_thread(loss.backward)
    assert counted.call_count == in_forward > 0


@on_ranks()
def test_a_step_in_one_thread_makes_no_other_thread_gather():
    twins, plain = twins_on_a_new_group(strategy="zero2").train(1), seeded()
    twins.evaluate()
    if dist.get_rank() == 0:
        in_another_thread(sgd(plain.parameters()).step)
    for _ in range(2 - dist.get_rank()):
        twins.evaluate()
