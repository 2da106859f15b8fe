"""Each rank's `torch.save` from the first release resumes where the layout is now another.

That release wrote the files, by running `write` on four ranks. Values repeat with a prime period,
so that the files compress and misplaced rows still show.
"""

import io
import lzma
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import assert_same, on_ranks
from mfsdp_fsdp2 import fully_shard
from mfsdp_fsdp2.optim import AdamW8bit
from torch import nn

OPTIMIZERS = {"AdamW": torch.optim.AdamW, "AdamW8bit": AdamW8bit}


def pattern(shape, start):
    return ((torch.arange(torch.Size(shape).numel()) + start) % 31 / 31 - 0.4).view(shape)


def build(sharded=True, **options):
    """Four experts, which on four ranks need three lanes, and a lone norm."""
    units = [[(256, 16), (256,), (4, 256, 256), (4, 128, 256)], [(32,)]]
    model = nn.Sequential(*(nn.ParameterList(pattern(s, 0) for s in unit) for unit in units))
    for module in (*model, model) if sharded else ():
        fully_shard(module, **options)
    return model


def step(model, optimizer, number):
    for each in model.parameters():
        each.grad = torch.zeros_like(each).copy_(pattern(each.shape, 7 * number))
    optimizer.step()


def path(name):
    return Path(__file__).parent / "data" / f"experts-v1-{name}-rank{dist.get_rank()}.pt.xz"


def write(name):
    model, file = build(), io.BytesIO()
    step(model, optimizer := OPTIMIZERS[name](model.parameters(), lr=0.1), 1)
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    path(name).write_bytes(lzma.compress(file.getvalue()))


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="The files hold a DeviceMesh of torch 2.13")
@pytest.mark.parametrize("expert_lanes, assign", [(True, False), (True, True), (False, False)])
@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks(4)
def test_weights_and_optimizer_state_resume(name, expert_lanes, assign):
    weights, state = torch.load(io.BytesIO(lzma.decompress(path(name).read_bytes())))
    model, plain = build(expert_lanes=expert_lanes), build(sharded=False)
    is_unchanged = weights["0.3"].placements == model.get_parameter("0.3").placements
    assert is_unchanged != expert_lanes
    model.load_state_dict(weights, assign=assign)
    ours, theirs = (OPTIMIZERS[name](each.parameters(), lr=0.1) for each in (model, plain))
    ours.load_state_dict(state)

    step(plain, theirs, 1)
    for each in (model, ours), (plain, theirs):
        step(*each, 2)
    for actual, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert_same(actual, expected)
