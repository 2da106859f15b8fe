"""Signals in the middle of a pass: the main weights are saved, and training goes on."""

import contextlib
import os
import signal
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import (
    BF16,
    Net,
    Twins,
    assert_same,
    batch,
    on_ranks,
    seeded,
    shard_blocks,
    square_loss,
    tiny_direct_sums,
)
from mfsdp_comm import CommunicationError, _collectives
from mfsdp_comm.testing import RankPool
from mfsdp_fsdp2 import MXFP8, _safetensors, fully_shard, save_safetensors
from mfsdp_fsdp2._state import cpu
from safetensors.torch import load_file
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict


def small():
    return Net(2)


def interrupt(*_, **__):
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(5)


def assert_exported(folder):
    found = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    torch.testing.assert_close(found, dict(seeded().state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"mp_policy": BF16}, {"quantize": MXFP8()}], ids=str)
@on_ranks()
def test_what_is_saved_after_ctrl_c_in_a_module(options, tmp_path):
    model, expected = shard_blocks(seeded(), **options), seeded().state_dict()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)
    square_loss(model, batch(), 0).backward()
    optimizer.step()
    model.blocks[1].up.register_forward_hook(interrupt)
    for save in ("optimizer", "state_dict", "export"):
        with pytest.raises(KeyboardInterrupt):
            model(batch())
        if save == "optimizer":
            assert list(get_optimizer_state_dict(model, optimizer)["state"]) == list(expected)
            continue
        if save == "export":
            save_safetensors(model, tmp_path)
        files = [load_file(each) for each in tmp_path.glob("*.safetensors")]
        found = {k: v for each in files for k, v in each.items()} or model.state_dict()
        for name, value in expected.items():
            assert_same(found[name], value, name, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["torch", "shm"])
def test_an_export_works_after_ctrl_c_has_broken_the_backend(backend, tmp_path):
    with RankPool(2) as pool:
        pool.run(export_after_a_broken_wait, backend, tmp_path)


def export_after_a_broken_wait(backend, folder):
    model = shard_blocks(seeded(), mp_policy=BF16, backend=backend)
    square_loss(model, batch(), 0).backward()
    if dist.get_rank() == 0:  # it waits in a gather that the other never joins
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            model(batch())
    save_safetensors(model, folder)
    assert_exported(folder)
    with pytest.raises(CommunicationError, match="KeyboardInterrupt"):
        model(batch())


def interrupt_a_direct_sum(folder):
    with tiny_direct_sums():
        model = shard_blocks(seeded(), backend="shm")
        # A rank may hear of its peer's interrupt before its own.
        stops = pytest.raises((KeyboardInterrupt, CommunicationError))
        with mock.patch.object(cpu, "_add_up", interrupt), stops:
            square_loss(model, batch(), 0).backward()
    save_safetensors(model, folder)
    assert_exported(folder)
    with pytest.raises(CommunicationError, match="KeyboardInterrupt"):
        model(batch())


def test_ctrl_c_in_a_direct_sum_counts_as_inside_the_backend(tmp_path):
    with RankPool(2) as pool:
        pool.run(interrupt_a_direct_sum, tmp_path)


def export_when_out_of_step(folder):
    model = shard_blocks(seeded(), backend="torch")
    square_loss(model, batch(), 0).backward()
    start = _collectives.all_gather

    def stop(*arguments):
        if dist.get_rank() == 1:
            start(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(_collectives, "all_gather", stop), pytest.raises(KeyboardInterrupt):
        model(batch())
    with pytest.raises(CommunicationError, match="a collective that only some ranks have issued"):
        save_safetensors(model, folder)


def test_an_export_on_a_group_that_is_out_of_step_raises_at_once(tmp_path):
    with RankPool(2) as pool:
        pool.run(export_when_out_of_step, tmp_path)


def export_twice(folder):
    model = shard_blocks(seeded())
    with (
        mock.patch.object(_safetensors.save, "save_file", interrupt),
        pytest.raises((KeyboardInterrupt, CommunicationError)) as caught,
    ):
        save_safetensors(model, folder)
    assert "KeyboardInterrupt" in repr(caught.value)
    save_safetensors(model, folder)
    assert_exported(folder)


def test_an_interrupted_export_can_be_repeated(tmp_path):
    with RankPool(2) as pool:
        pool.run(export_twice, tmp_path)


@pytest.mark.parametrize("strategy", ["zero3", "zero2", "zero1"])
@on_ranks()
def test_reset_iter_state_reunites_ranks_that_stopped_at_different_lines(strategy):
    twins = Twins(strategy=strategy).train(1)
    hook = interrupt if dist.get_rank() == 0 else lambda _: None
    handle = twins.model.head.weight.register_post_accumulate_grad_hook(hook)
    with contextlib.suppress(KeyboardInterrupt):
        square_loss(twins.model, batch(), 0).backward()
    handle.remove()
    twins.model.reset_iter_state()
    twins.zero_grad()
    twins.train(2)


@pytest.mark.parametrize("backend", ["torch", "shm"])
@on_ranks(1)
def test_a_lone_rank_goes_on_after_an_exception_on_return_from_any_c_call(backend):
    """That is where Python runs signal handlers, even in the middle of a line."""
    twins, seen = Twins(lambda: Net(1), backend=backend).train(2), set()

    def time_out(frame, event, _):
        place = (frame.f_code, frame.f_lasti)
        if event == "c_return" and "mfsdp_" in frame.f_code.co_filename and place not in seen:
            seen.add(place)
            raise TimeoutError

    while True:
        count = len(seen)
        try:
            sys.setprofile(time_out)
            square_loss(twins.model, batch(), 0).backward()
        except TimeoutError:
            pass
        finally:
            sys.setprofile(None)
        with torch.device("meta"):
            assert torch.empty(1).is_meta and torch.is_grad_enabled()
        twins.zero_grad()
        twins.backward()
        twins.assert_gradients()
        if len(seen) == count:
            break
    assert count > 100


class WithAuxiliaryLoss(nn.Linear):
    def forward(self, x):
        output = x @ self.weight
        self.auxiliary = 2 * self.bias.sum()
        return output


@on_ranks(1)
def test_a_gradient_that_arrived_before_any_hook_ran_is_dropped():
    model = fully_shard(WithAuxiliaryLoss(16, 16), reshard_after_forward=False)

    def loss():
        return model(batch()).sum() + model.auxiliary

    def stop(frame, *_):
        if frame.f_code.co_name == "gradient_arrived":
            raise KeyboardInterrupt

    first, second = loss(), loss()
    first.backward()
    with pytest.raises(KeyboardInterrupt):
        sys.settrace(stop)
        second.backward()
    model.zero_grad()
    loss().backward()
    assert model.bias.grad.to_local().tolist() == [2] * 16


@pytest.mark.parametrize("keep_vars", [False, True])
@on_ranks()
def test_a_signal_handler_may_save_at_any_line_and_return(keep_vars):
    twins = Twins(small, mp_policy=BF16).train(1)
    expected = twins.model.state_dict(keep_vars=keep_vars)
    seen = set()

    def save(frame, event, _):
        if "mfsdp_fsdp2" not in frame.f_code.co_filename:
            return None
        if (line := (frame.f_code, frame.f_lineno)) not in seen:
            seen.add(line)
            for name, value in twins.model.state_dict(keep_vars=keep_vars).items():
                assert value._local_tensor.data_ptr() == expected[name]._local_tensor.data_ptr()
                assert isinstance(value, nn.Parameter) == keep_vars
        return save

    def traced_loss(model, x, rank):
        sys.settrace(save if model is twins.model else None)
        return square_loss(model, x, rank)

    twins.backward(traced_loss)
    assert len(seen) > 300
    twins.step()


@on_ranks()
def test_an_exception_in_a_method_that_torch_has_wrapped():
    twins = Twins()
    block = twins.model.blocks[1]
    block.fail = lambda x: 1 / 0
    fsdp.register_fsdp_forward_method(block, "fail")
    twins.train(1)
    with pytest.raises(ZeroDivisionError):
        block.fail(batch())
    twins.train(2)


@on_ranks()
def test_ctrl_c_among_blocks_without_a_sharded_parent():
    def build():
        return nn.Sequential(*small().blocks)

    twins = Twins(build, lambda model: [fully_shard(block) for block in model]).train(1)
    hook = twins.model[1].up.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        twins.model(batch())
    hook.remove()
    twins.train(2)
