"""Scenes for the pages on training. Most use the model of the manual's first script."""

import copy
import os
import signal

import manual
import torch
import torch.distributed as dist
from fsdp_harness import assert_same, whole
from mfsdp_fsdp2 import FSDPModule, fully_shard, save_safetensors
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import DTensor

from . import Pages

pages = Pages(
    "docs/checkpoints.md",
    "docs/concurrency.md",
    "docs/differences.md",
    "docs/errors.md",
    "docs/frameworks.md",
    "docs/huggingface.md",
    "docs/memory.md",
    "docs/migration.md",
    "docs/optimizers.md",
    "docs/pipelines.md",
    "docs/quantization.md",
)
pages.run_elsewhere("use_engine", "frameworks/test_megatron.py")
pages.run_elsewhere("stock_fsdp2_ranks", "frameworks/test_megatron.py")
pages.run_elsewhere("class Model", "manual.py")  # `first_script`, for test_manual_commands.py


def definitions():
    """The first script's imports and its `Model`. The next model built equals `plain_model()`."""
    script = manual.first_script()
    names = script._replace(text=script.text.partition("\nif torch.cuda")[0]).run({})
    torch.manual_seed(0)
    return {name: names[name] for name in ("Model", "dist", "nn")}


def plain_model():
    return definitions()["Model"]()


def tokens_of(rank):
    return torch.randint(100, (4, 16), generator=torch.Generator().manual_seed(rank))


def sharded_job():
    """The first script's variables, just before its loop."""
    model = plain_model()
    for module in (*model.layers, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())
    given = {"model": model, "optimizer": optimizer, "tokens": tokens_of(dist.get_rank())}
    return definitions() | given


def assert_trains(model, optimizer):
    losses = []
    for _ in range(3):
        losses.append(model(tokens_of(dist.get_rank())))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]


def assert_gradients_are_the_plain_models(model):
    plain, size = plain_model(), dist.get_world_size()
    assert isinstance(model, FSDPModule)
    model(tokens_of(dist.get_rank())).backward()
    plain(torch.cat([tokens_of(rank) for rank in range(size)])).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad)


def files_in(folder):
    names = [name for name in os.listdir(folder) if name.endswith(".safetensors")]
    return {key: value for name in names for key, value in load_file(f"{folder}/{name}").items()}


@Pages("packages/mfsdp-fsdp2/README.md").scene("fully_shard(model)")
def sharding():
    model = plain_model()
    names = yield {"model": model}
    assert isinstance(model, FSDPModule)
    assert_trains(model, names["optimizer"])


@pages.scene("EvenChunks()")
def even_shards():
    model = (yield definitions())["model"]
    for ours, theirs in zip(model.parameters(), plain_model().parameters(), strict=True):
        assert type(ours) is DTensor
        assert_same(ours.to_local(), theirs.chunk(2)[dist.get_rank()])


@pages.scene("weight.to_local()")
def uneven_shards():
    names = yield sharded_job()
    assert names["rows"] != 128
    assert_same(torch.tensor(names["norm"]), plain_model().layers[0].linear1.weight.norm())


@pages.scene("head.weight.norm()")
def logging_a_norm():
    names = yield sharded_job()
    assert_same(torch.tensor(names["norm"]), plain_model().head.weight.norm())


@pages.scene("memory_budget")
def budget():
    names = yield definitions()
    assert "2 units kept gathered" in names["summary"](names["model"]).memory_plan
    assert_gradients_are_the_plain_models(names["model"])


@pages.scene('strategy="zero1"')
def accumulation():
    names = yield definitions()
    plain = plain_model()
    plain(torch.randint(100, (3 * 4, 16))).mul(3).backward()  # The example's next random numbers.
    assert_same(names["model"].head.weight.grad, plain.head.weight.grad)


@pages.scene("spread_optimizer=True", size=4)
def replicas():
    model = (yield definitions())["model"]
    share = sum(each.to_local().numel() for each in model.parameters())
    assert share < 0.3 * sum(each.numel() for each in model.parameters())
    assert_gradients_are_the_plain_models(model)


@pages.scene("AdamW8bit(", "param_names")
def optimizers():
    names = yield sharded_job()
    assert_trains(names["model"], names["optimizer"])


@pages.scene("TensorAtomic()")
def whole_matrices():
    names = yield definitions()
    for matrix in names["optimizer"].param_groups[0]["params"]:
        assert len(matrix.to_local()) in (0, len(matrix))
    assert_trains(names["model"], names["optimizer"])


@pages.scene("dcp.save")
def resuming():
    saved, resumed = sharded_job(), sharded_job()
    assert_trains(saved["model"], saved["optimizer"])
    names = yield saved
    example = manual.find("docs/checkpoints.md", "dcp.save")
    example._replace(text=example.text.partition("\n# To resume")[2].partition("\n")[2]).run(
        names | resumed
    )
    for job in (saved, resumed):
        assert_trains(job["model"], job["optimizer"])
    assert_same(resumed["model"].head.weight, whole(saved["model"].head.weight))


@pages.scene('load_safetensors(model, "weights/")')
def safetensors():
    save_safetensors(sharded_job()["model"], "weights/")
    yield definitions()
    torch.testing.assert_close(files_in("tuned"), dict(plain_model().state_dict()))


@pages.scene("full_parameters")
def whole_parameters():
    model = (yield sharded_job())["model"]
    assert type(model.head.weight) is nn.Parameter
    assert model.head.weight.any(1).tolist() == [False] + [True] * 99


@pages.scene("signal.signal")
def stopping():
    job, handler = sharded_job(), signal.getsignal(signal.SIGUSR1)
    if dist.get_rank() == 1:
        job["model"].register_forward_hook(lambda *_: signal.raise_signal(signal.SIGUSR1))
    names = yield job
    signal.signal(signal.SIGUSR1, handler)
    assert names["step"] == 0
    assert_same(job["model"].head.weight, files_in("stopped")["head.weight"])


@pages.scene("quantize=MXFP8()")
def quantized_layers():
    model = (yield definitions())["model"]
    seen, exact = [], plain_model().layers[0].linear1.weight
    model.layers[0].linear1.register_forward_pre_hook(lambda m, _: seen.append(m.weight.clone()))
    assert_trains(model, torch.optim.AdamW(model.parameters()))
    assert seen[0].dtype == torch.bfloat16
    assert 0.01 < (seen[0] - exact).norm() / exact.norm() < 0.05  # Coarser than bf16 alone.


@pages.scene("exclude=")
def exclusions():
    model = (yield definitions())["model"]
    plain, rounded = dict(plain_model().named_parameters()), set()

    def compare(*_):
        rounded.update(n for n, p in model.named_parameters() if not torch.equal(p, plain[n]))

    model.head.register_forward_hook(compare)
    model(tokens_of(0))
    linears = {f"layers.{layer}.linear{index}.weight" for layer in (0, 1) for index in (1, 2)}
    assert rounded == linears | {"head.weight"}


@pages.scene("hook=wrap")
def quantization_hook():
    from test_quantized_gather import Float8Weight

    layer = (yield definitions() | {"MyFloat8Tensor": Float8Weight})["layer"]
    torch.manual_seed(0)
    plain, inputs = nn.Linear(128, 128), torch.randn(4, 128)
    with torch.no_grad():
        assert 0 < (layer(inputs) - plain(inputs)).abs().max() < 0.1


@pages.scene("Schedule1F1B", size=4)
def pipeline():
    torch.manual_seed(0)  # So all ranks build the same stage, and have the same batch.
    names = yield {}
    torch.manual_seed(0)
    inputs, target = torch.randn(2, 8, 16)
    first = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    plain = nn.Sequential(first, copy.deepcopy(first))
    nn.functional.mse_loss(plain(inputs), target).backward()
    assert_same(names["part"][0].weight.grad, plain[dist.get_rank() // 2][0].weight.grad)


def tiny_hub_model():
    import tiny_transformers

    plain = tiny_transformers.build()
    if dist.get_rank() == 0:
        plain.save_pretrained(manual.HUB_MODEL)  # A folder of that name comes before the Hub.
    dist.barrier()
    return plain


@pages.scene("load_sharded(")
def hugging_face_loop():
    import tiny_transformers

    plain = tiny_hub_model()
    names = yield {}
    tuned = type(plain).from_pretrained("tuned/")
    tiny_transformers.assert_same_weights(names["model"], tuned)
    assert not torch.equal(tuned.lm_head.weight, plain.lm_head.weight)


@pages.scene("huggingface.shard_model(")
def hugging_face_on_meta():
    import tiny_transformers

    plain = tiny_hub_model()
    names = yield {"folder": manual.HUB_MODEL}
    tiny_transformers.train_beside(names["model"], plain, steps=1)
