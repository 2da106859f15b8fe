"""Scenes for the pages on training."""

import os

import manual
import torch
import torch.distributed as dist
from fsdp_harness import WIDTH, Block, Net, assert_same, batch, seeded, shard_blocks
from mfsdp_fsdp2 import FSDPModule, save_safetensors
from safetensors.torch import load_file
from torch import nn

from . import Pages

pages = Pages(
    "docs/frameworks.md",
    "docs/huggingface.md",
    "docs/migration.md",
    "docs/optimizers.md",
    "docs/pipelines.md",
    "docs/quantization.md",
    "packages/mfsdp-fsdp2/README.md",
)
pages.run_elsewhere("use_engine", "frameworks/test_megatron.py")
pages.run_elsewhere("stock_fsdp2_ranks", "frameworks/test_megatron.py")


class Transformer(Net):
    def __init__(self, config=None):
        super().__init__(2)

    @property
    def layers(self):
        return self.blocks


def assert_trains(model, optimizer):
    losses = []
    for _ in range(3):
        losses.append(model(batch()).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]


@pages.scene("fully_shard(model)\noptimizer")
def sharding():
    model = seeded(Transformer)
    names = yield {"model": model}
    assert isinstance(model, FSDPModule)
    assert_trains(model, names["optimizer"])


@pages.scene("memory_budget")
def budget():
    model = seeded(Transformer)
    names = yield {"model": model}
    assert "2 units kept gathered" in names["summary"](model).memory_plan
    assert_trains(model, torch.optim.SGD(model.parameters(), lr=0.1))


@pages.scene("MuonWithAdamW", "AdamW8bit")
def optimizers():
    model = shard_blocks(seeded())
    names = yield {"model": model}
    assert_trains(model, names["optimizer"])


@pages.scene("save_safetensors")
def safetensors():
    saved = shard_blocks(seeded(Transformer))
    save_safetensors(saved, "weights/")
    yield {"Transformer": Transformer, "config": None}
    files = [name for name in os.listdir("tuned") if name.endswith(".safetensors")]
    tuned = {key: value for name in files for key, value in load_file(f"tuned/{name}").items()}
    torch.testing.assert_close(tuned, dict(seeded(Transformer).state_dict()))


@pages.scene("full_parameters")
def whole_parameters():
    model = shard_blocks(seeded())
    yield {"model": model}
    assert type(model.head.weight) is nn.Parameter
    assert model.head.weight.any(1).tolist() == [False] + [True] * 6


@pages.scene("quantize=MXFP8()", "hook=wrap")
def quantized_block():
    from test_quantized_gather import Float8Weight

    block = seeded(Block)
    yield {"block": block, "MyFloat8Tensor": Float8Weight}
    with torch.no_grad():
        error = (block(batch()) - seeded(Block)(batch())).abs().max()
    assert 0 < error < 0.1


@pages.scene("exclude=")
def exclusions():
    model = nn.Sequential()
    model.embed = nn.Linear(WIDTH, WIDTH)
    model.experts = nn.Sequential()
    model.experts.router = nn.Linear(WIDTH, WIDTH)
    expected = model(batch())
    yield {"model": model}
    assert isinstance(model, FSDPModule)
    assert_same(model(batch()), expected)


@pages.scene("Schedule1F1B", size=4)
def pipeline():
    from test_pipelines import Stage, loss_of

    index, replica = divmod(dist.get_rank(), 2)
    part, plain = seeded(Stage, index), nn.Sequential(seeded(Stage, 0), seeded(Stage, 1))
    x, target = torch.randn(2, 2, 4, WIDTH)
    given = {"inputs": x[replica], "target": target[replica], "device": torch.device("cpu")}
    yield {"part": part, "loss_fn": loss_of, **given}
    loss_of(plain(x), target).backward()
    assert_same(part.first.weight.grad, plain[index].first.weight.grad)


@pages.scene("load_sharded(", "huggingface.shard_model(")
def hugging_face():
    import tiny_transformers

    plain = tiny_transformers.build()
    if dist.get_rank() == 0:
        plain.save_pretrained(manual.HUB_MODEL)  # A folder of that name comes before the Hub.
    dist.barrier()
    names = yield {"folder": manual.HUB_MODEL}
    tiny_transformers.train_beside(names["model"], plain, steps=1)
