"""What `Snapshots` takes, and that a restored job goes on as an unsharded run would."""

import collections
import json
import random
import threading
from unittest import mock

import numpy as np
import pytest
import snapshot_jobs as jobs
import torch
import torch.distributed as dist
from bench_commands import output_of, run_under_torchrun
from mfsdp_comm.testing import ranks
from mfsdp_reshard import SnapshotError, Snapshots
from mfsdp_reshard._snapshots import writer
from mfsdp_reshard._snapshots.checksum import checksum
from snapshot_jobs import Job, check, lose, open_on, resume, save, unbroken
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils._pytree import tree_map_only


@pytest.mark.parametrize(
    "old, new",
    [
        ("mfsdp", "stock"),
        ("stock", "TensorAtomic"),
        ("TensorAtomic", "EvenChunks"),
        ("EvenChunks", "BlockAtomic"),
        ("BlockAtomic", "whole"),
        ("whole", "mfsdp"),
        ("hsdp", "mfsdp"),
        ("stock-hsdp", "stock"),
    ],
)
def test_fewer_ranks_go_on_in_another_layout(tmp_path, old, new):
    ranks(4).run(save, tmp_path, "aabc", layout=old)
    lose(tmp_path, "a")
    check(ranks(3).run(resume, tmp_path, "cbc", layout=new), 2)


@pytest.mark.parametrize("optimizer", ["sgd", "8bit", "muon"])
def test_more_ranks_fill_a_new_optimizer(tmp_path, optimizer):
    ranks(2).run(save, tmp_path, "ab", optimizer=optimizer)
    lose(tmp_path, "b")
    check(ranks(4).run(resume, tmp_path, "ccad", optimizer=optimizer), 2, optimizer=optimizer)


class AppState:
    """As in torch's tutorial for checkpoints."""

    def __init__(self, job):
        self.job = job

    def state_dict(self):
        model, optimizer = get_state_dict(self.job.model, self.job.optimizer)
        return {"model": model, "optimizer": optimizer}

    def load_state_dict(self, state):
        set_state_dict(
            self.job.model,
            self.job.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )


def _through_get_state_dict(root, until):
    job, snapshots = Job(seed=0 if until == 2 else 1), open_on(root, "abc")
    state = {"app": AppState(job), "more": [job.scheduler, (job.loader,)]}
    step = snapshots.restore(state)
    job.train(until - (step or 0))
    snapshots.save(until, state)
    snapshots.wait()
    return step, job.weights(), ""


def test_get_state_dict_and_an_empty_folder(tmp_path):
    # `get_state_dict` steps a new optimizer, so it must not be called when there is nothing.
    check(ranks(3).run(_through_get_state_dict, tmp_path, 2), None, until=2)
    check(ranks(2).run(_through_get_state_dict, tmp_path, 4), 2)


def _roll_back(root):
    job, snapshots = Job(), open_on(root, "ab")
    snapshots.save(0, job.state)
    job.train(2)
    assert snapshots.restore(job.state) == 0
    assert not job.optimizer.state
    job.train(2, snapshots).train(3)
    step = snapshots.restore(job.state)
    return step, job.train(2).weights(), ""


def test_a_running_job_rolls_back(tmp_path):
    check(ranks(2).run(_roll_back, tmp_path), 2)


def assert_same(*states):
    torch.testing.assert_close(*(tree_map_only(torch.Tensor, jobs.whole, each) for each in states))


def _tied_and_unused(root):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
        model[1].weight = model[0].weight
        jobs.fsdp.fully_shard(model[:2])
        return model, torch.optim.Adam(model.parameters())

    (model, optimizer), (new, new_optimizer) = build(0), build(1)
    for each in model[:2].parameters():
        each.grad = torch.ones_like(each)
    optimizer.step()
    snapshots = open_on(root, "ab")
    snapshots.save(1, {"model": model, "optimizer": optimizer})
    snapshots.restore({"model": new, "optimizer": new_optimizer})
    assert_same(new.state_dict(), model.state_dict())
    assert_same(new_optimizer.state_dict(), optimizer.state_dict())
    assert len(new_optimizer.state) == 3
    assert all(each.grad is None for each in new.parameters())


def test_tied_weights_and_parameters_without_state(tmp_path):
    ranks(2).run(_tied_and_unused, tmp_path)


def _float8_weights(root):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def build(seed, shard):
        torch.manual_seed(seed)
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        model = convert_to_float8_training(nn.Sequential(nn.Linear(16, 32)), config=config)
        return shard(model)

    snapshots = open_on(root, "ab")
    snapshots.save(1, {"model": build(0, jobs.mfsdp_fsdp2.fully_shard)})
    restored, x = build(1, lambda model: model), torch.ones(16, 16)
    snapshots.restore({"model": restored})
    assert torch.equal(restored(x), build(0, lambda model: model)(x))
    restored = build(1, jobs.fsdp.fully_shard)
    snapshots.restore({"model": restored})
    expected = build(0, lambda model: model)[0].weight._tensor.chunk(2)[dist.get_rank()]
    assert torch.equal(restored[0].weight.to_local()._tensor, expected)


def test_torchaos_float8_weights(tmp_path):
    pytest.importorskip("torchao")
    ranks(2).run(_float8_weights, tmp_path)


Pair = collections.namedtuple("Pair", "tensor count")


def _assorted(n):
    return {
        "tensors": [
            torch.full((3, 5), n, dtype=torch.bfloat16).t(),
            torch.tensor(n > 1),
            torch.zeros(0, 2),
            torch.tensor([n + 1j]),
            Pair(nn.Parameter(torch.full((2,), float(n))), n),
        ],
        "values": {7: "é" * n, "none": None, "list": list(range(n)), "set": {n}, "raw": bytes(n)},
        "empty": bytes(5 - n),
        "python": random.Random(n).getstate(),
    }


def _assorted_values(root):
    snapshots, state, expected = open_on(root, "ab"), _assorted(1), _assorted(5)
    with torch.inference_mode():
        snapshots.save(np.int64(5), expected)
    snapshots.save(5, expected)
    snapshots.save(5, expected)
    inner, tensor = state["values"], state["tensors"][0]
    assert snapshots.restore(state) == 5
    assert state["values"] is inner and state["tensors"][0] is tensor
    assert isinstance(state["tensors"][-1], Pair)
    torch.testing.assert_close(state.pop("tensors"), expected.pop("tensors"))
    assert state == expected


def test_plain_values_and_tensors_are_filled_in_place(tmp_path):
    ranks(2).run(_assorted_values, tmp_path)


def _misfit(root, change, message):
    job = Job(
        seed=1,
        width=8 if change == "width" else 24,
        optimizer="sgd" if change == "sgd" else "adamw",
    )
    state, before = dict(job.state), job.weights()
    if change == "extra":
        state["epoch"] = 0
    elif change == "absent":
        del state["data"]
    elif change == "kind":
        state["data"] = {"position": torch.tensor(0)}
    elif change == "empty optimizer":
        state["optimizer"] = job.optimizer.state_dict()
    elif change == "groups":
        weights = list(job.model.parameters())
        state["optimizer"] = torch.optim.AdamW([{"params": weights[:2]}, {"params": weights[2:]}])
    with pytest.raises(SnapshotError, match=message):
        open_on(root, "ab").restore(state)
    assert torch.equal(job.weights(), before)
    assert not job.optimizer.state and job.loader.position == job.scheduler.last_epoch == 0
    assert job.optimizer.param_groups[0]["lr"] > 0


def test_a_state_that_does_not_fit_is_refused_and_unchanged(tmp_path):
    ranks(2).run(save, tmp_path, "ab")
    files = jobs.files(tmp_path)
    for change, message in {
        "width": r"'model.0.weight' is a tensor of shape \(24, 16\) .* \(8, 16\).*another model's",
        "sgd": r"Only the state has 'optimizer.state.0.momentum_buffer'",
        "extra": "Only the state has 'epoch'",
        "absent": "Only the snapshot has 'data.position'",
        "kind": "'data.position' is a plain value in the snapshot and a tensor",
        "empty optimizer": "'optimizer.state.0.exp_avg'.*pass the optimizer itself",
        "groups": r"\[6\] parameters in the snapshot and \[2, 4\]",
    }.items():
        ranks(2).run(_misfit, tmp_path, change, message)
    assert jobs.files(tmp_path) == files


def _refused_calls(root):
    rank, snapshots = dist.get_rank(), open_on(root, "ab")
    snapshots.save(1, {"x": 1})
    for step, state, message in [
        (2, {"x": np.array([print]) if rank else 0}, r"rank 1: 'x' \(ndarray\) .* safely"),
        (2, {"x": {"y": lambda: 0}}, r"'x.y' \(function\)"),
        (2, {"x": threading.Lock()}, r"'x' \(lock\)"),
        (2, {"x": torch.empty(2, device="meta")}, "'x' in the state has no memory"),
        (2, {"x.y": 1, "x": {"y": 2}}, "both named 'x.y'"),
        (2, nn.Linear(1, 1), "must be a dictionary, not a Linear"),
        (2 + rank, {"x": 2}, "disagree on the step"),
        (-1, {"x": 2}, "0 or more"),
        (2.0, {"x": 2}, "must be an int"),
    ]:
        with pytest.raises(SnapshotError, match=message):
            snapshots.save(step, state)
    for per_rank, message in [({"x": "mean"}, "one of"), ({"y": "keep"}, "'y', which is not in")]:
        with pytest.raises(SnapshotError, match=message):
            snapshots.restore({"x": 0}, per_rank=per_rank)
    with pytest.raises(SnapshotError, match="disagree on copies"):
        open_on(root, "ab", copies=1 + rank).save(2, {"x": 2})
    with pytest.raises(ValueError, match="copies must be"):
        Snapshots(root, copies=0)
    state = {"x": 0}
    assert (snapshots.restore(state), state) == (1, {"x": 1})


def test_bad_arguments_are_refused_on_every_rank(tmp_path):
    ranks(2).run(_refused_calls, tmp_path)


def _own_state(base):
    rank = dist.get_rank()
    return {
        "signs": torch.full((2,), base * (-1.0) ** rank, dtype=torch.float64),
        "data": {"epoch": base, "offset": base + rank},
        "loaders": {f"rank{rank}": base},
        # Equal on all ranks, though the two strings are one object on rank 0 alone.
        "names": [f"n{base}"] * 2 if rank == 0 else [f"n{base}", f"n{base}"],
    }


def _save_own(root):
    snapshots = open_on(root, "abc")
    snapshots.save(1, _own_state(10))
    snapshots.wait()


def _restore_own(root, nodes, per_rank=None):
    state = _own_state(1)
    try:
        open_on(root, nodes).restore(state, per_rank=per_rank)
    except SnapshotError as error:
        assert state["data"]["epoch"] == 1
        return str(error)
    assert state["names"] == ["n10", "n10"]
    return state["signs"][0].item(), *state["data"].values(), *state["loaders"].values()


def test_each_rank_gets_its_own_state_back_or_follows_a_rule(tmp_path):
    ranks(3).run(_save_own, tmp_path)
    lose(tmp_path, "a")
    own = [(10, 10, 10, 10), (-10, 10, 11, 10), (10, 10, 12, 10)]
    assert ranks(3).run(_restore_own, tmp_path, "cdb", {"signs": "keep"}) == own
    for error in ranks(2).run(_restore_own, tmp_path, "bc"):
        assert "Only the snapshot has 'loaders.rank2'" in error
    for error in ranks(2).run(_restore_own, tmp_path, "bc", {"loaders": "keep"}):
        assert "'signs', 'data.offset' differed between the 3 ranks" in error
    rules = {"loaders": "keep", "signs": "first", "data.offset": "keep"}
    assert ranks(2).run(_restore_own, tmp_path, "bc", rules) == [(10, 10, 1, 1), (10, 10, 2, 1)]


def test_no_rule_skips_sharded_weights(tmp_path):
    ranks(2).run(save, tmp_path, "ab")
    ranks(2).run(_keep_model, tmp_path)


def _keep_model(root):
    with pytest.raises(SnapshotError, match=r"would keep the sharded tensor 'model\.0\.weight'"):
        open_on(root, "ab").restore(Job().state, per_rank={"model": "keep"})


def _stages(root):
    """Two pipeline stages have weights of their own, and optimizers that both count from 0."""
    stage = dist.get_rank() // 2
    mesh = [DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [2, 3])][stage]

    def state(scale):
        def sharded(start):
            full = scale * torch.arange(start, start + 6.0)
            return distribute_tensor(full, mesh, [Shard(0)], src_data_rank=None)

        return {f"layer{stage}": sharded(10 * stage), "state": {0: sharded(100 * stage)}}

    snapshots, restored = open_on(root, "aabb"), state(0)
    snapshots.save(1, state(1))
    snapshots.wait()
    if dist.get_rank() == 0:
        lose(root, "a")
    dist.barrier()
    open_on(root, "bcbc").restore(restored)
    assert_same(restored, state(1))


def test_pipeline_stages_do_not_mix(tmp_path):
    ranks(4).run(_stages, tmp_path)


def _two_groups(root):
    half = dist.get_rank() // 2
    group = [dist.new_group([0, 1]), dist.new_group([2, 3])][half]
    snapshots, state = open_on(root, "abcd", group=group), {"x": torch.zeros(2)}
    snapshots.save(half, {"x": torch.full((2,), 1.0 + dist.get_rank())})
    return snapshots.restore(state), state["x"][0].item()


def test_groups_keep_their_own_snapshots(tmp_path):
    assert ranks(4).run(_two_groups, tmp_path) == [(0, 1), (0, 2), (1, 3), (1, 4)]


def _step_during_save(root):
    job, snapshots, trained = Job().train(1), open_on(root, "ab"), threading.Event()

    def late_checksum(data):
        assert trained.wait(30)
        return checksum(data)

    with mock.patch.object(writer, "checksum", late_checksum):
        snapshots.save(1, job.state)
        job.train(2)
        trained.set()
        snapshots.wait()
    assert snapshots.restore(job.state) == 1
    return job.weights()


def test_training_goes_on_before_the_checksum(tmp_path):
    for weights in ranks(2).run(_step_during_save, tmp_path):
        torch.testing.assert_close(weights, unbroken(1))


def test_the_checksum_finds_flips_swaps_and_cuts():
    size = (3 << 20) + 100
    data = torch.randint(
        256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    seen, draw = {checksum(data), checksum(data[:-1]), checksum(data[:-4196])}, random.Random(0)
    far = 2 << 20
    flips = [[(draw.randrange(size), draw.randrange(8))] for _ in range(40)]
    flips += [[(size - 1, 0)], [(0, 0)]]
    flips += [[(at + byte, 7), (at + byte + 8, 7)] for byte in range(8) for at in (8, far)]
    for places in flips:
        changed = data.clone()
        for at, bit in places:
            changed[at] ^= 1 << bit
        seen.add(checksum(changed))
    for width in (4, 8, 4096):
        changed = data.clone()
        changed[far : far + 2 * width] = changed[far : far + 2 * width].roll(width)
        seen.add(checksum(changed))
    signs = torch.ones(far, dtype=torch.float64)
    seen.add(checksum(signs.view(torch.uint8)))
    signs[far // 2 :].neg_()
    seen.add(checksum(signs.view(torch.uint8)))
    assert len(seen) == 3 + len(flips) + 3 + 2


def test_the_benchmark_runs_and_checks_its_values():
    line = "mfsdp-reshard bench --case snapshots --shrink 32 --repeats 1 --json"
    result = json.loads(output_of(run_under_torchrun(line)))["snapshots"]
    assert {"plain copy", "save", "dcp.async_save", "restore", "dcp.load"} < {
        *result["milliseconds"]
    }
    assert all(result["step_milliseconds"][name] > 0 for name in ("every step", "every tenth"))
