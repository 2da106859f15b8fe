"""What one model's optimizer, groups and death mean for other models."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import Twins, batch, on_ranks, seeded, sgd, shard_blocks, spy, square_loss
from mfsdp_comm import CommunicationError, shared_backend
from mfsdp_comm.testing import RankPool
from mfsdp_fsdp2 import fully_shard
from torch import nn
from torch.distributed.device_mesh import DeviceMesh


@on_ranks()
def test_a_step_regathers_only_the_weights_that_its_optimizer_holds():
    twins, other = Twins(strategy="zero2"), Twins()
    twins.evaluate()
    other.train(1)
    sgd(seeded().parameters()).step()
    with pytest.MonkeyPatch.context() as patch:
        gathers = spy(patch, shared_backend(), "all_gather")
        twins.evaluate()
    assert not gathers


class Halving(torch.optim.Optimizer):
    """Like a fused kernel, it moves no version counter. It holds `held`, and writes `written`."""

    def __init__(self, held, written):
        self.arrays = [each.detach().numpy() for each in written]
        super().__init__(held, {})

    def step(self):
        for array in self.arrays:
            array *= 0.5


LOCAL_PARTS = {
    "to_local": lambda parameter: parameter.detach().to_local(),
    "_local_tensor": lambda parameter: parameter._local_tensor,
}
HOLDINGS = {
    "the local tensors": lambda locals_: locals_,
    "copies of its own": lambda locals_: [each.clone() for each in locals_],
    "another sharded model": lambda _: shard_blocks(seeded()).parameters(),
}


@pytest.mark.parametrize("held", HOLDINGS)
@pytest.mark.parametrize("part", LOCAL_PARTS)
@on_ranks()
def test_a_step_that_writes_local_tensors_reaches_the_next_forward(part, held):
    twins = Twins(strategy="zero2")
    locals_ = list(map(LOCAL_PARTS[part], twins.model.parameters()))
    plain = list(twins.plain.parameters())
    optimizer = Halving(HOLDINGS[held](locals_), locals_)
    for _ in range(2):
        twins.evaluate()
        optimizer.step()
        with torch.no_grad():
            for each in plain:
                each.mul_(0.5)
    twins.evaluate()


@pytest.mark.parametrize("when", ["before the first forward", "while training"])
@pytest.mark.parametrize(
    "options", [{"strategy": "zero2"}, {"reshard_after_forward": False}], ids=str
)
@on_ranks()
def test_local_tensors_that_one_rank_took_keep_evaluations_in_step(when, options):
    twins, unrelated = Twins(**options), sgd(seeded().parameters())
    if when == "while training":
        square_loss(twins.model, batch(), 0).backward()
    if dist.get_rank() == 0:
        twins.model.head.weight.to_local()
    for _ in range(3):
        twins.evaluate()
        unrelated.step()
    square_loss(twins.model, batch(), 0).backward()


@on_ranks()
def test_a_step_counts_after_a_conversion_of_a_plain_submodule():
    twins = Twins(strategy="zero2")
    twins.evaluate()
    twins.model.head.float()
    with torch.no_grad():
        rows = [each.__get_tensor_shard__(None) for each in twins.model.head.parameters()]
        for each in twins.plain.head.parameters():
            each.mul_(0.5)
    square_loss(twins.model, batch(), 0).backward()
    Halving(twins.model.head.parameters(), rows).step()
    twins.evaluate()


def run_models_in_different_orders():
    models = [nn.Sequential(*seeded(seed=seed).blocks) for seed in range(2)]
    for model in models:
        for block in model:
            fully_shard(block, backend="torch")
        fully_shard(model, mesh=DeviceMesh.from_group(dist.new_group(), "cpu"), backend="torch")
    with torch.no_grad():
        for model in models:
            model(batch())
        with pytest.raises(CommunicationError, match="in model 2"):
            models[dist.get_rank()](batch())


def test_models_that_share_only_their_blocks_group_are_told_apart():
    with RankPool(2) as pool:
        pool.run(run_models_in_different_orders)


@on_ranks(1)
def test_a_model_that_its_own_parameter_refers_to_is_collected():
    model = shard_blocks(seeded())
    model.head.weight.owners = [model]
    square_loss(model, batch(), 0).backward()
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
