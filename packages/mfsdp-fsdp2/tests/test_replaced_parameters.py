"""Parameters that are replaced after sharding, across the modules of a list."""

import pytest
import torch
from fsdp_harness import WIDTH, Net, Twins, batch, on_ranks, seeded, shard_blocks
from mfsdp_fsdp2 import fully_shard
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor


class Ends(Net):
    def __init__(self, tied=True):
        super().__init__(blocks=1)
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        if tied:
            self.tie()

    def tie(self):
        self.head.weight = self.first.weight

    def forward(self, x):
        return self.head(self.norm(self.blocks[0](self.first(x))))


def shard_like_accelerate(model):
    fully_shard([model.norm, model.first, model.head], reshard_after_forward=False)
    shard_blocks(model)


def load_all(model, state):
    model.load_state_dict(state, assign=True)


def load_even_shards(model, state):
    mesh = model.head.weight.device_mesh
    load_all(model, {key: distribute_tensor(t, mesh, [Shard(0)]) for key, t in state.items()})


def load_without_head(model, state):
    """A safetensors file holds a tied weight once."""
    del state["head.weight"]
    model.load_state_dict(state, assign=True, strict=False)
    model.tie()


def load_with_another_head(model, state):
    load_all(model, state | {"head.weight": torch.ones(WIDTH, WIDTH)})
    model.tie()


def load_module_by_module(model, state):
    for name, child in reversed(list(model.named_children())):
        own = {key.partition(".")[2]: t for key, t in state.items() if key.startswith(name)}
        load_all(child, own)
    model.tie()


@pytest.mark.parametrize("shard", [shard_like_accelerate, shard_blocks])
@pytest.mark.parametrize(
    "load",
    [load_all, load_even_shards, load_without_head, load_with_another_head, load_module_by_module],
)
@on_ranks()
def test_assigning_to_tied_weights(shard, load):
    def prepare(model):
        model.to("meta").tie()
        shard(model)
        load(model, seeded(Ends).state_dict())

    twins = Twins(Ends, prepare).train(2)
    assert twins.model.head.weight is twins.model.first.weight


@pytest.mark.parametrize("load", [load_even_shards, load_with_another_head, load_module_by_module])
@on_ranks()
def test_weights_that_are_tied_only_after_the_load(load):
    def prepare(model):
        shard_like_accelerate(model.to("meta"))
        assert model.head.weight is not model.first.weight
        load(model, seeded(Ends).state_dict())
        model.tie()

    Twins(Ends, prepare).train(2)


@on_ranks()
def test_one_new_tensor_in_the_place_of_two_parameters_ties_them():
    twins = Twins(lambda: Ends(tied=False), shard_like_accelerate)
    for each in twins:
        each.first.weight = each.head.weight = nn.Parameter(torch.eye(WIDTH))
    twins.plain.head.weight.register_hook(lambda gradient: gradient / 2)  # the mean over ranks
    twins.evaluate()
    assert twins.model.head.weight is twins.model.first.weight
    twins.make_optimizers()
    twins.train(2)


@on_ranks()
def test_a_tie_that_stays_broken_is_refused():
    shard_like_accelerate(model := Ends())
    model.load_state_dict({"first.weight": torch.eye(WIDTH)}, assign=True, strict=False)
    with pytest.raises(ValueError, match=r"only some of its modules\. Tie them again"):
        model(batch())
