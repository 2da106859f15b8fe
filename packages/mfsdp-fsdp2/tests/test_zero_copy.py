"""Weights are views of a few fixed slots, and memory is reused only when that is safe."""

import gc
import os
import weakref

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import (
    BF16,
    WIDTH,
    Block,
    Net,
    Twins,
    assert_same,
    batch,
    forget_slots,
    on_ranks,
    shard_blocks,
    spy,
    square_loss,
)
from mfsdp_comm import CommunicationError, shared_backend
from mfsdp_comm.testing import LateBackend
from mfsdp_fsdp2 import fully_shard, summary
from mfsdp_fsdp2._device.streams import InFlight
from torch import nn


def lies_in(tensor, buffer):
    start = tensor.data_ptr() - buffer.data_ptr()
    return 0 <= start <= buffer.nbytes - tensor.nbytes


@pytest.mark.parametrize("backend", ["torch", "shm"])
@pytest.mark.parametrize("options", [{}, {"mp_policy": BF16}, {"strategy": "zero2"}], ids=str)
@on_ranks()
def test_a_steady_step_reads_weights_in_place_and_allocates_nothing(backend, options):
    forget_slots(backend)
    with pytest.MonkeyPatch.context() as patch:
        allocations = spy(patch, shared_backend(backend), "allocate")
        gathers = spy(patch, shared_backend(backend), "all_gather")
        reductions = spy(patch, shared_backend(backend), "reduce_scatter")
        model = shard_blocks(Net(6), backend=backend, **options)
        checked = []

        def check(name, module):
            output = [args[0] for args, kwargs, _ in gathers if kwargs["tag"].startswith(name)][-1]
            checked.extend(lies_in(each, output) for each in module.parameters())

        for index, block in enumerate(model.blocks):
            block.register_forward_pre_hook(
                lambda m, _, i=index: check(f"gather of 'blocks.{i}'", m)
            )
        model.head.register_forward_pre_hook(lambda m, _: check("gather of the root", m))
        planned = None
        for _ in range(3):
            loss = square_loss(model, batch(), 0)
            planned = planned or len(allocations)
            loss.backward()
            torch.optim.SGD(model.parameters()).step()
    assert len(checked) == 3 * (6 * 5 + 2) and all(checked)
    assert len(allocations) == planned <= (8 if "strategy" in options else 5)
    slots = [memory for _, _, memory in allocations]
    for args, _, _ in gathers + reductions:
        assert all(any(lies_in(tensor, slot) for slot in slots) for tensor in args)


@on_ranks()
def test_gathers_are_issued_one_unit_ahead_from_the_second_step():
    model, seen = shard_blocks(Net(6), backend="torch"), []
    square_loss(model, batch(), 0).backward()
    with pytest.MonkeyPatch.context() as patch:
        gathers = spy(patch, shared_backend("torch"), "all_gather")

        def note(*_):
            seen.append(gathers[-1][1]["tag"].split("'")[1])

        model.blocks[1].up.register_forward_pre_hook(note)
        model.blocks[1].up.register_full_backward_pre_hook(note)
        square_loss(model, batch(), 0).backward()
    assert seen == ["blocks.2", "blocks.0"]


@pytest.mark.parametrize(
    "strategy, gathers, reductions", [("zero1", 7, 7), ("zero2", 7, 21), ("zero3", None, 21)]
)
@on_ranks()
def test_what_each_strategy_sends_in_a_step_of_three_microbatches(strategy, gathers, reductions):
    twins = Twins(lambda: Net(6), strategy=strategy, backend="torch").train(1)
    with pytest.MonkeyPatch.context() as patch:
        gathered = spy(patch, shared_backend("torch"), "all_gather")
        reduced = spy(patch, shared_backend("torch"), "reduce_scatter")
        for _ in range(3):
            twins.backward()
        twins.step()
    assert len(reduced) == reductions
    assert len(gathered) == gathers if gathers else len(gathered) > 21


@on_ranks()
def test_a_weight_read_after_its_release_raises():
    model, kept = shard_blocks(Net()), []
    model.blocks[0].up.register_forward_pre_hook(
        lambda module, _: kept.extend([module.weight, module.weight.detach(), module.weight.data])
    )
    model(batch())
    for weight in kept:
        assert weight.shape == (48, WIDTH)
        for read in (torch.sum, torch.clone, lambda w: w * 2, lambda w: batch() @ w.t()):
            with pytest.raises(RuntimeError, match="after mfsdp released it"):
                read(weight)


class Stashing(Block):
    def forward(self, x):
        self.before = self.norm(x).square().mean()
        output = super().forward(x)
        self.after = self.up(output).square().mean()
        return output


@on_ranks()
def test_auxiliary_losses_beside_the_output_train():
    def loss(model, x, rank):
        return square_loss(model, x, rank) + sum(b.before + b.after for b in model.blocks)

    Twins(lambda: Net(block=Stashing), backend=LateBackend).train(2, loss)


def bypassing_loss(model, x, rank):
    model(x)
    return model.blocks[0].before


@on_ranks()
def test_a_loss_that_bypasses_a_released_units_output_raises():
    twins = Twins(lambda: Net(block=Stashing))
    with pytest.raises(RuntimeError, match="but not the unit's output"):
        bypassing_loss(twins.model, batch(), 0).backward()
    twins.train(1)


@on_ranks()
def test_a_loss_that_bypasses_a_gathered_units_output_trains():
    Twins(lambda: Net(block=Stashing), reshard_after_forward=False).train(2, bypassing_loss)


@on_ranks()
def test_a_missing_wait_is_caught_by_the_hostile_backend():
    twins = Twins(backend=LateBackend)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InFlight, "wait", lambda self: None)
        with pytest.raises(CommunicationError, match=r"wait\(\)"):
            twins.backward()


KEEPERS = {
    "grad": lambda gradient: gradient,
    "detached": torch.detach,
    "local": lambda gradient: gradient.to_local(),
    "base": lambda gradient: gradient.to_local()._base,
}


@pytest.mark.parametrize("keep", KEEPERS)
@on_ranks()
def test_a_gradient_kept_after_zero_grad_is_not_overwritten(keep):
    twins = Twins()
    twins.backward()
    gradient = twins.model.head.weight.grad
    kept = KEEPERS[keep](gradient)
    del gradient
    before = kept.clone()
    twins.model.head.weight.grad = twins.plain.head.weight.grad = None
    twins.backward()
    twins.step()
    twins.train(1)
    assert_same(kept, before, atol=0, rtol=0)


@on_ranks()
def test_gradient_memory_is_reused_once_released():
    twins, addresses = Twins(), set()
    for _ in range(3):
        twins.backward()
        addresses.add(twins.model.blocks[0].up.weight.grad._local_tensor.untyped_storage()._cdata)
        twins.step()
    assert len(addresses) == 1


@on_ranks()
def test_cleared_gradients_take_no_memory_until_backward_reaches_them():
    twins, sizes = Twins(), []
    twins.backward()
    storage = weakref.ref(twins.model.blocks[0].up.weight.grad._local_tensor.untyped_storage())
    twins.step()
    block = twins.model.blocks[1]
    block.up.register_forward_pre_hook(lambda *_: sizes.append(storage().nbytes()))
    block.up.register_full_backward_pre_hook(lambda *_: sizes.append(storage().nbytes()))
    twins.backward()
    assert sizes == [0, 0]
    twins.backward()
    assert min(sizes[2:]) > 0
    twins.step()


@pytest.mark.parametrize("keep", ["grad", "local"])
@on_ranks()
def test_a_weakly_held_gradient_keeps_its_values_until_it_dies(keep):
    twins = Twins()
    twins.backward()
    reference = weakref.ref(KEEPERS[keep](twins.model.head.weight.grad))
    before = reference().clone()
    twins.step()
    twins.evaluate()
    assert_same(reference(), before, atol=0, rtol=0)
    twins.train(1)
    assert reference() is None


@on_ranks()
def test_a_gradient_given_other_memory_leaves_both_memories_to_the_user():
    twins = Twins()
    twins.backward()
    gradient = twins.model.head.weight.grad
    kept = gradient.to_local()
    before = kept.clone()
    gradient.data = gradient.clone()
    del gradient
    twins.step()
    twins.train(2)
    assert_same(kept, before, atol=0, rtol=0)


@on_ranks()
def test_blocks_without_a_sharded_parent_share_slots():
    def shard(model):
        for block in model.blocks:
            fully_shard(block, reshard_after_forward=True, backend="torch")

    def build():
        model = Net(12)
        model.first, model.head = nn.Identity(), nn.Identity()
        return model

    forget_slots("torch")
    twins = Twins(build, shard).train(2)
    block_bytes = 4 * sum(each.numel() for each in twins.plain.blocks[0].parameters())
    assert summary(twins.model).buffer_bytes < 4 * block_bytes


def footprint():
    with open("/proc/self/statm") as statm, open("/proc/self/maps") as maps:
        resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return resident, len(os.listdir("/proc/self/fd")), sum("memfd" in line for line in maps)


def assert_flat(before):
    resident, descriptors, mappings = footprint()
    assert resident - before[0] < 4 * 2**20
    assert (descriptors, mappings) == before[1:], (descriptors, mappings, before)


@on_ranks()
def test_memory_and_descriptors_stay_flat_over_1000_steps():
    model = shard_blocks(Net(1))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step in range(1020):
        if step == 20:
            gc.collect()
            # In this order, since listing the objects takes megabytes that malloc keeps.
            objects, before = len(gc.get_objects()), footprint()
        square_loss(model, batch(), 0).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_flat(before)
    assert len(gc.get_objects()) - objects < 1000


@pytest.mark.parametrize("last_call", ["forward", "backward", "unreduced"])
@on_ranks()
def test_50_dropped_models_are_freed_without_the_cycle_collector(last_call):
    def use_and_drop():
        model = shard_blocks(Net(2, lambda: Block(2048)))
        model.set_requires_gradient_sync(last_call != "unreduced")
        loss = square_loss(model, batch(), 0)
        if last_call != "forward":
            loss.backward()
        return weakref.ref(model.blocks[0].up.weight._local_tensor.untyped_storage())

    forget_slots()  # or models that die gathered would use up earlier tests' free slots
    for _ in range(2):
        use_and_drop()
        gc.collect()
    dist.barrier()
    gc.disable()
    try:
        before = footprint()
        assert all(use_and_drop()() is None for _ in range(50))
        dist.barrier()
        assert_flat(before)
    finally:
        gc.enable()
