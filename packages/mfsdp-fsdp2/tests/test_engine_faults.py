"""Ranks that disagree, diverge or die are named on every surviving rank."""

import os
import re
import time

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import (
    BF16,
    Net,
    Twins,
    batch,
    mesh_2d,
    on_ranks,
    seeded,
    sgd,
    shard_blocks,
    square_loss,
)
from mfsdp_comm import CommunicationError, TorchBackend
from mfsdp_comm.testing import RankDied, RankPool, ranks
from mfsdp_fsdp2 import fully_shard
from torch import nn


class ComparingLate(TorchBackend):
    """Compares the order of operations as on GPUs: only at the end of a backward."""

    name = "torch, comparing late"
    compare_before_issue = False


def pair(first=(4, 8), dtype=torch.float32, names="ab", trains=True):
    module = nn.Module()
    for name in names:
        values = torch.zeros(first if name == "a" else 3, dtype=dtype)
        module.register_parameter(name, nn.Parameter(values, trains))
    return module


DISAGREEMENTS = {
    "shape": ({"first": (8, 4)}, {}, r"'a': rank 0 .*\(4, 8\), rank 2 .*\(8, 4\)"),
    "dtype": ({"dtype": torch.float64}, {}, r"'a': rank 0 .*float32, rank 2 .*float64"),
    "order": ({"names": "ba"}, {}, r"rank 0 .*'a' where rank 2 has parameter 'b'"),
    "missing": ({"names": "a"}, {}, r"rank 0 .*'b' where rank 2 has nothing"),
    "frozen": ({"trains": False}, {}, r"'a': rank 0 .*=True, rank 2 .*=False"),
    "policy": ({}, {"mp_policy": BF16}, r"mp_policy of Module: rank 0 .* rank 2 .*bfloat16"),
    "bad argument": ({}, {"strategy": "zero"}, r"On rank 2: strategy must be"),
}


@pytest.mark.parametrize("backend", ["torch", "shm"])
@on_ranks(3)
def test_ranks_that_shard_different_models_are_refused(backend):
    for difference, options, message in DISAGREEMENTS.values():
        if dist.get_rank() != 2:
            difference, options = {}, {}
        with pytest.raises(ValueError, match=message):
            fully_shard(pair(**difference), backend=backend, **options)
    Twins(backend=backend).train(1)


@on_ranks(4)
def test_a_difference_between_replicas_is_refused():
    with pytest.raises(ValueError, match=r"'a': rank 0 \(like 2 more\) .* rank 3 has"):
        fully_shard(pair((8, 4) if dist.get_rank() == 3 else (4, 8)), mesh=mesh_2d())


@on_ranks()
def test_a_conversion_on_one_rank_is_refused():
    model = shard_blocks(Net())
    if dist.get_rank():
        model.blocks[1].double()
    with pytest.raises(ValueError, match=r"'blocks.1.norm.weight': rank 0 .*rank 1 .*float64"):
        model(batch())


@on_ranks()
def test_a_divide_factor_on_one_rank_is_refused():
    model = shard_blocks(Net())
    if dist.get_rank():
        model.blocks[1].set_gradient_divide_factor(5)
    with pytest.raises(RuntimeError, match=r"divide factor for 'blocks.1'.*rank 1 has 5"):
        square_loss(model, batch(), 0).backward()
    assert model.head.weight.grad is None


def misbehave(fault, backend, hsdp=False):
    """The last rank goes wrong in the second step. Returns the error, if no update came first."""
    model = shard_blocks(seeded(), backend=backend, mesh=mesh_2d() if hsdp else None)
    optimizer, is_odd = sgd(model.parameters()), dist.get_rank() == dist.get_world_size() - 1
    square_loss(model, batch(), 0).backward()
    optimizer.step()
    try:
        if is_odd and fault == "exits":
            os._exit(0)
        if is_odd and fault == "is killed":
            model.blocks[1].up.register_full_backward_hook(lambda *_: os.kill(os.getpid(), 9))
        if is_odd and fault == "stalls":
            return time.sleep(4)
        if is_odd and fault == "freezes":
            model.blocks[1].up.weight.requires_grad = False
        if not is_odd and fault == "runs an extra step":
            with torch.no_grad():
                model(batch())
                return model(batch())
        orders = {"skips": [0, 2, 3], "skips the first": [1, 2, 3], "reorders": [0, 2, 1, 3]}
        model(batch(), orders.get(fault) if is_odd else None).sum().backward()
    except RuntimeError as error:
        return error
    return None


def assert_named(outcomes, rank, pattern):
    for outcome in outcomes:
        assert isinstance(outcome, RuntimeError), outcome
        assert re.search(rf"[Rr]anks? (\d+(, | and ))*{rank}\b", str(outcome)), outcome
        assert re.search(pattern, str(outcome)), outcome


@pytest.mark.parametrize("backend", ["torch", "shm"])
@pytest.mark.parametrize(
    "fault", ["skips", "skips the first", "reorders", "runs an extra step", "freezes"]
)
def test_a_rank_that_diverges_is_named(fault, backend):
    outcomes = ranks(3).run(misbehave, fault, backend, timeout=30)
    modules = {"skips the first": "'blocks.0'", "runs an extra step": "'blocks.|the root module"}
    assert_named(outcomes, 2, modules.get(fault, "'blocks.1'"))


@on_ranks()
def test_reordering_is_named_at_the_end_of_the_step_when_operations_go_unchecked():
    model = shard_blocks(Net(), backend=ComparingLate)
    loss = model(batch(), [0, 2, 1, 3] if dist.get_rank() else None).sum()
    with pytest.raises(CommunicationError) as caught:
        loss.backward()
    assert_named([caught.value], 1, "'blocks.1'")
    assert model.head.weight.grad is None


@pytest.mark.parametrize("backend", ["torch", "shm"])
def test_a_fault_in_one_replica_reaches_the_other(backend):
    assert_named(ranks(4).run(misbehave, "skips", backend, True, timeout=30), 3, r"'blocks\.\d'")


@pytest.mark.parametrize("fault", ["exits", "is killed"])
def test_a_rank_that_dies_is_named_and_leaves_nothing_behind(fault):
    before = set(os.listdir("/dev/shm"))
    *survivors, dead = RankPool(3).run_each(misbehave, fault, "shm", timeout=30)
    assert isinstance(dead, RankDied)
    assert_named(survivors, 2, r"'blocks\.\d'|the root module")
    assert set(os.listdir("/dev/shm")) <= before


@pytest.mark.parametrize("backend", ["torch", "shm"])
def test_a_stalled_rank_is_named_at_the_timeout(backend):
    waiting, _ = RankPool(2, group_timeout=2.5).run_each(misbehave, "stalls", backend)
    assert isinstance(waiting, CommunicationError)
    assert_named([waiting], 1, "the root module")
