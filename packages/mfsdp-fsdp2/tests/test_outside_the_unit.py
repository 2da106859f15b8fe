"""Weights, and what is made from them, used outside the forward that gathers them."""

import contextlib

import numpy as np
import pytest
import torch
import torch.distributed as dist
from fsdp_harness import (
    WIDTH,
    Block,
    Net,
    Twins,
    assert_same,
    batch,
    mesh_2d,
    on_ranks,
    seeded,
    shard_blocks,
    square_loss,
)
from mfsdp_layout import EvenChunks
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.tensor import DTensor, Partial
from torch.utils.checkpoint import checkpoint

SHARDED_ROOT = {"reshard_after_forward": True}
PLACEMENTS = {"rows": SHARDED_ROOT, "even": {"placement": EvenChunks(), **SHARDED_ROOT}}


def gathered(tensor, **options):
    return tensor.full_tensor(**options) if isinstance(tensor, DTensor) else tensor


def chunked_loss(model, x, rank, **options):
    hidden = model(x)
    weight = gathered(model.head.weight.double(), **options).float()

    def of_chunk(chunk):
        return (chunk @ weight).square().mean()

    return sum(checkpoint(of_chunk, chunk, use_reentrant=False) for chunk in hidden.split(2))


@pytest.mark.parametrize("placement", PLACEMENTS)
@on_ranks()
def test_a_loss_on_full_tensor_is_averaged(placement):
    Twins(**PLACEMENTS[placement]).train(2, chunked_loss)


@on_ranks(4)
def test_a_loss_on_full_tensor_is_averaged_over_replicas():
    Twins(mesh=mesh_2d(), **SHARDED_ROOT).train(2, chunked_loss)


@on_ranks()
def test_the_local_part_of_a_replicated_result_is_averaged():
    def loss(model, x, rank):
        norm = model.head.weight.norm()
        return square_loss(model, x, rank) * (norm.to_local() if model is twins.model else norm)

    twins = Twins(**SHARDED_ROOT)
    twins.train(2, loss)


@pytest.mark.parametrize("placement", PLACEMENTS)
@on_ranks()
def test_full_tensor_under_a_divide_factor(placement):
    twins = Twins(**PLACEMENTS[placement])
    for unit in (*twins.model.blocks, twins.model):
        unit.set_gradient_divide_factor(1)
    twins.divisor = 1
    with pytest.raises(RuntimeError, match="would not be averaged"):
        chunked_loss(twins.model, batch(dist.get_rank()), 0).backward()
    twins.zero_grad()
    twins.train(1, lambda *given: chunked_loss(*given, grad_placements=[Partial()]))
    gathered(twins.model.head.weight).sum().backward()  # a penalty is the same on every rank
    assert_same(twins.model.head.weight.grad, torch.ones(7, WIDTH))


@on_ranks()
def test_a_complex_result_of_a_ranks_own_data_is_refused():
    weight = shard_blocks(Net()).head.weight
    with pytest.raises(RuntimeError, match="would not be averaged"):
        weight * batch(dist.get_rank())[0].cfloat()


VIEWS = [
    lambda w: w.T,
    lambda w: w.detach().flatten(),
    lambda w: w.detach()[0],
    lambda w: w.data.view(-1),
    lambda w: w.unsqueeze(0),
    lambda w: w.chunk(2)[1],
    lambda w: torch.diagonal(w),
    lambda w: w.detach().view(torch.int32),
]


@on_ranks()
def test_any_kept_view_raises():
    twins, kept = Twins(), []
    twins.model.blocks[1].up.register_forward_pre_hook(
        lambda up, _: kept.extend(take(up.weight) for take in VIEWS)
    )
    twins.train(1)
    for view in kept:
        for read in (torch.clone, torch.sum, lambda v: v + 1, lambda v: v.detach().numpy()):
            with pytest.raises(RuntimeError, match=r"mfsdp released it|Storage that is invalid"):
                read(view)
    storage = kept[0].untyped_storage()
    assert storage.data_ptr() == storage.nbytes() == 0
    twins.train(1)


@on_ranks()
def test_a_kept_array_has_its_own_layers_values():
    model, kept = shard_blocks(seeded(lambda: Net(6))), []
    for block in model.blocks:
        block.up.register_forward_pre_hook(
            lambda up, _: kept.append((up.weight.detach().numpy(), np.asarray(up.weight.data.T).T))
        )
    model(batch())
    for arrays, block in zip(kept, seeded(lambda: Net(6)).blocks, strict=True):
        for array in arrays:
            np.testing.assert_array_equal(array, block.up.weight.detach())
            with pytest.raises(ValueError, match="read-only"):
                array[0] = 0
    own = torch.zeros(2)
    own.numpy()[0] = 1
    assert own.tolist() == [1, 0]


class Keeping(Block):
    def forward(self, x):
        self.kept = self.up(self.norm(x))
        return x + self.down(self.kept)


@pytest.mark.parametrize("hooks", ["none", "identity", "detached"])
@on_ranks()
def test_a_loss_on_a_kept_tensor_alone_names_its_cause(hooks):
    twins = Twins(lambda: Net(5, Keeping))
    pack = torch.detach if hooks == "detached" else lambda tensor: tensor
    with contextlib.nullcontext() if hooks == "none" else saved_tensors_hooks(pack, lambda t: t):
        twins.model(batch())
    with pytest.raises(RuntimeError, match="but not the unit's output"):
        twins.model.blocks[2].kept.square().mean().backward()
    twins.zero_grad()
    twins.train(1)


def offloading_by_address(is_weight):
    """Keeps one copy for each address, shape and strides, as some offloaders do."""
    copies, alive = {}, []

    def pack(tensor):
        if is_weight(tensor):
            return tensor
        alive.append(tensor.detach())  # or another activation could take its address
        key = (tensor.data_ptr(), tensor.shape, tensor.stride())
        return copies.setdefault(key, tensor.detach().clone())

    return saved_tensors_hooks(pack, lambda tensor: tensor)


@pytest.mark.parametrize("cure", ["skip weights", "own storage"])
@on_ranks()
def test_the_cures_for_offloaders_keyed_by_address(cure):
    def is_weight(tensor):
        base = tensor if tensor._base is None else tensor._base
        return cure == "skip weights" and isinstance(base, nn.Parameter)

    def loss(model, x, rank):
        with offloading_by_address(is_weight):
            return square_loss(model, x, rank)

    twins = Twins(lambda: Net(6))
    if cure == "own storage":
        twins.model.set_keep_unsharded_storage(True)
    twins.train(2, loss)


@on_ranks()
def test_a_compiled_step_may_call_backward():
    twins = Twins(lambda: Net(1))

    @torch.compile(backend="eager")
    def step(x):
        square_loss(twins.model, x, 0).backward()

    step(batch())
    square_loss(twins.plain, batch(), 0).mul(twins.divisor).backward()
    twins.assert_gradients()
