"""`memory_budget` and `release_memory`. tests/device checks them against the allocator."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import BF16, Net, Twins, forget_slots, mesh_2d, on_ranks, seeded, spy
from mfsdp_comm import TorchBackend, shared_backend
from mfsdp_comm.testing import RankPool
from mfsdp_fsdp2 import fully_shard, release_memory, summary

BLOCK_BYTES = 4 * sum(each.numel() for each in Net(1).blocks.parameters())


class TwoToANode(TorchBackend):
    ranks_per_node = 2


class OneReplicaSpansNodes(TorchBackend):
    @property
    def ranks_per_node(self):
        return 2 if self.global_ranks[0] else 4


def with_budget(model, budget, **options):
    for block in model.blocks:
        fully_shard(block, **options)
    return fully_shard(model, memory_budget=budget, **options)


def gathers_in_a_step(twins, backend):
    """How many ranks take part in each."""
    with pytest.MonkeyPatch.context() as patch:
        calls = spy(patch, shared_backend(backend), "all_gather")
        twins.backward()
    twins.step()
    return [round(output.numel() / shard.numel()) for (output, shard, *_), _, _ in calls]


@on_ranks()
def test_a_larger_budget_gathers_less_and_holds_no_more_than_it_allows():
    gathers, buffers = {}, {}
    for budget in (0, 100, 3 * BLOCK_BYTES, 100 * BLOCK_BYTES):
        forget_slots("torch")
        twins = Twins(lambda: Net(6), with_budget, budget=budget, backend="torch", max_lanes=1)
        gathers[budget] = len(gathers_in_a_step(twins.train(2), "torch"))
        twins.evaluate()
        buffers[budget] = summary(twins.train(1).model).buffer_bytes
        assert buffers[budget] <= buffers[0] + budget
    none, tiny, some, plenty = gathers.values()
    assert none == tiny > some > plenty == 7


@on_ranks(4)
def test_a_small_budget_keeps_shards_within_the_node():
    options = {"budget": 7 * BLOCK_BYTES // 2, "backend": TwoToANode, "max_lanes": 1}
    twins = Twins(lambda: Net(5), with_budget, **options)
    assert "0 units kept gathered, 5 sharded within the node" in str(summary(twins.model))
    assert gathers_in_a_step(twins.train(2), TwoToANode).count(4) == 6  # only those of forward


def test_replicas_that_straddle_nodes_differently_have_one_plan():
    with contextlib.closing(RankPool(8)) as pool:
        pool.run(train_on_unlike_nodes)


def train_on_unlike_nodes():
    options = {"backend": OneReplicaSpansNodes, "mesh": mesh_2d()}
    twins = Twins(lambda: Net(3), with_budget, budget=2 * BLOCK_BYTES, **options)
    plan = summary(twins.model).memory_plan
    assert "1 units kept gathered, 0 sharded within the node" in plan
    assert summary(twins.train(2).model).memory_plan == plan


@pytest.mark.parametrize("options", [{}, {"mp_policy": BF16}, {"strategy": "zero2"}], ids=str)
@on_ranks()
def test_a_budget_changes_no_bit_and_all_ranks_print_one_plan(options):
    models = [Twins(shard=with_budget, budget=each, **options) for each in (None, 2 * BLOCK_BYTES)]
    plan = summary(models[1].model).memory_plan
    for a, b in zip(*(each.train().model.parameters() for each in models), strict=True):
        assert torch.equal(a.full_tensor(), b.full_tensor())
    plans = [None] * dist.get_world_size()
    dist.all_gather_object(plans, summary(models[1].model).memory_plan)
    assert set(plans) == {plan} and "MiB spent" in plan
    assert not summary(models[0].model).memory_plan


@pytest.mark.parametrize("budget", [-1, 1.5, "8GiB", True, float("nan"), float("inf")])
@on_ranks()
def test_a_bad_budget_on_one_rank_is_refused_on_all(budget):
    model = seeded()
    with pytest.raises((ValueError, RuntimeError), match="memory_budget must be a whole number"):
        fully_shard(model, memory_budget=budget if dist.get_rank() == 1 else 0)
    fully_shard(model, memory_budget=8e9)


@on_ranks()
def test_unequal_budgets_and_budgets_of_inner_units_are_refused():
    model = seeded()
    with pytest.raises(ValueError, match="memory_budget"):
        fully_shard(model, memory_budget=dist.get_rank())
    fully_shard(model.blocks[0], memory_budget=1 << 20)
    with pytest.raises(ValueError, match="only to the outermost"):
        fully_shard(model)


@pytest.mark.parametrize("strategy", ["zero3", "zero2", "zero1"])
@pytest.mark.parametrize("backend", ["torch", "shm"])
@on_ranks()
def test_release_memory_frees_every_buffer_and_training_goes_on(backend, strategy):
    forget_slots(backend)
    twins = Twins(backend=backend, strategy=strategy)
    release_memory(twins.model)  # before the first forward
    held = summary(twins.train(2).model).buffer_bytes
    release_memory(twins.model)
    assert summary(twins.model).buffer_bytes == 0 < held
    assert summary(twins.train(2).model).buffer_bytes == held


@pytest.mark.parametrize("strategy", ["zero3", "zero1"])
@on_ranks(4)
def test_release_memory_keeps_gradients_that_were_not_cleared(strategy):
    twins = Twins(strategy=strategy, mesh=mesh_2d()).train(1)
    twins.backward()
    release_memory(twins.model)
    twins.backward()
    release_memory(twins.model)
    twins.step()


@on_ranks()
def test_release_memory_leaves_another_model_on_the_same_slots_whole():
    first, second = Twins().train(1), Twins(strategy="zero2").train(1)
    second.evaluate()
    release_memory(first.model)
    second.train(2)
    first.train(2)


@on_ranks()
def test_release_memory_needs_a_whole_sharded_model_at_rest():
    twins = Twins().train(1)
    with pytest.raises(ValueError, match="has sharded"):
        release_memory(twins.plain)
    with pytest.raises(ValueError, match="whole model"):
        release_memory(twins.model.blocks[0])
    hook = twins.model.head.register_forward_hook(lambda *_: release_memory(twins.model))
    with pytest.raises(RuntimeError, match="cannot run during forward"):
        twins.backward()
    hook.remove()
    twins.train(1)


@on_ranks()
def test_a_model_that_only_evaluates_has_no_slot_for_gradients():
    forget_slots()
    twins = Twins(mp_policy=BF16)
    twins.evaluate()
    evaluating = summary(twins.model).buffer_bytes
    assert summary(twins.train(2).model).buffer_bytes >= evaluating + BLOCK_BYTES
