"""Resharding against the real TorchRec, which `./nox -s torchrec` installs.

The oracle is a twin that keeps its plan, read through the state dictionaries of TorchRec.
"""

import copy
import gc
import importlib.util
import os
import subprocess
import sys
from datetime import timedelta
from unittest import mock

import manual
import pytest
import torch
import torch.distributed as dist
from mfsdp_comm.control import Decision
from mfsdp_comm.testing import ranks
from mfsdp_reshard import LayoutError, ReshardError
from reshard_faults import SWEEP_SECONDS, fail_at, sweep
from torch.multiprocessing.reductions import StorageWeakRef

if importlib.util.find_spec("torchrec") is None:
    pytest.skip("needs TorchRec: run ./nox -s torchrec", allow_module_level=True)

import torchrec
from mfsdp_reshard import _copier
from mfsdp_reshard._bench import tables as bench_tables
from mfsdp_reshard.torchrec import _compat, _state, reshard
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import RowWiseAdagrad

ROWS, COLUMNS, NAMES = 11, 16, ["a", "b", "c"]
FUSED = {"compute_kernel": "fused"}
SHARDINGS = {
    "table 0": lambda: plans.table_wise(0, **FUSED),
    "table 1": lambda: plans.table_wise(1, **FUSED),
    "rows": lambda: plans.row_wise(**FUSED),
    "2 columns": lambda: plans.column_wise([0, 1], **FUSED),
    "4 columns": lambda: plans.column_wise([1, 0, 0, 1], **FUSED),
    "replicated": plans.data_parallel,
}


class Model(torch.nn.Module):
    def __init__(self, pooled=True, device="meta"):
        super().__init__()
        config = torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig
        collection = torchrec.EmbeddingBagCollection if pooled else torchrec.EmbeddingCollection
        tables = [config(ROWS, COLUMNS, name, feature_names=[name]) for name in NAMES]
        self.sparse, self.pooled = collection(tables, device=torch.device(device)), pooled
        torch.manual_seed(0)
        self.dense = torch.nn.Linear(len(NAMES) * COLUMNS, 1)

    def look_up(self, batch):
        found = self.sparse(batch)
        return found.values() if self.pooled else torch.cat([found[n].values() for n in NAMES], 1)

    def forward(self, batch):
        return self.dense(self.look_up(batch)).square().sum()


def build(shardings, optimizer=torch.optim.Adagrad, pooled=True):
    module = Model(pooled)
    for number, weight in enumerate(module.sparse.parameters()):
        _apply_optimizer_in_backward(optimizer, [weight], {"lr": 0.125 * (1 + number // 2)})
    plan = ShardingPlan({"sparse": plan_for(module, shardings)})
    return DistributedModelParallel(module, plan=plan)


def plan_for(module, shardings):
    wanted = {name: SHARDINGS[each]() for name, each in zip(NAMES, shardings, strict=True)}
    return plans.construct_module_sharding_plan(module.sparse, wanted, None, 2, 2, "cpu")


def move(model, **tables):
    return reshard(model, {"sparse": {name: SHARDINGS[to]() for name, to in tables.items()}})


def batch(seed=0):
    """Every row once, one to a bag, so that no sum depends on the plan."""
    generator = torch.Generator().manual_seed(2 * seed + dist.get_rank())
    ids = torch.cat([torch.randperm(ROWS, generator=generator) for _ in NAMES])
    return torchrec.KeyedJaggedTensor(NAMES, ids, lengths=torch.ones_like(ids))


def step(model, seed):
    model(batch(seed)).backward()
    model.fused_optimizer.step()


@torch.no_grad()
def look_up(model):
    return model.module.look_up(batch()).clone()


def whole(model):
    """Weights and optimizer state, read through TorchRec's state dictionaries."""
    tensors = dict(model.state_dict())
    for state in model.fused_optimizer.state_dict()["state"].values():
        tensors |= state
    mine = [
        (name, tensor.size(), shard.metadata.shard_offsets, shard.tensor.clone())
        for name, tensor in tensors.items()
        for shard in getattr(tensor, "local_shards", list)()
    ]
    everyone, result = [None, None], {}
    dist.all_gather_object(everyone, mine)
    for name, shape, offsets, part in everyone[0] + everyone[1]:
        box = tuple(slice(at, at + size) for at, size in zip(offsets, part.shape, strict=True))
        result.setdefault(name, torch.full(shape, torch.nan))[box] = part
    return result


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def tour(stops, pooled):
    start = ["table 0", "table 0", "table 1"]
    model, twin = build(start, pooled=pooled), build(start, pooled=pooled)
    for seed, stop in enumerate(stops):
        step(model, seed)
        step(twin, seed)
        state, found, generator = whole(model), look_up(model), torch.get_rng_state()
        assert sum("momentum" in name for name in state) == len(NAMES)
        move(model, a=stop)
        assert_same(torch.get_rng_state(), generator)
        assert_same(whole(model), state)
        assert_same(look_up(model), found)
        assert model.plan.plan["sparse"] == plan_for(Model(pooled), [stop, *start[1:]])
        torch.testing.assert_close(state, whole(twin))


# Every ordered pair of table-wise, column-wise and row-wise, a split, a merge and a swap.
TOUR = ["2 columns", "4 columns", "2 columns", "rows", "table 1", "rows", "4 columns", "table 0"]


@pytest.mark.parametrize("pooled", [True, False])
def test_lookups_state_and_training_survive_every_kind_of_move(pooled):
    ranks(2).run(tour, [*TOUR, "table 1"], pooled)


def follow_the_manual():
    model = build(["table 0", "table 0", "table 1"])
    found, new_plan = look_up(model), plan_for(Model(), ["table 1", "2 columns", "table 0"])
    example = manual.find("docs/resharding.md", "mfsdp_reshard.torchrec")
    example.run({"model": model, "new_plan": ShardingPlan({"sparse": new_plan})}, users="a")
    assert model.plan.plan["sparse"] == plan_for(Model(), ["rows", "2 columns", "table 0"])
    assert_same(look_up(model), found)


def test_the_manuals_example():
    ranks(2).run(follow_the_manual)


def row_wise_state():
    model = build(["4 columns", "table 0", "rows"], RowWiseAdagrad)
    step(model, 0)
    state = whole(model)
    quarters = state["a.momentum1"].view(4, ROWS)
    assert not torch.equal(quarters[0], quarters[1])
    move(model, a="2 columns", b="4 columns", c="table 1")
    moved = whole(model)
    torch.testing.assert_close(moved["a.momentum1"], quarters.view(2, 2, ROWS).mean(1).flatten())
    assert_same(moved["b.momentum1"], state["b.momentum1"].repeat(4))
    assert_same(moved["c.momentum1"], state["c.momentum1"])
    move(model, a="rows", b="table 1")
    torch.testing.assert_close(whole(model)["a.momentum1"], quarters.mean(0))
    assert_same(whole(model)["b.momentum1"], state["b.momentum1"])


def test_row_wise_state_is_copied_by_a_split_and_averaged_by_a_merge():
    ranks(2).run(row_wise_state)


def further_states():
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    module = Model()
    options = {
        "lr": 0.1,
        "weight_decay_mode": fbgemm.WeightDecayMode.COUNTER,
        "counter_based_regularization": fbgemm.CounterBasedRegularizationDefinition(
            counter_weight_decay_mode=fbgemm.CounterWeightDecayMode.ADAGRADW
        ),
    }
    _apply_optimizer_in_backward(RowWiseAdagrad, module.sparse.parameters(), options)
    plan = ShardingPlan({"sparse": plan_for(module, ["table 0"] * 3)})
    model = DistributedModelParallel(module, plan=plan)
    for states in model.fused_optimizer.state_dict()["state"].values():
        for tensor in states.values():
            tensor.local_shards()[0].tensor.random_(1, 99)
    model.fused_optimizer.set_optimizer_step(42)
    state = whole(model)
    move(model, a="table 1")
    assert {"a.momentum1", "a.prev_iter", "a.row_counter", "a.iter"} <= state.keys()
    assert_same(whole(model), state)


def test_states_beyond_the_first_momentum_move_too():
    ranks(2).run(further_states)


def objects():
    model, twin = (build(["table 0", "table 0", "replicated"], torch.optim.SGD) for _ in range(2))
    sparse, optimizer, calls = model.module.sparse, model.fused_optimizer, []
    handle = sparse.register_forward_hook(lambda *_: calls.append(None))
    replicated, first_plan = sparse.embedding_bags["c"].weight, model.plan
    for each in (model, twin):
        for group in each.fused_optimizer.param_groups:
            group["lr"] = 0.01  # Only rank 0 has a group, so rank 1 has to be told.
        step(each, 0)
    memory = StorageWeakRef(sparse.embedding_bags["a"].weight.untyped_storage())
    report = move(model, a="table 1")
    gc.collect()
    assert memory.expired()
    assert report.bytes_moved == report.bytes_kept == 4 * ROWS * COLUMNS
    assert (model.module.sparse, model.fused_optimizer) == (sparse, optimizer)
    assert [group["lr"] for group in optimizer.param_groups] == [0.01]
    assert sparse.embedding_bags["c"].weight is replicated
    step(model, 1)
    step(twin, 1)
    handle.remove()
    assert_same(look_up(model), look_up(twin))
    assert_same(replicated.grad, twin.module.sparse.embedding_bags["c"].weight.grad)
    assert len(calls) == 2
    assert reshard(model, first_plan).bytes_moved == 4 * ROWS * COLUMNS
    assert reshard(model, first_plan).bytes_moved == 0
    model.load_state_dict(copy.copy(twin.state_dict()))
    assert_same(whole(model), whole(twin))


def test_the_users_objects_stay_valid_and_old_memory_is_freed():
    ranks(2).run(objects)


def faults():
    start = ["2 columns", "table 0", "rows"]
    model, twin = build(start, RowWiseAdagrad), build(start, RowWiseAdagrad)
    odd = dist.get_rank() == 1
    for plan, message in [
        ({"sparse": {"a": SHARDINGS["rows" if odd else "table 0"]()}}, "disagree .* 'sparse/a'"),
        (
            {"sparse": {"z" if odd else "a": SHARDINGS["rows"]()}},
            "rank 1: 'sparse' has no table 'z'",
        ),
        ({"dense": {}}, "no sharded module 'dense'"),
        ({"sparse": {"a": SHARDINGS["replicated"]()}}, "'a' is or would be data_parallel"),
        ({"sparse": {"a": "row_wise"}}, "'a' needs a ParameterSharding"),
    ]:
        with pytest.raises(LayoutError, match=message):
            reshard(model, plan)
    stages = [(_compat, "build"), (_copier.Copier, "keep"), (_state.Merge, "apply")]
    for seed, (owner, name) in enumerate(stages):
        real = getattr(owner, name)
        broken = mock.Mock(side_effect=MemoryError("injected"))
        with (
            mock.patch.object(owner, name, broken if odd else real),
            pytest.raises(ReshardError, match="rank 1: MemoryError: injected"),
        ):
            move(model, a="table 1")
        assert model.plan.plan == twin.plan.plan
        step(model, seed)
        step(twin, seed)
        assert_same(whole(model), whole(twin))
    move(model, a="table 1")
    assert_same(look_up(model), look_up(twin))


def test_after_a_refusal_or_a_failure_the_model_trains_on_unchanged():
    ranks(2).run(faults)


class Job:
    """For `reshard_faults`. Its rates change each step, through the user's optimizer."""

    def __init__(self):
        start = ["2 columns", "rows", "replicated"]
        self._model, self._twin = build(start), build(start)
        self._calls = []
        self._model.module.sparse.register_forward_hook(lambda *_: self._calls.append(None))
        self._train(0)

    @property
    def is_new(self):
        plans = (self._model.plan.plan["sparse"], self._model.module.sparse.module_sharding_plan)
        [kind] = {plan["a"].sharding_type for plan in plans}
        return kind == "table_wise"

    def reshard(self):
        move(self._model, a="table 1")

    def go_on(self):
        self._train(1)
        if not self.is_new:
            self.reshard()
            self._train(2)

    def _train(self, seed):
        self._calls.clear()
        for each in (self._model, self._twin):
            for group in each.fused_optimizer.param_groups:
                group["lr"] = 0.1 / (1 + seed)
            each.fused_optimizer.step()  # which hands the rates to the kernels
            step(each, seed)
        assert len(self._calls) == 1
        torch.testing.assert_close(whole(self._model), whole(self._twin))


def fail_late():
    for stage, fault, culprits, is_new in [
        ((_compat, "build", 1), "SIGTERM", [0], False),
        ((_compat, "become", 1), "memory", [1], False),
        ((_compat, "become", 0), "memory", [0, 1], False),
        ((_compat, "set_plan", 0), "interrupt", [0], False),
        ((_compat, "become", 0), "SIGINT", [1], True),
        ((Decision, "consent", 1), "memory", [0], False),
        ((Decision, "settle", 1), "memory", [1], True),
    ]:
        job = Job()
        fail_at(job, stage, fault, culprits)
        assert job.is_new == is_new
        job.go_on()


def test_a_fault_in_the_commit_leaves_all_ranks_with_one_plan():
    ranks(2).run(fail_late, timeout=200)


def decides(file, function):
    return file in ("_reshard.py", "_transaction.py") or function in ("become", "set_plan")


@pytest.mark.timeout(SWEEP_SECONDS + 20)
@pytest.mark.parametrize("fault", ["SIGINT", "interrupt"])
def test_a_fault_at_any_line_of_the_commit(fault):
    ranks(2).run(sweep, Job, fault, [1], 8, decides, timeout=SWEEP_SECONDS)


def test_the_benchmark_runs_both_rivals():
    times = ranks(2).run(bench_tables.measure, 4, 8, 1, 1)[0]

    assert times.keys() == {"reshard", "TorchRec's own"}


def test_ranks_may_hash_strings_differently(tmp_path):
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, str(rank), str(tmp_path / "store")],
            env=os.environ | {"PYTHONHASHSEED": str(rank + 1), "GLOO_SOCKET_IFNAME": "lo"},
        )
        for rank in range(2)
    ]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    store, limit = dist.FileStore(sys.argv[2], 2), timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=int(sys.argv[1]), world_size=2, timeout=limit)
    trained = build(["table 0", "table 1", "2 columns"])
    step(trained, 0)
    before = whole(trained), look_up(trained)
    move(trained, a="table 1", b="rows", c="table 0")
    assert_same((whole(trained), look_up(trained)), before)
    dist.destroy_process_group()
