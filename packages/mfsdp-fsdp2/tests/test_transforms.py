"""`torch.func`'s transforms and forward-mode differentiation, along a model's input."""

import pytest
import torch
from fsdp_harness import BF16, Net, Twins, assert_same, batch, on_ranks
from mfsdp_comm.testing import LateBackend
from torch import func
from torch.autograd import forward_ad


def jvp(model, x):
    return func.jvp(model, (x,), (torch.ones_like(x),))


def dual(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.ones_like(x)))))


def less_half_the_tangent(model, x):
    output, tangent = jvp(model, x)
    return output - 0.5 * tangent.detach()


RESULTS = {
    "jvp": less_half_the_tangent,
    "tangent alone": lambda model, x: jvp(model, x)[1],
    "dual tensors": lambda model, x: sum(dual(model, x)),
    "dual tangent alone": lambda model, x: dual(model, x)[1],
    "vmap": lambda model, x: func.vmap(model)(x),
    "jacfwd": lambda model, x: func.jacfwd(model)(x[0]),
    "grad": lambda model, x: func.grad(lambda x: model(x).square().sum())(x),
    "jacrev": lambda model, x: func.jacrev(model)(x[0]),
    "vmap of grad": lambda model, x: func.vmap(func.grad(lambda x: model(x).square().sum()))(x),
}


@pytest.mark.parametrize("name", RESULTS)
@on_ranks()
def test_training_through_a_transform(name):
    def loss(model, x, rank):
        return RESULTS[name](model, x).square().mean()

    twins = Twins(lambda: Net(5), backend=LateBackend).train(2, loss).train(1).train(1, loss)
    with torch.no_grad():
        assert_same(*(RESULTS[name](model, batch()) for model in twins))
    twins.train(1)


@pytest.mark.parametrize("options", [{"mp_policy": BF16}, {"strategy": "zero2"}], ids=str)
@on_ranks()
def test_a_first_forward_without_gradients_under_jvp(options):
    def loss(model, x, rank):
        return less_half_the_tangent(model, x).float().square().mean()

    twins = Twins(**options)
    with torch.no_grad():
        expected = twins.run_plain(loss, batch(), 0)
        assert_same(loss(twins.model, batch(), 0), expected, **twins.tolerance)
    twins.train(2, loss)
