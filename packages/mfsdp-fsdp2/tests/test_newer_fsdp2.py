"""What FSDP2 gained after torch 2.13. Where the installed one has it, it takes the same test."""

import dataclasses
import gc

import mfsdp_fsdp2
import pytest
import torch
import torch.distributed as dist
from fsdp_harness import (
    BACKENDS,
    WIDTH,
    Block,
    Net,
    Twins,
    assert_same,
    batch,
    forget_slots,
    mesh_2d,
    on_ranks,
    seeded,
    spy,
    tiny_direct_sums,
)
from mfsdp_comm import shared_backend
from mfsdp_comm.testing import LateBackend
from mfsdp_fsdp2 import MixedPrecisionPolicy, fully_shard, summary
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

POLICY_FIELDS = {each.name for each in dataclasses.fields(MixedPrecisionPolicy)}
with_overrides = pytest.mark.skipif(
    "param_dtype_override_fn" not in POLICY_FIELDS, reason="this torch has no such policy"
)
with_grad_dtype = pytest.mark.skipif(torch.__version__ < (2, 15), reason="new in torch 2.15")


def beside_stock(method=None):
    lacks = method is not None and not hasattr(fsdp.FSDPModule, method)
    stock = pytest.param("torch", marks=pytest.mark.skipif(lacks, reason=f"torch has no {method}"))
    return pytest.mark.parametrize("library", ["mfsdp", stock])


def twins_of(library, build=Net, **options):
    def shard(model, **options):
        for each in (*model.blocks, model):
            (fsdp if library == "torch" else mfsdp_fsdp2).fully_shard(each, **options)

    options.setdefault("mesh", init_device_mesh("cpu", (dist.get_world_size(),)))
    if library == "mfsdp":
        options.setdefault("backend", LateBackend)
    return Twins(build, shard, **options)


def test_every_field_of_the_policy_is_known():
    served = {"param_dtype", "reduce_dtype", "output_dtype", "cast_forward_inputs"}
    assert POLICY_FIELDS - {"param_dtype_override_fn"} == served


# finalize_backward


def accumulate(twins):
    """Two microbatches that communicate no gradient, and then sync is back on."""
    twins.model.set_manual_backward_finalization(True)
    twins.model.set_requires_gradient_sync(False)
    twins.model.set_reshard_after_backward(False)
    twins.backward()
    twins.backward()
    twins.model.set_requires_gradient_sync(True)
    twins.model.set_reshard_after_backward(True)


@beside_stock("finalize_backward")
@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(2, 4)
def test_finalizing_reduces_and_reshards(library, async_op):
    twins = twins_of(library, **({"mesh": mesh_2d()} if dist.get_world_size() == 4 else {}))
    twins.model.set_manual_backward_finalization(True)
    twins.model.finalize_backward()  # does nothing before the first forward
    for _ in range(2):
        accumulate(twins)
        handle = twins.model.finalize_backward(async_op=async_op)
        assert (handle is None) != async_op
        if async_op:
            assert isinstance(handle, getattr(fsdp, "GradientReductionHandle", object))
            handle.wait()
            handle.wait()
        assert all(isinstance(each, DTensor) for each in twins.model.parameters())
        twins.step()
    twins.backward()  # with sync on throughout
    twins.model.finalize_backward()
    twins.step()


@pytest.mark.parametrize("backend", BACKENDS)
@on_ranks()
def test_reductions_happen_in_finalize_and_nowhere_else(backend):
    with tiny_direct_sums(), pytest.MonkeyPatch.context() as patch:
        twins = twins_of("mfsdp", backend=BACKENDS[backend])
        opened = shared_backend(BACKENDS[backend])
        calls, gathers = spy(patch, opened, "reduce_scatter"), spy(patch, opened, "all_gather")
        accumulate(twins)
        twins.model.set_requires_gradient_sync(False)
        twins.model.set_reshard_after_backward(False)
        gathers.clear()
        twins.model.finalize_backward()
        twins.backward()
        assert not calls and not gathers
        twins.model.set_requires_gradient_sync(True)
        twins.model.set_reshard_after_backward(True)
        twins.model.finalize_backward()
        assert len(calls) >= 5
        calls.clear()
        twins.evaluate()
        twins.step()
        assert gathers and not calls


@pytest.mark.parametrize("instead", ["read", "clear", "go on"])
@on_ranks()
def test_a_handle_that_is_waited_for_too_late(instead):
    twins = twins_of("mfsdp")
    twins.model.set_reduce_scatter_max_input_buffers(3)
    accumulate(twins)
    handle = twins.model.finalize_backward(async_op=True)
    if instead == "read":
        twins.assert_gradients()
    elif instead == "clear":
        twins.zero_grad()
    twins.backward()
    handle.wait()
    twins.step()


@on_ranks()
def test_gradients_cleared_before_finalizing_stay_cleared():
    twins = twins_of("mfsdp")
    accumulate(twins)
    for each in twins:
        each.blocks[0].zero_grad()
        each.head.bias.grad = None
    twins.model.finalize_backward()
    twins.assert_gradients()
    twins.train(1)


@on_ranks(4)
def test_finalizing_without_the_all_reduce_leaves_it_for_later():
    twins = twins_of("mfsdp", mesh=mesh_2d())
    accumulate(twins)
    twins.model.set_requires_all_reduce(False)
    twins.model.finalize_backward()
    twins.step()


@beside_stock("finalize_backward")
@on_ranks()
def test_misplaced_finalization_is_refused(library):
    twins = twins_of(library).train(1)
    model = twins.model
    with pytest.raises(RuntimeError, match=r"set_manual_backward_finalization\(True\)"):
        model.finalize_backward()
    with pytest.raises(RuntimeError, match="on the root"):
        model.blocks[0].set_manual_backward_finalization(True)
    with pytest.raises(RuntimeError, match="on the root"):
        model.blocks[0].finalize_backward()
    accumulate(twins)
    handle = model.finalize_backward(async_op=True)
    model.reset_iter_state()
    with pytest.raises(RuntimeError, match=r"discarded|invalidated"):
        handle.wait()
    twins.zero_grad()
    hidden = model(batch())
    hidden.register_hook(lambda _: model.finalize_backward())
    with pytest.raises(RuntimeError, match=r"after (forward and )?backward"):
        hidden.sum().backward()


@on_ranks()
def test_ranks_that_finalize_with_different_settings():
    twins = twins_of("mfsdp")
    accumulate(twins)
    twins.model.set_requires_gradient_sync(dist.get_rank() == 0)
    with pytest.raises(RuntimeError, match="Ranks disagree on gradient sync"):
        twins.model.finalize_backward()


# Memory and streams


@beside_stock("set_keep_unsharded_storage")
@on_ranks()
def test_kept_storage_has_one_address_for_each_weight(library):
    twins, seen = twins_of(library), {}

    def note(layer, *_):
        seen.setdefault(layer, set()).add(layer.weight.data_ptr())

    for block in twins.model.blocks:
        block.up.register_forward_hook(note)
        block.up.register_full_backward_pre_hook(note)
    twins.model.set_keep_unsharded_storage(True)
    for order in ([0, 1, 2, 3], [3, 0, 2, 1], [1, 3, 2, 0]):
        twins.train(1, lambda model, x, rank, order=order: model(x, order).square().mean())
        twins.model.set_separate_reduce_scatter_group(False)  # has mfsdp plan its memory again
        assert isinstance(twins.model.blocks[0].up.weight, DTensor)
    assert list(map(len, seen.values())) == [1] * 4 and len(set.union(*seen.values())) == 4


@on_ranks()
def test_kept_storage_is_counted_and_can_be_given_up():
    gc.collect()
    forget_slots(LateBackend)
    twins = twins_of("mfsdp").train(1)
    usual = summary(twins.model).buffer_bytes
    block = twins.model.blocks[0]
    block.set_keep_unsharded_storage(True, recurse=False)
    extra = summary(twins.train(1).model).buffer_bytes - usual
    assert 1 <= extra / sum(each.nbytes for each in twins.plain.blocks[0].parameters()) < 1.5
    block.set_keep_unsharded_storage(False)
    assert summary(twins.train(1).model).buffer_bytes == usual
    twins.model.set_keep_unsharded_storage(True)
    block.set_keep_unsharded_storage(dist.get_rank() == 0)
    with pytest.raises(ValueError, match="keep_unsharded_storage"):
        twins.model(batch())


@beside_stock("set_unshard_in_current_stream")
@on_ranks()
def test_the_stream_methods_on_a_cpu(library):
    twins = twins_of(library)
    twins.model.set_unshard_in_current_stream(True)
    assert isinstance(twins.train(2).model.get_all_gather_copy_in_stream(), torch.cpu.Stream)


# Custom communication


@beside_stock("set_custom_all_reduce")
@on_ranks(4)
def test_a_custom_all_reduce(library):
    twins, groups = twins_of(library, mesh=mesh_2d()).train(1), []

    def doubling(tensor, group, op, async_op=False):
        groups.append(dist.get_process_group_ranks(group))
        return dist.all_reduce(tensor.mul_(2), op, group, async_op)

    units = (twins.model, *twins.model.blocks)
    for each in units:
        each.set_custom_all_reduce(doubling)
    twins.divisor = 2
    twins.model.set_requires_all_reduce(False)
    twins.backward()
    assert not groups
    twins.model.set_requires_all_reduce(True)
    twins.train(1)
    assert groups and all(each == [twins.rank % 2, twins.rank % 2 + 2] for each in groups)
    for each in units:
        each.set_custom_all_reduce(None)
    twins.divisor = 4
    twins.train(1)
    with pytest.raises(ValueError, match="requires a replication mesh"):
        twins_of(library).model.set_custom_all_reduce(doubling)
    if library == "mfsdp":
        spread = fully_shard(Block(), mesh=mesh_2d(), spread_optimizer=True)
        with pytest.raises(ValueError, match="without spread_optimizer"):
            spread.set_custom_all_reduce(doubling)


def weighted_by_owner(gradients, *, shard_dims, world_size):
    """FSDP2's packing, but what goes to rank r is multiplied by r + 1."""

    def copy_in(buffer):
        assert not torch.is_grad_enabled()
        for rank, row in enumerate(buffer.view(world_size, -1)):
            shards = []
            for gradient, dim in zip(gradients, shard_dims, strict=True):
                padding = [0, 0] * (gradient.ndim - dim - 1) + [0, -gradient.size(dim) % world_size]
                shards.append(nn.functional.pad(gradient, padding).chunk(world_size, dim)[rank])
            row.copy_(torch.cat([each.flatten() for each in shards]) * (rank + 1))

    return copy_in


@beside_stock("set_reduce_scatter_input_fn")
@on_ranks(3)
def test_a_reduce_scatter_input_fn_fills_fsdp2s_buffer(library):
    def dim_of(parameter):
        return int(parameter.shape == (48, WIDTH))

    twins = twins_of(library, shard_placement_fn=lambda each: Shard(dim_of(each)))
    twins.model.set_reduce_scatter_input_fn(weighted_by_owner)
    twins.model.blocks[1].set_reduce_scatter_input_fn(None)
    twins.backward()
    for name, parameter in twins.plain.named_parameters():
        for rank, chunk in enumerate(parameter.grad.chunk(3, dim_of(parameter))):
            chunk.mul_(1 if name.startswith("blocks.1") else rank + 1)
    twins.step()
    twins.model.set_reduce_scatter_input_fn(None)
    twins.train(1)


@on_ranks()
def test_a_reduce_scatter_input_fn_with_scalars_and_unused_parameters():
    class Odd(Block):
        def __init__(self):
            super().__init__()
            self.gain, self.unused = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.ones(3))

        def forward(self, x):
            return super().forward(x) * self.gain

    twins = twins_of("mfsdp", lambda: Net(1, Odd))
    twins.model.blocks[0].set_reduce_scatter_input_fn(weighted_by_owner)
    twins.backward()
    for parameter in twins.plain.blocks[0].parameters():
        if parameter.ndim and parameter.grad is not None:
            parameter.grad.chunk(2)[1].mul_(2)
    twins.step()
    with pytest.raises(TypeError, match="a function or None"):
        twins.model.set_reduce_scatter_input_fn("native")


# Precision


class Gated(nn.Module):
    """Its gate needs more digits than bfloat16 has."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(1 + torch.rand(WIDTH) / 512)
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / 4)

    def forward(self, x):
        return (x @ self.weight).float() * (self.gate - 1) * 512


def keeping_vectors(**options):
    def choose(parameter):  # a new function, at another address on each rank
        return parameter.dtype if parameter.ndim == 1 else None

    return MixedPrecisionPolicy(torch.bfloat16, param_dtype_override_fn=choose, **options)


@with_overrides
@beside_stock()
@on_ranks()
def test_an_override_keeps_a_parameters_dtype(library):
    shard = fsdp.fully_shard if library == "torch" else fully_shard
    model, plain = seeded(Gated), seeded(Gated)
    mesh = init_device_mesh("cpu", (2,))
    shard(model, mesh=mesh, mp_policy=keeping_vectors(reduce_dtype=torch.float32))
    output = model(batch(dist.get_rank()))
    output.square().mean().backward()
    for rank in range(2):
        weights = {"gate": plain.gate, "weight": plain.weight.bfloat16()}
        expected = torch.func.functional_call(plain, weights, batch(rank).bfloat16())
        (expected.square().mean() / 2).backward()
        if rank == dist.get_rank():
            assert_same(output, expected)
    assert_same(model.gate.grad, plain.gate.grad)
    assert_same(model.weight.grad, plain.weight.grad)


@with_overrides
@on_ranks()
def test_bad_overrides_are_refused_on_every_rank():
    first = dist.get_rank() == 0
    for answer, message in (
        (torch.float16, "returned torch.float16 for 'gate'"),
        ("float32" if first else None, "On rank 0: .* returned 'float32'"),
        (torch.float32 if first else None, "disagree on parameter 'gate'.*override_fn"),
    ):
        policy = MixedPrecisionPolicy(torch.bfloat16, param_dtype_override_fn=lambda _, a=answer: a)
        with pytest.raises(ValueError, match=message):
            fully_shard(Gated(), mp_policy=policy)


@beside_stock()
@on_ranks()
def test_the_default_reduce_dtype_is_the_installed_torchs(library):
    """The sum of 256 and 1 is 256 in bfloat16."""
    shard = fsdp.fully_shard if library == "torch" else fully_shard
    layer = nn.Linear(2, 2, bias=False)
    shard(layer, mesh=init_device_mesh("cpu", (2,)), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    layer(torch.full((1, 2), 256.0 ** dist.get_rank())).sum().backward()
    mean = 128.5 if torch.__version__ >= (2, 15) else 128.0
    assert_same(layer.weight.grad, torch.full((2, 2), mean))


@with_grad_dtype
@on_ranks()
def test_a_gradient_dtype_of_its_own_is_refused():
    layer = nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16)
    layer.weight.grad_dtype = torch.float32
    with pytest.raises(ValueError, match=r"'weight' has grad_dtype=torch\.float32"):
        fully_shard(layer)
    fully_shard(layer.float())
    layer.bias.grad_dtype = torch.bfloat16
    with pytest.raises(ValueError, match=r"'bias' has grad_dtype=torch\.bfloat16"):
        layer(batch())
