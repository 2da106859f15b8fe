"""A backward that adds into `weight.grad` itself, as TorchTitan's linear layers do."""

import copy

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import on_ranks
from mfsdp_fsdp2 import fully_shard
from torch import nn


class AddsInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, weight):
        ctx.save_for_backward(inputs)
        ctx.weight = weight
        return inputs @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        addend = gradient.T @ ctx.saved_tensors[0]
        running, ctx.weight.grad = ctx.weight.grad, None
        return None, addend if running is None else running.add_(addend)


class UsedTwice(nn.Linear):
    def forward(self, inputs):
        return AddsInPlace.apply(inputs, self.weight) * AddsInPlace.apply(inputs + 1, self.weight)


@pytest.mark.parametrize("sync", [True, False])
@on_ranks(2)
def test_microbatches_add_up_as_in_an_unsharded_run(sync):
    torch.manual_seed(0)
    plain, batches = UsedTwice(4, 5, bias=False), torch.randn(3, 2, 6, 4)
    sharded = fully_shard(copy.deepcopy(plain))
    for index, batch in enumerate(batches):
        plain(batch.flatten(0, 1)).mean().backward()
        sharded.set_requires_gradient_sync(sync or index == 2)
        sharded(batch[dist.get_rank()]).mean().backward()
    torch.testing.assert_close(sharded.weight.grad.full_tensor(), plain.weight.grad)
