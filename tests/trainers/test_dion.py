"""dion's optimizers, against unsharded runs. dion is not on PyPI, so CI skips these."""

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import Twins, assert_same, batch, on_ranks, seeded, shard_blocks, square_loss
from mfsdp_fsdp2._state.unit import units_in
from mfsdp_fsdp2._switch import the_switch
from mfsdp_layout import EvenChunks
from torch.distributed.tensor import DTensor

dion = pytest.importorskip("dion", reason="pip install git+https://github.com/microsoft/dion")


def eagerly():
    """Compiling their steps would take minutes."""
    return torch.compiler.set_stance("force_eager")


def orthogonalize(matrices, epsilon):
    """In fp32, since dion's own bf16 steps would amplify the rounding of the gradients."""
    x = matrices.float() / (matrices.float().norm(dim=(-2, -1), keepdim=True) + epsilon)
    for _ in range(5):
        x = 1.5 * x - 0.5 * x @ x.mT @ x
    return x.to(matrices.dtype)


def optimizer_for(name):
    def optimizer(parameters):
        parameters = list(parameters)
        groups = [
            {"params": [each for each in parameters if each.ndim == 2]},
            {"params": [each for each in parameters if each.ndim != 2], "algorithm": "adamw"},
        ]
        mesh = parameters[0].device_mesh if isinstance(parameters[0], DTensor) else None
        return getattr(dion, name)(groups, mesh, epsilon=1e-4, newton_schulz_func=orthogonalize)

    return optimizer


each_optimizer = pytest.mark.parametrize("name", ["Muon", "NorMuon", "Dion2"])


@on_ranks()
def test_muon_matches_an_unsharded_run():
    twins = Twins(optimizer=optimizer_for("Muon"), placement=EvenChunks())
    twins.tolerance = {"atol": 1e-4, "rtol": 1e-3}  # Updates travel in bf16, and are about 2e-3.
    with eagerly():
        twins.train()


@each_optimizer
@on_ranks()
def test_even_chunks_match_fsdp2(name):
    """NorMuon and Dion2 work on each rank's shard, so an unsharded run would differ."""
    ours, stock = shard_blocks(seeded(), placement=EvenChunks()), seeded()
    for module in (*stock.blocks, stock):
        the_switch()._stock(module)  # Another test may have called `enable`.
    assert not units_in(stock)
    for model in (ours, stock):
        optimizer = optimizer_for(name)(model.parameters())
        for step in range(3):
            square_loss(model, batch(2 * step + dist.get_rank()), 0).backward()
            with eagerly():
                optimizer.step()
            optimizer.zero_grad()
    for actual, expected in zip(ours.parameters(), stock.parameters(), strict=True):
        assert_same(actual, expected)


@each_optimizer
@on_ranks()
def test_the_default_placement_names_the_cure(name):
    with pytest.raises(TypeError, match=f"dion's {name} .*MFSDP_PLACEMENT=even"):
        Twins(optimizer=optimizer_for(name)).train(1)
