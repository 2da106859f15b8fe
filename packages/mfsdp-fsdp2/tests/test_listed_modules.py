"""A unit of several modules, of which a forward calls only some."""

import pytest
import torch
from fsdp_harness import Net, Twins, on_ranks
from mfsdp_fsdp2 import fully_shard
from torch.nn import functional


class FusedHead(Net):
    """Reads the head's weights without calling it, as TRL's and Liger's losses do."""

    def __init__(self, frozen):
        super().__init__(blocks=2)
        for name in frozen:
            self.get_submodule(name).requires_grad_(False)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return functional.linear(x, self.head.weight, self.head.bias)


def shard(model):
    for block in model.blocks:
        fully_shard(block)
    fully_shard([model.first, model.head], reshard_after_forward=False)
    fully_shard(model)


def loss_beside_a_reference(model, x, rank):
    """As DPO with LoRA does it. PEFT reshards when it switches the adapter back on."""
    output = model(x)
    with torch.no_grad():
        reference = model(-x)
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()
    return (output - reference).square().mean()


@pytest.mark.parametrize("frozen", [(), ("first",)], ids=str)
@on_ranks()
def test_a_kept_list_lends_its_weights_to_the_call_around_it(frozen):
    twins = Twins(lambda: FusedHead(frozen), shard).train(2)
    twins.evaluate()
    twins.train(2, loss_beside_a_reference)
