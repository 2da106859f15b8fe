"""AdamW8bit: close to torch's AdamW, and equal to itself unsharded, bit for bit."""

import copy
import functools
import importlib.util
import io
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from fsdp_harness import Twins, assert_same, assert_same_rows, mesh_2d, on_ranks, seeded, whole
from hypothesis import given, settings
from hypothesis import strategies as st
from mfsdp_comm.testing import ranks
from mfsdp_fsdp2 import fully_shard
from mfsdp_fsdp2._bench.llama import build_llama
from mfsdp_fsdp2._bench.workloads import Workload
from mfsdp_fsdp2._tensor import ShardedDTensor
from mfsdp_fsdp2.optim import AdamW8bit, _blocks, _moment_codes
from mfsdp_layout import BlockAtomic, TensorAtomic
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

EXACT = {"rtol": 0, "atol": 0}
SHAPES = [(65, 40), (7, 601), (5, 33, 3, 3), (1, 9), (9, 1), (0, 4), (4, 0), (37,), ()]


class Tensors(nn.Module):
    def __init__(self, shapes=SHAPES, dtype=torch.float32):
        super().__init__()
        self.all = nn.ParameterList(torch.randn(shape).to(dtype) for shape in shapes)


def train(model, optimizer, seeds, transpose=False):
    """Gradients span six decades, and the first parameter misses one."""
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        for each in model.parameters():
            shape = each.shape[::-1] if transpose else each.shape
            sizes = torch.logspace(-4, 2, shape.numel()).view(shape)
            gradient = (torch.randn(shape, generator=generator) * sizes).to(each.dtype)
            if type(each) is DTensor:
                mesh, placements = each.device_mesh, each.placements
                gradient = distribute_tensor(gradient, mesh, placements, src_data_rank=None)
            each.grad = torch.empty_like(each).copy_(gradient.T if transpose else gradient)
        if seed == 1:
            model.all[0].grad = None
        optimizer.step()
    return optimizer


def assert_equals_unsharded(model, optimizer, steps, build=Tensors, **options):
    plain = seeded(build)
    theirs = train(plain, AdamW8bit(plain.parameters(), **options), range(steps))
    for actual, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert_same_rows(actual, expected, "weight", **EXACT)
        assert optimizer.state[actual].keys() == theirs.state[expected].keys()
        for key, value in optimizer.state[actual].items():
            assert_same_rows(value, theirs.state[expected][key], key, **EXACT)


def assert_trains_as_unsharded(model, build=Tensors, **options):
    optimizer = train(model, AdamW8bit(model.parameters(), **options), range(3))
    assert_equals_unsharded(model, optimizer, 3, build, **options)
    return optimizer


def relative_error(start, actual, expected):
    return ((whole(actual) - expected).norm() / (expected - start).norm()).item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_ranks(1, 2, 3)
def test_results_do_not_depend_on_world_size_or_placement(dtype):
    build = functools.partial(Tensors, dtype=dtype)
    for placement in (None, BlockAtomic(4), TensorAtomic()):
        model = fully_shard(seeded(build), placement=placement)
        assert_trains_as_unsharded(model, build, amsgrad=placement is None)


@on_ranks(3)
def test_state_has_its_parameters_row_owners():
    model = seeded(Tensors)
    ignored = model.all[1]
    optimizer = assert_trains_as_unsharded(fully_shard(model, ignored_params={ignored}))
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if parameter is ignored or key == "step":
                assert type(value) is torch.Tensor
            else:
                assert type(value) is ShardedDTensor
                assert value._sharding.cuts == parameter._sharding.cuts
    assert optimizer.state[ignored]["exp_avg_scales"].shape == (7, 3)
    assert optimizer.state[model.all[7]]["exp_avg"].dtype == torch.float32


@on_ranks(1, 2, 3)
def test_blocks_follow_columns_where_columns_are_sharded():
    model, plain = seeded(lambda: Tensors([(601, 7)])), Tensors([(7, 601)])
    plain.all[0].data.copy_(model.all[0].T)
    fully_shard(model, shard_placement_fn=lambda _: Shard(1))
    train(model, AdamW8bit(model.parameters()), range(4), transpose=True)
    train(plain, AdamW8bit(plain.parameters()), range(4))
    assert_same(model.all[0], plain.all[0].T, **EXACT)


@on_ranks(4)
def test_equals_unsharded_on_two_dimensional_meshes():
    for spread in (False, True):
        model = fully_shard(seeded(Tensors), mesh=mesh_2d(), spread_optimizer=spread)
        assert_trains_as_unsharded(model)


@on_ranks(4)
def test_tensor_parallelism_may_cut_between_blocks_only():
    mesh = mesh_2d(("dp", "tp"))
    build = functools.partial(Tensors, [(65, 100), (9, 191)])
    model = seeded(build)
    for dim, each in enumerate(model.all):
        model.all[dim] = nn.Parameter(distribute_tensor(each.detach(), mesh["tp"], [Shard(dim)]))
    fully_shard(model, mesh=mesh["dp"])
    with pytest.raises(ValueError, match=r"Tensor parallelism.*block_size that divides 96"):
        AdamW8bit(model.parameters())
    assert_trains_as_unsharded(model, build, block_size=48)


@on_ranks(3)
def test_equals_unsharded_under_stock_fsdp2():
    build = functools.partial(Tensors, [(65, 256), (2, 300), (37,)])
    model = fsdp.fully_shard(seeded(build), mesh=init_device_mesh("cpu", (3,)))
    assert_trains_as_unsharded(model, build)


def test_chunks_and_memory_order_change_nothing():
    model = seeded(Tensors).to(memory_format=torch.channels_last)
    assert not model.all[2].is_contiguous()
    with mock.patch.dict(_blocks._CHUNK_NUMEL, cpu=300):
        optimizer = train(model, AdamW8bit(model.parameters(), block_size=16), range(3))
    assert_equals_unsharded(model, optimizer, 3, block_size=16)


@pytest.mark.parametrize(
    "options",
    [{}, {"amsgrad": True, "betas": (0.8, 0.5)}, {"maximize": True, "eps": 0.1, "weight_decay": 1}],
)
def test_follows_torchs_adamw(options):
    # A single row would put all six decades in one block: the next test covers that.
    shapes = [shape for shape in SHAPES if shape != (1, 9)]
    start, model, plain = (seeded(lambda: Tensors(shapes)) for _ in range(3))
    train(model, AdamW8bit(model.parameters(), **options), range(20))
    train(plain, torch.optim.AdamW(plain.parameters(), **options), range(20))
    for each in zip(start.parameters(), model.parameters(), plain.parameters(), strict=True):
        if each[0].numel():
            assert relative_error(*each) < (0.03 if each[0].ndim > 1 else 1e-3)


def test_gradients_far_below_their_blocks_largest_take_shorter_steps():
    weight = nn.Parameter(torch.zeros(1, 7))
    optimizer = AdamW8bit([weight], lr=0.1, eps=0, weight_decay=0)
    weight.grad = -torch.logspace(0, -6, 7)[None]
    for _ in range(10):
        optimizer.step()
    assert_same(weight[0, :5], torch.ones(5), rtol=0.05, atol=0)  # as far as AdamW goes
    assert ((weight[0, 5:] > 0) & (weight[0, 5:] < 1)).all()


def test_moments_keep_up_with_slow_changes_and_die_away():
    """Rounding to the nearest code would freeze both moments in the second half of this row."""
    ours, theirs = (nn.Parameter(torch.zeros(1, 256)) for _ in range(2))
    optimizers = AdamW8bit([ours], weight_decay=0), torch.optim.AdamW([theirs], weight_decay=0)
    for step in range(1000):
        gradient = torch.logspace(-3, 0, 128).repeat(1, 2)
        gradient[:, 128:] *= (step < 200) + (200 <= step < 800) / 4
        ours.grad = theirs.grad = gradient
        for optimizer in optimizers:
            optimizer.step()
        if step == 900:
            resting = ours[:, 128:].clone()
    assert_same(ours, theirs, rtol=0.06, atol=0)
    assert_same(ours[:, 128:], resting, rtol=0, atol=1e-4)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.floats(0, 2.0**120, width=32), min_size=1, max_size=6),
    st.integers(0, 2**16),
)
def test_squares_are_stored_to_within_an_eighth_or_raised(numbers, step):
    values = torch.tensor(numbers).view(1, 1, -1, 1)
    coded = _moment_codes.Coded(values.to(torch.uint8), torch.zeros(1, 1, 1, 1, dtype=torch.int32))
    _moment_codes.encode_squares(values, coded, _moment_codes.dither_at(step))
    stored, tiny = _moment_codes.decode_squares(coded), torch.finfo().tiny
    assert (stored >= values * 0.875 - tiny).all()
    assert (stored <= (values * 1.125).clamp(min=values.max() / 2**31) + tiny).all()


def test_zero_gradients_move_nothing_and_nan_is_not_hidden():
    weight = nn.Parameter(torch.ones(3, 8))
    optimizer = AdamW8bit([weight], weight_decay=0)
    weight.grad = torch.zeros(3, 8)
    weight.grad[1, 0], weight.grad[2, 0] = 1, torch.nan
    for _ in range(3):
        optimizer.step()
    assert (weight[0] == 1).all() and (weight[1, 1:] == 1).all()
    assert weight[1, 0].item() == pytest.approx(0.997, abs=1e-4)
    assert weight[2, 0].isnan()


@pytest.mark.parametrize("hidden, ffn", [(64, 176), (320, 860)])
def test_a_transformers_state_takes_at_most_27_percent(hidden, ffn):
    workload = Workload("small", hidden, ffn, layers=1, vocabulary=128, tokens=4)
    model = build_llama(workload)
    model(workload.batch(0, 0)).backward()

    def state_bytes(optimizer):
        optimizer.step()
        return sum(each.nbytes for state in optimizer.state.values() for each in state.values())

    ours = state_bytes(AdamW8bit(model.parameters()))
    assert ours <= 0.27 * state_bytes(torch.optim.AdamW(model.parameters()))


@pytest.mark.parametrize("strategy", ["zero1", "zero3"])
@on_ranks(3)
def test_trains_a_model_with_a_closure_and_a_schedule(strategy):
    twins = Twins(optimizer=functools.partial(AdamW8bit, lr=torch.tensor(0.01)), strategy=strategy)
    twins.plain_optimizer = AdamW8bit(twins.plain.parameters(), lr=0.01)
    optimizers = twins.optimizer, twins.plain_optimizer
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
    for _ in range(3):
        assert twins.optimizer.step(lambda: twins.backward() or "loss") == "loss"
        for _, actual, expected in twins.pairs():
            expected.grad = whole(actual.grad)  # a last bit could change a code
        for each in (twins.plain_optimizer, *schedules):
            each.step()
        twins.zero_grad()
    twins.assert_weights()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resumes_at_another_world_size(tmp_path, dtype):
    ranks(2).run(resume_and_save, tmp_path, dtype, 0, None)
    ranks(3).run(resume_and_save, tmp_path, dtype, 2, TensorAtomic())
    ranks(1).run(resume_and_save, tmp_path, dtype, 4, None)


def resume_and_save(folder, dtype, done, placement):
    build = functools.partial(Tensors, dtype=dtype)
    model = fully_shard(seeded(build, seed=done), placement=placement)
    optimizer = AdamW8bit(model.parameters())
    if done:
        state = dict(enumerate(get_state_dict(model, optimizer)))
        dcp.load(state, checkpoint_id=folder / str(done))
        set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
    train(model, optimizer, range(done, done + 2))
    assert_equals_unsharded(model, optimizer, done + 2, build)
    state = dict(enumerate(get_state_dict(model, optimizer)))
    dcp.save(state, checkpoint_id=folder / str(done + 2))


@on_ranks(3)
def test_full_state_moves_between_sharded_and_unsharded_models():
    plain, model = seeded(Tensors), fully_shard(seeded(Tensors))
    saved = io.BytesIO()
    torch.save(train(plain, AdamW8bit(plain.parameters()), [0]).state_dict(), saved)
    train(model, AdamW8bit(model.parameters()), [0])
    first, second = AdamW8bit(model.parameters()), AdamW8bit(model.parameters())
    first.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    full = StateDictOptions(full_state_dict=True)
    state = get_optimizer_state_dict(model, train(model, first, [1]), options=full)
    model.zero_grad()
    set_optimizer_state_dict(model, second, state, options=full)
    assert_equals_unsharded(model, train(model, second, [2]), 3)


def test_state_that_does_not_fit_is_refused():
    model, other = Tensors([(4, 8)]), Tensors([(8, 4)])
    optimizer = train(model, AdamW8bit(model.parameters()), [0])
    with pytest.raises(ValueError, match="not saved by mfsdp's AdamW8bit"):
        optimizer.load_state_dict(torch.optim.AdamW(model.parameters()).state_dict())
    with pytest.raises(ValueError, match=r"'exp_avg_codes' has shape \(4, 8\)"):
        AdamW8bit(other.parameters()).load_state_dict(copy.deepcopy(optimizer.state_dict()))


@pytest.mark.parametrize(
    "name, value",
    [
        *[(name, True) for name in ("foreach", "fused", "capturable", "differentiable")],
        *[(name, -1) for name in ("lr", "eps", "weight_decay", "block_size")],
        ("betas", (0.9, 1.0)),
    ],
)
def test_bad_arguments_are_named(name, value):
    parameters = [nn.Parameter(torch.ones(2, 2))]
    with pytest.raises(ValueError, match=name):
        AdamW8bit(parameters, **{name: value})
    with pytest.raises(ValueError, match=name):
        AdamW8bit([{"params": parameters, name: value}])


def test_complex_parameters_and_sparse_gradients_are_refused():
    with pytest.raises(ValueError, match="complex"):
        AdamW8bit([nn.Parameter(torch.ones(2, 2, dtype=torch.complex64))])
    table = nn.Embedding(4, 4, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="sparse=False"):
        AdamW8bit(table.parameters()).step()


@pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="needs torchao")
@on_ranks(2)
def test_torchao_is_refused_and_ours_trains_its_uneven_weight():
    from torchao.optim import AdamW8bit as TorchaoAdamW8bit

    build = functools.partial(Tensors, [(65, 256)])
    start, model, plain = seeded(build), fully_shard(seeded(build)), seeded(build)
    with pytest.raises(TypeError, match=r"Use mfsdp_fsdp2\.optim\.AdamW8bit"):
        train(model, TorchaoAdamW8bit(model.parameters()), [0])
    train(model, AdamW8bit(model.parameters()), range(5))
    train(plain, torch.optim.AdamW(plain.parameters()), range(5))
    assert relative_error(start.all[0], model.all[0], plain.all[0]) < 0.03
