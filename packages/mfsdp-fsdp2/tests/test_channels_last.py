"""Convolutions compute in the memory format that the user gave them."""

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import BF16, Twins, on_ranks, seeded
from mfsdp_fsdp2 import full_parameters, fully_shard, unshard_model
from mfsdp_layout import EvenChunks
from torch import nn

LAST = torch.channels_last


def convolutions():
    return nn.Sequential(
        nn.Unflatten(1, (4, 2, 2)),
        nn.Sequential(nn.Conv2d(4, 5, 3, padding=1), nn.Tanh(), nn.Conv2d(5, 6, 1)),
        nn.Conv2d(6, 3, 2),
    )


def shard(model, **options):
    fully_shard(model[1], **options)
    return fully_shard(model, **options)


def layers(model):
    return [each for each in model.modules() if isinstance(each, nn.Conv2d)]


def convert(model, how):
    if how == "model":
        model.to(memory_format=LAST)
    for layer in layers(model):
        if how == "layers":
            layer.to(memory_format=LAST).double().float()
        elif how == "data":
            layer.weight.data = layer.weight.data.clone(memory_format=LAST)
    return model


def assert_trains_with_the_same_strides(twins):
    seen = []
    handles = [
        layer.register_forward_pre_hook(lambda layer, _: seen.append(layer.weight.stride()))
        for layer in layers(twins.model)
    ]
    twins.train(2)
    assert seen == 2 * [layer.weight.stride() for layer in layers(twins.plain)]
    for handle in handles:
        handle.remove()


@pytest.mark.parametrize("options", [{}, {"mp_policy": BF16}, {"placement": EvenChunks()}], ids=str)
@on_ranks()
def test_before_sharding(options):
    twins = Twins(lambda: convert(convolutions(), "model"), shard, **options)
    assert_trains_with_the_same_strides(twins)
    with full_parameters(twins.model):
        assert twins.model[2].weight.stride() == twins.plain[2].weight.stride()
    twins.assert_weights()
    assert unshard_model(twins.model)[2].weight.stride() == twins.plain[2].weight.stride()


@pytest.mark.parametrize("how", ["model", "layers", "data"])
@pytest.mark.parametrize("steps_before", [0, 1])
@on_ranks()
def test_after_sharding_and_back(how, steps_before):
    twins = Twins(convolutions, shard).train(steps_before)
    for model in twins:
        convert(model, how)
    assert_trains_with_the_same_strides(twins)
    twins.model.to(memory_format=torch.contiguous_format)
    for layer in layers(twins.plain):  # `to` would leave the strides of a 1 x 1 kernel
        layer.weight.data = layer.weight.data.clone(memory_format=torch.contiguous_format)
    assert_trains_with_the_same_strides(twins)


@on_ranks()
def test_after_sharding_evenly():
    twins = Twins(convolutions, shard, placement=EvenChunks())
    for model in twins:
        convert(model, "model")
    assert_trains_with_the_same_strides(twins)


@on_ranks()
def test_ranks_must_agree_on_the_format():
    model = shard(seeded(convolutions))
    if dist.get_rank():
        convert(model, "model")
    with pytest.raises(ValueError, match="channels-last"):
        model(torch.ones(1, 16))
