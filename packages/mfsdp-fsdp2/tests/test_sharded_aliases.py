"""Conjugate views, and writes that reach a sharded tensor by several ways or unannounced."""

import copy

import pytest
import torch
from fsdp_harness import WIDTH, Twins, assert_same, on_ranks, seeded
from mfsdp_fsdp2 import fully_shard
from torch import nn


def weights(dtype=torch.float32):
    plain = seeded(lambda: nn.Linear(6, 12, bias=False, dtype=dtype))
    return fully_shard(copy.deepcopy(plain)).weight, plain.weight


LOSSES = {
    "power": lambda p: ((s := torch.fft.fft(p)) * s.conj()).real.sum(),
    "magnitude": lambda p: torch.fft.fft(p).square().abs().sum(),
    "conjugate": lambda p: (p * p.conj()).real.sum(),
    "negative bit": lambda p: (p * (1 + 2j)).conj().imag.exp().sum(),
    "adjoint": lambda p: (p.mH @ p).abs().sum(),
    "within a kernel": lambda p: torch.fft.hfftn(p).square().mean(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@on_ranks(3)
def test_conjugates_keep_their_values_and_gradients(dtype):
    pair = weights(dtype)
    for name, loss in LOSSES.items():
        losses = [loss(each) for each in pair]
        assert_same(*losses, name)
        gradients = [torch.autograd.grad(*each)[0] for each in zip(losses, pair, strict=True)]
        assert_same(*gradients, name, atol=1e-4, rtol=1e-4)


@on_ranks(3)
def test_writes_through_conjugate_views():
    pair = weights(torch.complex64)
    for each in pair:
        each.detach().conj()[2:9].add_(1j)
        each.detach().conj().imag[5:].add_(3)
        each.detach().mul_(torch.full((6,), 1 + 1j).conj())
        each.data = torch.empty(12, 6, dtype=each.dtype).copy_(each.detach()).conj()
    assert_same(*pair)
    assert_same(torch.view_as_real(pair[0].detach()), torch.view_as_real(pair[1].resolve_conj()))


def fused_sgd(parts):
    options = {"weight_decay": 0, "momentum": 0, "lr": 0.5, "dampening": 0, "nesterov": False}
    gradients = [torch.ones(part.shape) for part in parts]
    torch._fused_sgd_(parts, gradients, [], **options, maximize=False, is_first_step=True)


def undeclared_write(p):
    with torch.library._scoped_library("mfsdp_test", "FRAGMENT") as library:
        library.define("halve(Tensor x) -> ()")
        library.impl("halve", lambda x: x.div_(2).numel() and None, "CPU")
        torch.ops.mfsdp_test.halve(p[3:10])


WRITES = {
    "slices": lambda p: torch._foreach_mul_([p[:4], p[4:8]], 2.0),
    "overlapping slices": lambda p: torch._foreach_add_([p[:7], p[5:], p.t()[1]], [1, 2, 3]),
    "a slice and the tensor": lambda p: torch._foreach_mul_([p, p[3:6], p], [2, 3, 5]),
    "a slice of a reshape": lambda p: torch._foreach_add_([p.view(-1)[5:40], p.data[2:9]], 1),
    "a reshape and a slice": lambda p: torch._foreach_add_([p.view(-1), p[2:9]], 1),
    "reads what it wrote": lambda p: torch._foreach_add_([p[:6], p[6:]], [p[6:], p[:6]]),
    "reads a row that it wrote": lambda p: torch._foreach_mul_([p, p[:2]], [p + 1, p[10:]]),
    "reads its own row": lambda p: p.add_(p[:1].clone()).copy_(p.flip(0)),
    "two out=": lambda p: torch.aminmax(p[4:].clone(), dim=0, out=(p[0], p[1])),
    "foreach out=": lambda p: torch.ops.aten._foreach_exp.out([p[:2] * 2], out=[p[7:9]]),
    "fused": lambda p: fused_sgd([p[:3], p[8:]]),
    "running statistics": lambda p: nn.functional.batch_norm(p[2:], p[0], p[1], training=True),
    "an extension": undeclared_write,
}


@on_ranks(3)
def test_no_write_is_lost():
    for name, write in WRITES.items():
        pair = weights()
        for each in pair:
            write(each.detach())
        assert_same(*pair, name)


@on_ranks()
def test_an_out_of_another_shape_is_refused_and_keeps_its_values():
    ours, plain = (each.detach() for each in weights())
    for out in (ours, ours[:3], ours.new_ones(2)):
        with pytest.raises(RuntimeError, match="cannot resize"):
            torch.neg(torch.ones(6), out=out)
    assert_same(ours, plain)
    assert_same(torch.neg(ours, out=ours.new_empty(0)), -plain)


@on_ranks()
def test_one_out_may_be_plain_and_the_other_sharded():
    results = [torch.frexp(p.detach(), out=(torch.zeros(12, 6), p.int())) for p in weights()]
    for pair in zip(*results, strict=True):
        assert_same(*pair)


@on_ranks()
def test_foreach_refuses_a_gradient_that_would_not_be_averaged():
    with pytest.raises(RuntimeError, match="would not be averaged"):
        torch._foreach_mul([weights()[0]], [torch.ones(12, 6)])


@on_ranks()
def test_an_edit_through_a_reshape_reaches_weights_that_stay_gathered():
    twins = Twins(lambda: nn.Linear(WIDTH, 8), fully_shard, strategy="zero2")
    twins.evaluate()
    for model in twins:
        model.weight.data.view(-1).mul_(2)
    twins.evaluate()
