"""On shm, large gradients are summed without a copy of a rank's own rows, to the same bits."""

import contextlib
import gc
import weakref

import numpy
import pytest
import torch
import torch.distributed as dist
from fsdp_harness import (
    BF16,
    WIDTH,
    Block,
    Net,
    Twins,
    awkward_widths,
    batch,
    forget_slots,
    on_ranks,
    raise_memory_error,
    spy,
    square_loss,
    tiny_direct_sums,
)
from mfsdp_comm import shared_backend
from mfsdp_fsdp2 import MixedPrecisionPolicy, fully_shard
from mfsdp_fsdp2._state.cpu import CpuReducer
from mfsdp_fsdp2._state.references import take_exclusively
from mfsdp_fsdp2._state.unit import unit_of
from mfsdp_layout import BlockAtomic, RowAtomic, TensorAtomic
from torch import nn
from torch.distributed.tensor import Shard


@contextlib.contextmanager
def direct_sums(tiny=True):
    """Yields a function that counts those started since it was last called."""
    with contextlib.ExitStack() as stack:
        if tiny:
            stack.enter_context(tiny_direct_sums())
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        calls = spy(patch, shared_backend("shm"), "reduce_scatter_with")

        def count():
            units = {kwargs["tag"] for _, kwargs, _ in calls}
            calls.clear()  # they hold gradients
            return len(units)

        yield count


class Odd(Block):
    """A scalar, an empty tensor, and a prime row width."""

    def __init__(self):
        super().__init__(hidden=37)
        self.gain, self.none = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.empty(0, 3))

    def forward(self, x):
        return super().forward(x) * self.gain + self.none.sum()


def partly_frozen():
    model = Net()
    for block in model.blocks:
        block.up.weight.requires_grad_(False)
    return model


CASES = {
    "rows": (Net, {"placement": RowAtomic()}),
    "blocks": (Net, {"placement": BlockAtomic(5)}),
    "tensors": (Net, {"placement": TensorAtomic()}),
    "odd": (lambda: Net(block=Odd), {}),
    "frozen": (partly_frozen, {}),
    "mixed precision": (Net, {"mp_policy": BF16}),
    "zero2": (Net, {"strategy": "zero2"}),
}


def local_gradients(model):
    square_loss(model, batch(dist.get_rank()), 0).backward()
    found = [each.grad.to_local().clone() for each in model.parameters() if each.requires_grad]
    model.zero_grad()
    return found


@pytest.mark.parametrize("case", CASES)
@on_ranks(2, 3)
def test_it_equals_an_unsharded_run_and_gives_the_bits_of_the_usual_way(case):
    build, options = CASES[case]
    with direct_sums() as count:
        twins = Twins(build, backend="shm", **options)
        for _ in range(3):
            twins.train(1)
            assert count() == 5
        direct = local_gradients(twins.model)
        assert count() == 5
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(CpuReducer, "_can_sum_directly", lambda *_: False)
            torch.testing.assert_close(direct, local_gradients(twins.model), rtol=0, atol=0)
        assert count() == 0


@on_ranks(3)
def test_it_sums_each_of_two_lanes():
    with direct_sums() as count:
        twins = Twins(awkward_widths, fully_shard, placement=BlockAtomic(128), backend="shm")
        twins.train(2)
        assert len(unit_of(twins.model).groups[0].layout.lanes) == 2
        assert count() == 1


@on_ranks()
def test_small_layers_do_not_take_it():
    with direct_sums(tiny=False) as count:
        Twins(backend="shm").train(1)
        assert count() == 0


@on_ranks()
def test_large_layers_take_it_and_their_own_rows_never_reach_the_slot():
    forget_slots("shm")
    backend = shared_backend("shm")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(backend), "discard", lambda _, memory: memory.fill_(0xFF))
        original, untouched = type(backend).reduce_scatter_with, []

        def inspecting(self, add_up, full, **options):
            untouched.append(bool(full.chunk(2)[self.rank].isnan().all()))
            return original(self, add_up, full, **options)

        patch.setattr(type(backend), "reduce_scatter_with", inspecting)
        Twins(lambda: Net(2, lambda: Block(hidden=20_000)), backend="shm").train(2)
    assert len(untouched) >= 4
    assert all(untouched)
    forget_slots("shm")


OTHER_WAYS = {
    "rounds to 16 bits": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)},
    "cuts columns": {"shard_placement_fn": lambda each: Shard(each.ndim - 1)},
    "is not shm": {"backend": "torch"},
}


@pytest.mark.parametrize("reason", OTHER_WAYS)
@on_ranks()
def test_it_is_left_out_where_it_does_not_fit(reason):
    with direct_sums() as count:
        Twins(**{"backend": "shm", **OTHER_WAYS[reason]}).train(2)
        assert count() == 0


@on_ranks()
def test_a_reduce_hook_still_sees_the_sums():
    with direct_sums() as count:
        twins = Twins(backend="shm").train(1)
        count()
        for module in (*twins.model.blocks, twins.model):
            module.set_all_reduce_hook(lambda lane: lane.mul_(2))
        twins.divisor /= 2
        twins.train(1)
        assert count() == 0


@pytest.mark.parametrize("sync", [True, False])
@on_ranks(2, 3)
def test_microbatches_add_up(sync):
    with direct_sums() as count:
        twins = Twins(backend="shm")
        twins.divisor = 5
        for module in (*twins.model.blocks, twins.model):
            module.set_gradient_divide_factor(5)
        for _ in range(2):
            twins.model.set_requires_gradient_sync(sync)
            twins.backward()
            assert count() == (5 if sync else 0)
            twins.model.set_requires_gradient_sync(True)
            twins.backward()
            assert count() == 0  # the store is no longer blank
            twins.step()


class Optional(Block):
    skips = False

    def forward(self, x):
        return x + self.norm(x) if self.skips else super().forward(x)


def loss_that_skips_on_rank_one(model, x, rank):
    model.blocks[1].skips = rank == 1
    return square_loss(model, x, rank)


@on_ranks(2, 3)
def test_a_rank_that_lacks_a_gradient_takes_the_usual_way_beside_its_peers():
    with direct_sums() as count:
        Twins(lambda: Net(block=Optional), backend="shm").train(2, loss_that_skips_on_rank_one)
        assert count() == (4 if dist.get_rank() == 1 else 5)


class Explaining(Block):
    """Can run a backward of its own inside its forward."""

    nested = None

    def forward(self, x):
        if self.nested:
            self.nested.pop().backward()
        return super().forward(x)


# With every weight gathered, nothing waits between a sum's start and the next unit's end.
PENDING = {"backend": "shm", "reshard_after_forward": False}


@pytest.mark.parametrize("inside_a_forward", [False, True])
@on_ranks()
def test_a_sum_in_flight_when_backward_fails_is_dropped(inside_a_forward):
    with direct_sums() as count:
        twins = Twins(lambda: Net(block=Explaining), **PENDING).train(1)
        count()
        hook = twins.model.blocks[2].up.register_full_backward_hook(raise_memory_error)
        loss = twins.model(torch.ones(WIDTH)).sum()
        hook.remove()
        twins.model.blocks[3].nested = [loss] if inside_a_forward else None
        with pytest.raises(MemoryError):
            (twins.model(torch.ones(WIDTH)) if inside_a_forward else loss).backward()
        assert count() == 1
        twins.train(2)


SHAPE = (WIDTH, WIDTH)
# A workspace, and how a kernel's wrapper would show it as a tensor.
WORKSPACES = {
    "tensor": (lambda: torch.empty(SHAPE), lambda kept: kept.view(SHAPE)),
    "numpy": (lambda: numpy.empty(SHAPE, "float32"), torch.from_numpy),
    "storage": (
        lambda: torch.empty(SHAPE).untyped_storage(),
        lambda kept: torch.empty(0).set_(kept, 0, SHAPE),
    ),
    "grad": (lambda: torch.empty(SHAPE), lambda kept: kept),
}


class IntoWorkspace(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, workspace):
        context.saved = x, weight, workspace
        return x @ weight.t()

    @staticmethod
    def backward(context, gradient):
        x, weight, workspace = context.saved
        del context.saved
        result = torch.mm(gradient.t(), x, out=workspace())
        if result is workspace():
            weight.grad, result = result, None
        return gradient @ weight, result, None


class Fused(nn.Module):
    workspace = None

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(SHAPE) / 4)

    def forward(self, x):
        if self.workspace is None:
            return x @ self.weight.t()
        return IntoWorkspace.apply(x, self.weight, self.workspace)


@pytest.mark.parametrize("kind", WORKSPACES)
@on_ranks()
def test_layers_may_write_their_gradients_into_one_workspace(kind):
    make, show = WORKSPACES[kind]
    kept = make()
    with direct_sums() as count:
        twins = Twins(lambda: Net(block=Fused), **PENDING)
        for block in twins.model.blocks:
            block.workspace = lambda: show(kept)
        twins.train(2)
        assert count() == 5


@on_ranks()
def test_slots_do_not_keep_a_dead_models_gradients():
    with tiny_direct_sums():
        survivor, twins = Twins(backend="shm").train(1), Twins(backend="shm")
        twins.backward()
        storages = [
            weakref.ref(each.grad.to_local().untyped_storage()) for each in twins.model.parameters()
        ]
        del twins
        gc.collect()
        assert not any(storage() is not None for storage in storages)
        survivor.train(1)


@on_ranks()
def test_autograds_gradients_are_freed_by_the_end_of_backward():
    with tiny_direct_sums():
        twins, storages = Twins(backend="shm"), []

        def note(gradient):
            storages.append(weakref.ref(gradient.untyped_storage()))

        def watch(module, _):
            module.weight.register_hook(note)

        for block in twins.model.blocks:
            block.up.register_forward_pre_hook(watch)
        twins.backward()
        assert [storage() for storage in storages] == [None] * 4


def test_only_gradients_that_someone_else_holds_are_copied():
    local = {0: torch.ones(2, 3), 1: torch.ones(2, 3)}
    addresses, kept = [each.data_ptr() for each in local.values()], local[1]
    taken = take_exclusively(local)
    assert [each.data_ptr() in addresses for each in taken] == [True, False]
    kept.zero_()
    assert [each.tolist() for each in taken] == [[1] * 6] * 2
