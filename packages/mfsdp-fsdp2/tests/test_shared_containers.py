"""Blocks pass state to later blocks, and to their caller, through one mutable argument."""

import dataclasses

import pytest
import torch
from fsdp_harness import BF16, Block, Net, Twins, batch, on_ranks, shard_blocks
from mfsdp_fsdp2 import fully_shard
from torch import nn


@dataclasses.dataclass
class Record:
    last: torch.Tensor | None = None


# How to make each container, write to it, and read what was written last.
KINDS = {
    "dict": (dict, lambda c, v: c.update({len(c): v}), lambda c: c[len(c) - 1]),
    "list": (list, list.append, lambda c: c[-1]),
    "dataclass": (Record, lambda c, v: setattr(c, "last", v), lambda c: c.last),
    "nested": (lambda: ({"a": []},), lambda c, v: c[0]["a"].append(v), lambda c: c[0]["a"][-1]),
}


@pytest.mark.parametrize("precision", [{"mp_policy": BF16}, {}], ids=["bf16", "fp32"])
@pytest.mark.parametrize("returned", [False, True], ids=["kept", "returned"])
@pytest.mark.parametrize("kind", KINDS)
@on_ranks()
def test_each_block_reads_what_the_one_before_wrote(kind, returned, precision):
    make, write, read = KINDS[kind]

    class Sharing(Block):
        def forward(self, x, shared):
            y = super().forward(x + read(shared).to(x.dtype))
            write(shared, y.float() / 2)
            return y * 2, shared

    class Model(Net):
        def forward(self, x, shared):
            x = self.first(x)
            for block in self.blocks:
                x, handed_on = block(x, shared=shared)
                shared = handed_on if returned else shared
            return self.head(x)

    def loss(model, x, rank):
        shared = make()
        write(shared, x)
        return model(x, shared).float().square().mean() + read(shared).square().mean()

    Twins(lambda: Model(3, Sharing), shard_blocks, **precision).train(2, loss)


@on_ranks()
def test_what_a_module_leaves_alone_is_not_cast_for_its_caller():
    class Editing(nn.Linear):
        def forward(self, named, listed):
            del named["dropped"], listed[0]
            named["added"] = super().forward(named["x"])

    x, other = batch(), batch(1)
    named, listed = {"x": x, "dropped": other}, [other, x]
    fully_shard(Editing(x.size(1), 2), mp_policy=BF16)(named, listed)
    assert list(named) == ["x", "added"] and named["x"] is x
    assert len(listed) == 1 and listed[0] is x


@on_ranks()
def test_what_a_hook_appends_to_the_callers_list_stays():
    class Appending(nn.Linear):
        def forward(self, notes):
            callers.append("hook")
            notes.append("module")
            return super().forward(notes[0])

    callers = [batch()]
    fully_shard(Appending(callers[0].size(1), 2), mp_policy=BF16)(callers)
    assert callers[1:] == ["hook", "module"]
