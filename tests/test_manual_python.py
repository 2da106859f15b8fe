"""Every Python example in the manual runs, on real ranks, and does what the text says.

A scene yields what the example takes for granted, is sent the example's variables, and checks them.
"""

import contextlib
import os

import manual
import pytest
import torch
import torch.distributed as dist
from fsdp_harness import WIDTH, Block, Net, Twins, assert_same, batch, seeded, shard_blocks, whole
from mfsdp_comm import open_backend
from mfsdp_comm.testing import CONTRACT_CHECKS, ranks
from mfsdp_fsdp2 import FSDPModule, fully_shard, save_safetensors
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

# These need another session's packages, or are whole programs.
RUN_ELSEWHERE = {
    "mfsdp_reshard.torchrec": "test_reshard_torchrec.py",
    "use_engine": "frameworks/test_megatron.py",
    "stock_fsdp2_ranks": "frameworks/test_megatron.py",
    "init_process_group": "test_manual_commands.py",
}
SCENES = {}


def scene(*words, size=2):
    def register(function):
        SCENES.update(dict.fromkeys(words, (function, size)))
        return function

    return register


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


@scene("from mfsdp_layout import BlockAtomic, plan", size=1)
def layouts():
    names = yield {}
    claims = [line.split("  # ") for line in names["__text__"].splitlines() if "  # " in line]
    assert claims
    for expression, value in claims:
        assert eval(expression, names) == eval(value)


@scene("owner_loads", size=1)
def owners():
    names = yield {}
    loads, up, out = names["loads"], 256 * 64 * 64, 64**3
    assert sum(loads) == 8 * (up + out)
    assert max(loads) - min(loads) <= up


@scene("fully_shard(model)\noptimizer")
def sharding():
    model = seeded(Transformer)
    names = yield {"model": model}
    assert isinstance(model, FSDPModule)
    assert_trains(model, names["optimizer"])


@scene("memory_budget")
def budget():
    model = seeded(Transformer)
    names = yield {"model": model}
    assert "2 units kept gathered" in names["summary"](model).memory_plan
    assert_trains(model, torch.optim.SGD(model.parameters(), lr=0.1))


@scene("MuonWithAdamW", "AdamW8bit")
def optimizers():
    model = shard_blocks(seeded())
    names = yield {"model": model}
    assert_trains(model, names["optimizer"])


@scene("attach(model")
def attaching():
    model = seeded()
    yield {"model": model}
    assert_same(model(batch()), seeded()(batch()))


@scene("save_safetensors")
def safetensors():
    saved = shard_blocks(seeded(Transformer))
    save_safetensors(saved, "weights/")
    yield {"Transformer": Transformer, "config": None}
    files = [name for name in os.listdir("tuned") if name.endswith(".safetensors")]
    tuned = {key: value for name in files for key, value in load_file(f"tuned/{name}").items()}
    torch.testing.assert_close(tuned, dict(seeded(Transformer).state_dict()))


@scene("full_parameters")
def whole_parameters():
    model = shard_blocks(seeded())
    yield {"model": model}
    assert type(model.head.weight) is nn.Parameter
    assert model.head.weight.any(1).tolist() == [False] + [True] * 6


@scene("quantize=MXFP8()", "hook=wrap")
def quantized_block():
    from test_quantized_gather import Float8Weight

    block = seeded(Block)
    yield {"block": block, "MyFloat8Tensor": Float8Weight}
    with torch.no_grad():
        error = (block(batch()) - seeded(Block)(batch())).abs().max()
    assert 0 < error < 0.1


@scene("exclude=")
def exclusions():
    model = nn.Sequential()
    model.embed = nn.Linear(WIDTH, WIDTH)
    model.experts = nn.Sequential()
    model.experts.router = nn.Linear(WIDTH, WIDTH)
    expected = model(batch())
    yield {"model": model}
    assert isinstance(model, FSDPModule)
    assert_same(model(batch()), expected)


@scene("mfsdp_fsdp2 import summary")
def profiling():
    twins = Twins()
    names = yield {"model": twins.model, "train_step": lambda: twins.train(1)}
    assert any(event.name.startswith("mfsdp::wait for") for event in names["profile"].events())


@scene("class AcmeBackend", size=1)
def custom_backend():
    names = yield {}
    with pytest.raises(RuntimeError, match="acme needs a GPU"):
        open_backend(names["AcmeBackend"])


@scene("CONTRACT_CHECKS", size=0)
def contract():
    names = yield {}
    names["test_contract"](next(iter(CONTRACT_CHECKS)))


@scene("trainer.state_dict()", size=4)
def trainer_and_server():
    rank, mesh = dist.get_rank(), DeviceMesh("cpu", [0, 1, 2])
    trainer, server = fully_shard(seeded(), mesh=mesh), seeded(seed=1)
    yield {"rank": rank, "trainer": trainer, "server": server}
    assert torch.equal(server.head.weight, seeded(seed=int(rank < 3)).head.weight)


@scene("(source, destination)")
def transfers():
    mesh, full = DeviceMesh("cpu", [0, 1]), torch.arange(16.0).view(4, 4)
    source = {"w": distribute_tensor(full, mesh, [Shard(0)])}
    destination = {"w": distribute_tensor(torch.zeros(4, 4), mesh, [Shard(1)])}
    yield {"source": source, "destination": destination}
    assert torch.equal(whole(destination["w"]), full)


@scene("reshard(model, optimizer", size=4)
def live_model():
    twins = Twins().train(1)
    yield {"model": twins.model, "optimizer": twins.optimizer}
    if dist.get_rank() < 2:
        twins.size = twins.divisor = 2
        twins.train(1)


@scene("Schedule1F1B", size=4)
def pipeline():
    from test_pipelines import Stage, loss_of

    index, replica = divmod(dist.get_rank(), 2)
    part, plain = seeded(Stage, index), nn.Sequential(seeded(Stage, 0), seeded(Stage, 1))
    x, target = torch.randn(2, 2, 4, WIDTH)
    given = {"inputs": x[replica], "target": target[replica], "device": torch.device("cpu")}
    yield {"part": part, "loss_fn": loss_of, **given}
    loss_of(plain(x), target).backward()
    assert_same(part.first.weight.grad, plain[index].first.weight.grad)


@scene("load_sharded(", "huggingface.shard_model(")
def hugging_face():
    import tiny_transformers

    plain = tiny_transformers.build()
    if dist.get_rank() == 0:
        plain.save_pretrained(manual.HUB_MODEL)  # A folder of that name comes before the Hub.
    dist.barrier()
    names = yield {"folder": manual.HUB_MODEL}
    tiny_transformers.train_beside(names["model"], plain, steps=1)


def words_in(block, table):
    return [words for words in table if words in block.text]


def play(block):
    (words,) = words_in(block, SCENES)
    steps = SCENES[words][0]()
    names = block.run(next(steps) | {"__text__": block.text})
    with contextlib.suppress(StopIteration):
        steps.send(names)


@pytest.mark.parametrize("block", manual.blocks("python"), ids=str)
def test_example(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for words in words_in(block, RUN_ELSEWHERE):
        assert f'"{words}"' in (manual.ROOT / "tests" / RUN_ELSEWHERE[words]).read_text("utf-8")
        return
    if "huggingface" in block.text:
        pytest.importorskip("transformers")
    found = words_in(block, SCENES)
    assert len(found) == 1, f"The example at {block} needs exactly one scene, and has {found}."
    size = SCENES[found[0]][1]
    if size:
        ranks(size).run(play, block)
    else:
        play(block)
