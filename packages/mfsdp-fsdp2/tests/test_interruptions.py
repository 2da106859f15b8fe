"""Signals in the middle of a pass: the main weights are saved, and training goes on."""

import os
import signal
import sys
import threading
import time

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
)
from mfsdp_comm import CommunicationError
from mfsdp_comm.testing import RankPool
from mfsdp_fsdp2 import MXFP8, fully_shard, save_safetensors
from safetensors.torch import load_file
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict


def small():
    return Net(2)


def interrupt(*_):
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(5)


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
    found = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    torch.testing.assert_close(found, dict(seeded().state_dict()), rtol=0, atol=0)
    with pytest.raises(CommunicationError, match="KeyboardInterrupt"):
        model(batch())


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
