"""A sharded parameter means what the whole tensor means."""

import copy
import io
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from fsdp_harness import WIDTH, Twins, assert_same, mesh_2d, on_ranks, seeded, square_loss
from mfsdp_fsdp2 import fully_shard
from mfsdp_layout import BlockAtomic, TensorAtomic
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

OTHER = torch.linspace(-1, 1, 11 * WIDTH).view(11, WIDTH)

# These need no gather, so they must not warn.
LOCAL = {
    "arithmetic": lambda p: (p * 2 - p.abs()).exp() / 3,
    "plain operand": lambda p: OTHER + p,
    "broadcast row": lambda p: p * OTHER[0],
    "broadcast column": lambda p: p * OTHER[:, :1],
    "where": lambda p: torch.where(p > 0, p, OTHER),
    "masked_fill": lambda p: p.masked_fill(p < 0, 1.0),
    "to": lambda p: p.to(torch.float64),
    "sum": lambda p: p.sum(),
    "sum of bools": lambda p: (p > 0).sum(),
    "sum keepdim": lambda p: p.sum((0, 1), keepdim=True),
    "mean": lambda p: p.mean(),
    "mean in bf16": lambda p: p.bfloat16().mean(),
    "norm": lambda p: p.norm(),
    "norm 0": lambda p: torch.linalg.vector_norm(p.relu(), 0),
    "norm 1": lambda p: p.norm(1),
    "norm -inf": lambda p: torch.linalg.vector_norm(p, -float("inf")),
    "max": lambda p: (p - 5).max(),
    "min": lambda p: (p + 5).min(),
    "max of ints": lambda p: (p * 100 - 500).long().max(),
    "max with nan": lambda p: p.masked_fill(OTHER == 1, torch.nan).max().isnan(),
    "any": lambda p: (p * 0 + OTHER == 1).any(),
    "all": lambda p: p.isfinite().all(),
    "flatten": lambda p: p.flatten() * 2,
    "unflatten": lambda p: p.view(11, 4, 4).sum(),
    "normalize": lambda p: p / p.norm(),
    "new_zeros": lambda p: p.new_zeros(3, 2),
    "new_ones": lambda p: p.new_ones(p.shape),
    "deepcopy": copy.deepcopy,
    "item": lambda p: torch.tensor(p.norm().item()),
    "format": lambda p: torch.tensor(float(f"{p.norm():.3f}")),
    "foreach": lambda p: torch._foreach_add([p, OTHER], [OTHER, p])[1],
}
GATHERING = {
    "std": lambda p: p.std(),
    "argmax": lambda p: p.argmax(),
    "sum over rows": lambda p: p.sum(0),
    "max over columns": lambda p: p.max(1).values,
    "transpose": lambda p: p.t().clone(),
    "matmul": lambda p: p @ p.T,
    "matrix-vector": lambda p: p @ OTHER[0],
    "row": lambda p: p[7] + 1,
    "slice": lambda p: p[2:9, ::2].sum(),
    "chunk": lambda p: p.chunk(2)[1].clone(),
    "index": lambda p: p[torch.tensor([10, 0])],
    "cat": lambda p: torch.cat([p.flatten(), p.flatten()]),
    "broadcast up": lambda p: p + OTHER.expand(2, -1, -1),
    "reshape across rows": lambda p: p.reshape(WIDTH, 11) * 1,
    "equal": lambda p: torch.tensor([torch.equal(p, p.clone()), torch.equal(p, p + (OTHER == 1))]),
    "allclose": lambda p: torch.tensor(torch.allclose(p, p + (OTHER == 1))),
    "tolist": lambda p: torch.tensor(p.tolist()),
    "bits": lambda p: p.view(torch.int32).clone(),
    "svd": torch.linalg.svdvals,
}
EDITS = {
    "mul_": lambda p: p.mul_(2),
    "copy_": lambda p: p.copy_(OTHER),
    "set row": lambda p: p.__setitem__(9, 0.5),
    "set by mask": lambda p: p.__setitem__(p > 0, 0.0),
    "set by index": lambda p: p.__setitem__(torch.tensor([0, 10]), 3.0),
    "edit a column": lambda p: p[:, 3].add_(1),
    "edit through a transpose": lambda p: p.t()[1:3].zero_(),
    "edit through a flat view": lambda p: p.view(-1)[5:150].neg_(),
    "copy a row": lambda p: p[0].copy_(p[10]),
    "fill_diagonal_": lambda p: p.fill_diagonal_(2),
    "out=": lambda p: torch.add(OTHER, 1, out=p),
    "addmm_": lambda p: p.addmm_(OTHER, torch.eye(WIDTH)),
    "rebind data": lambda p: setattr(p, "data", OTHER.clone()),
    "uniform_": nn.init.uniform_,
    "normal_": nn.init.normal_,
    "trunc_normal_": lambda p: nn.init.trunc_normal_(p, a=-1, b=1),
    "xavier_uniform_": nn.init.xavier_uniform_,
    "kaiming_normal_": nn.init.kaiming_normal_,
    "orthogonal_": nn.init.orthogonal_,
    "eye_": nn.init.eye_,
    "sparse_": lambda p: nn.init.sparse_(p, 0.3),
    "constant_": lambda p: nn.init.constant_(p, 0.25),
    "noise": lambda p: p.add_(torch.randn_like(p)),
    "normal_ on some rows": lambda p: p[4:].normal_(),
}
SHARDINGS = {
    "rows": lambda: {},
    "blocks": lambda: {"placement": BlockAtomic(8)},
    "whole": lambda: {"placement": TensorAtomic()},
    "columns": lambda: {"shard_placement_fn": lambda _: Shard(1)},
}


def weights(**options):
    plain = seeded(lambda: nn.Linear(WIDTH, 11, bias=False))
    return fully_shard(copy.deepcopy(plain), **options).weight, plain.weight


def check_operations(options):
    ours, plain = weights(**options)
    with torch.no_grad():
        for name, operation in {**LOCAL, **GATHERING}.items():
            assert_same(operation(ours), operation(plain), name)
        for name, edit in EDITS.items():
            states = []
            for tensor in (ours, plain):
                torch.manual_seed(3)
                edit(tensor)
                states.append(torch.get_rng_state())
            assert_same(ours, plain, name)
            assert torch.equal(*states), name


@pytest.mark.parametrize("sharding", SHARDINGS)
@on_ranks(3)
def test_operations_mean_what_they_mean_unsharded(sharding):
    check_operations(SHARDINGS[sharding]())


@on_ranks(4)
def test_operations_on_a_tensor_cut_over_two_mesh_dimensions():
    check_operations({"mesh": mesh_2d(), "spread_optimizer": True})


@on_ranks()
def test_everyday_operations_do_not_gather_and_the_rest_warn_once():
    ours, _ = weights()
    with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for operation in LOCAL.values():
            operation(ours)
        assert not caught
        ours.cumsum(0), ours.cumsum(0)
    assert ["gathers whole tensors to run aten.cumsum" in str(w.message) for w in caught] == [True]


@on_ranks()
def test_operations_under_inference_mode():
    ours, plain = weights()
    with torch.inference_mode():
        for name, operation in {**LOCAL, **GATHERING}.items():
            assert_same(operation(ours), operation(plain), name)


@on_ranks(4)
def test_replicas_draw_the_same_values_whatever_their_seeds():
    ours, _ = weights(mesh=mesh_2d())
    torch.manual_seed(dist.get_rank())
    for initialize in (nn.init.normal_, nn.init.orthogonal_):
        everyone = [None] * 4
        dist.all_gather_object(everyone, initialize(ours).detach().full_tensor())
        assert all(torch.equal(everyone[0], other) for other in everyone)


@on_ranks(3)
def test_the_dtensor_interface():
    ours, plain = weights(placement=BlockAtomic(8))
    mesh = ours.device_mesh
    assert isinstance(ours, DTensor) and isinstance(ours, nn.Parameter)
    assert ours.placements[0].is_shard(0)
    stock = ours.detach().redistribute(mesh, [Shard(1)])
    assert type(stock) is DTensor
    assert_same(stock, plain)
    assert_same(ours.redistribute(placements=[Replicate()]).to_local(), plain)
    with torch.no_grad():
        ours.copy_(distribute_tensor(OTHER, mesh, ours.placements))
        assert_same(ours, OTHER)
        assert_same(stock.copy_(ours), OTHER)
        borrowed = DTensor.from_local(
            ours.to_local() * 2, mesh, ours.placements, shape=ours.shape, stride=ours.stride()
        )
        assert_same(ours.copy_(borrowed), OTHER * 2)
        assert_same(borrowed.mean(), (OTHER * 2).mean())


@on_ranks()
def test_torch_save_round_trip():
    ours, plain = weights()
    file = io.BytesIO()
    torch.save({"weight": ours.detach()}, file)
    file.seek(0)
    assert_same(torch.load(file, weights_only=True)["weight"], plain)


@on_ranks()
def test_what_cannot_be_right_raises():
    ours, _ = weights()
    with pytest.raises(RuntimeError, match="no local part"):
        ours.detach().t().to_local()
    with torch.no_grad(), pytest.raises(NotImplementedError, match="in place"):
        ours.t_()
    with pytest.raises(RuntimeError, match="different rows"):
        dist.all_reduce(ours.detach())
    with pytest.raises(ValueError, match="unshard_model"):
        ours.data = torch.zeros(12, WIDTH)
    with pytest.raises(RuntimeError, match="would not be averaged"):
        nn.functional.linear(torch.ones(1, WIDTH), ours)
    with pytest.raises(RuntimeError, match="would not be averaged"):
        torch.ones((), requires_grad=True) * ours.sum()


PENALTIES = {
    "square": lambda p: p.square().sum(),
    "norm": lambda p: p.norm(),
    "sum": lambda p: p.sum(),
    "mean": lambda p: p.abs().mean(),
}


@pytest.mark.parametrize("name", PENALTIES)
@on_ranks()
def test_a_penalty_on_the_weights_trains(name):
    def loss(model, x, rank):
        return square_loss(model, x, rank) + 0.01 * sum(map(PENALTIES[name], model.parameters()))

    twins = Twins()
    twins.backward(loss)
    twins.train(2, loss)


@on_ranks()
def test_full_tensor_is_differentiable():
    ours, _ = weights()
    (ours.full_tensor(grad_placements=[Partial("avg")]) * OTHER * dist.get_rank()).sum().backward()
    assert_same(ours.grad, OTHER / 2)


@on_ranks()
def test_raw_memory_is_refused_unless_every_rank_holds_all_of_it():
    weight = fully_shard(nn.Linear(4, 6)).weight.detach().fill_(1)
    for reach in (
        np.asarray,
        np.from_dlpack,
        torch.from_dlpack,
        lambda tensor: tensor.apply_(abs),
        lambda tensor: tensor.share_memory_(),
    ):
        with pytest.raises(RuntimeError, match="Call full_tensor"):
            reach(weight)
        assert reach(weight.sum()).item() == 24
