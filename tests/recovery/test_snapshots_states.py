"""States as people write them: each is restored, or its trouble is named before any crash."""

import io
import types
import warnings

import numpy as np
import pytest
import snapshot_jobs as jobs
import torch
import torch.distributed as dist
from mfsdp_comm.testing import ranks
from mfsdp_reshard import SnapshotError
from snapshot_jobs import Job, open_on, whole
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor


def _old_dictionaries(root):
    job, snapshots = Job(), open_on(root, "ab")
    state = {"model": job.model.state_dict(), "optim": job.optimizer.state_dict()}
    snapshots.save(0, state)
    job.train(1)
    with pytest.raises(SnapshotError, match=r"'optim' is .* earlier step, and has none of its"):
        snapshots.save(1, state)
    state = {"optims": [job.optimizer.state_dict()]}
    snapshots.save(1, state)
    with pytest.warns(UserWarning, match=r"'optims\.0' is .* miss changes of its learning rate"):
        snapshots.save(2, state)
    with pytest.raises(SnapshotError, match="not a mappingproxy"):
        snapshots.restore(types.MappingProxyType(state))


def test_an_optimizers_dictionary_from_an_earlier_step_is_noticed(tmp_path):
    ranks(2).run(_old_dictionaries, tmp_path)


def _changing_keys(root):
    def warned(folder, make):
        job, snapshots = Job(), open_on(root / folder, "ab")
        assert snapshots.restore(make(job, 0)) is None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for step in range(3):
                snapshots.save(step, make(job, step))
                job.train(1)
        snapshots.wait()
        return [str(each.message) for each in caught if "restore" in str(each.message)]

    assert not warned("same", lambda job, step: {**job.state, "log": [{step: 0}] * step})
    for key, make in {
        "optim.state.0.exp_avg": lambda job, _: {"optim": job.optimizer.state_dict()},
        "losses.0": lambda _, step: {"losses": dict.fromkeys(range(step), 0.5)},
        "average": lambda _, step: {"average": torch.ones(2) if step else None},
    }.items():
        (message,) = warned(key, make)
        assert f"Since restore, {key!r}" in message


def test_keys_that_restore_would_refuse_are_told_at_save(tmp_path):
    ranks(2).run(_changing_keys, tmp_path)


def _numpy_and_files(root):
    snapshots, allowed = open_on(root, "ab"), set(torch.serialization.get_safe_globals())
    generator = np.random.RandomState(3)
    state = {"rng": generator.get_state(), "lr": np.float32(0.1), "file": io.BytesIO(b"abc")}
    snapshots.save(1, state)
    expected, state = generator.rand(), dict.fromkeys(state)
    snapshots.restore(state)
    generator.set_state(state["rng"])
    assert generator.rand() == expected and state["file"].getvalue() == b"abc"
    assert type(state["lr"]) is np.float32 and state["lr"] == np.float32(0.1)
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_numpys_values_and_files_in_memory(tmp_path):
    ranks(2).run(_numpy_and_files, tmp_path)


def _frozen_at_the_start(root, layout):
    snapshots, steps = open_on(root, "ab"), []
    Job(layout).train(2, snapshots)
    job = Job(layout, seed=1)
    job.model[0].requires_grad_(False)
    job.optimizer.register_step_pre_hook(lambda *_: steps.append("before"))
    job.optimizer.register_step_post_hook(lambda *_: steps.append("after"))
    step = snapshots.restore(job.state)
    job.model[0].requires_grad_(True)
    job.train(2)
    assert steps == ["before", "after"] * 2
    return step, job.weights(), ""


@pytest.mark.parametrize("layout", ["mfsdp", "stock"])
def test_frozen_parameters_get_their_state_and_hooks_see_no_extra_step(tmp_path, layout):
    jobs.check(ranks(2).run(_frozen_at_the_start, tmp_path, layout), 2)


def _no_learning_rate(root):
    from transformers.optimization import Adafactor

    def build(seed):
        torch.manual_seed(seed)
        model = nn.Linear(3, 2)
        return {"model": model, "optimizer": Adafactor(model.parameters())}

    def step(state):
        state["model"](torch.ones(3)).sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return state["model"].weight

    snapshots, old, new = open_on(root, "ab"), build(0), build(1)
    step(old)
    snapshots.save(1, old)
    snapshots.restore(new)
    assert torch.equal(step(new), step(old))


def test_an_optimizer_whose_learning_rate_is_none(tmp_path):
    pytest.importorskip("transformers")
    ranks(2).run(_no_learning_rate, tmp_path)


def _stage(nodes):
    """Each rank is a stage with two parameters."""
    mesh = [DeviceMesh("cpu", [rank]) for rank in range(len(nodes))][dist.get_rank()]
    weights = [distribute_tensor(torch.zeros(2), mesh, [Shard(0)]) for _ in range(2)]
    weights = [nn.Parameter(each) for each in weights]
    return weights, torch.optim.SGD(weights, momentum=0.9)


def _stages_with_unused_parameters(root):
    rank, (weights, optimizer), snapshots = dist.get_rank(), _stage("abc"), open_on(root, "abc")
    for each in weights[: 2 if rank == 0 else 1]:
        each.grad = torch.full_like(each, 1 + rank)
    optimizer.step()
    snapshots.save(1, {"optimizer": optimizer})
    _, optimizer = _stage("abc")
    snapshots.restore({"optimizer": optimizer})
    return [whole(each["momentum_buffer"])[0].item() for each in optimizer.state.values()]


def _fewer_stages(root):
    with pytest.raises(SnapshotError, match=r"Several meshes saved 'optimizer\.state\.0\..*stages"):
        open_on(root, "ab").restore({"optimizer": _stage("ab")[1]})


def test_a_stage_never_gets_another_stages_optimizer_state(tmp_path):
    assert ranks(3).run(_stages_with_unused_parameters, tmp_path) == [[1, 1], [2], [3]]
    ranks(2).run(_fewer_stages, tmp_path)
