"""The Hugging Face adapter on both engines, against unsharded runs."""

import copy
import importlib
import json
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import assert_same, on_ranks, sgd
from mfsdp_fsdp2 import FSDPModule, fully_shard, load_safetensors, unshard_model
from safetensors import safe_open
from torch.distributed.tensor import DTensor

transformers = pytest.importorskip("transformers")

import accelerate  # noqa: E402
import peft  # noqa: E402
from mfsdp_fsdp2.integrations import huggingface  # noqa: E402
from tiny_transformers import (  # noqa: E402
    TOLERANCE,
    assert_same_weights,
    build,
    lora,
    loss_of,
    tokens,
    train_beside,
)

both_engines = pytest.mark.parametrize("engine", ["mfsdp", "torch"])
# The default since transformers 5. The other kind gives LoRA no gradients, sharded or not.
NOT_REENTRANT = {"use_reentrant": False}


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """What torchrun would tell accelerate."""
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")


def as_under_torchrun():
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(dist.get_rank())
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def stored(folder, kind="llama", dtype=torch.float32):
    if dist.get_rank() == 0:
        build(kind).to(dtype).save_pretrained(folder / "stored")
    dist.barrier()
    return folder / "stored"


def load_plain(folder, model_class=transformers.AutoModelForCausalLM):
    return model_class.from_pretrained(folder, dtype=torch.float32)


def assert_same_logits(actual, expected):
    with torch.no_grad():
        assert_same(actual(tokens(7)).logits, expected(tokens(7)).logits, **TOLERANCE)


@on_ranks()
def test_the_torch_engine_is_stock_even_if_fully_shard_was_switched():
    with mock.patch("torch.distributed.fsdp.fully_shard", fully_shard):
        model = huggingface.shard_model(build(), engine="torch")
    assert all(type(each) is DTensor for each in model.parameters())


@both_engines
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
@on_ranks()
def test_loads_trains_generates_and_exports(engine, kind, tmp_path):
    folder = stored(tmp_path, kind, torch.bfloat16)
    with mock.patch.object(
        huggingface._pretrained, "shard_model", wraps=huggingface.shard_model
    ) as shard:
        held = []
        shard.side_effect = lambda model, **_: (
            held.extend(not each.is_meta for each in model.parameters()) or mock.DEFAULT
        )
        model = huggingface.load_sharded(folder, dtype=torch.float32, engine=engine)
    assert set(held) == {dist.get_rank() == 0}
    assert sum(isinstance(each, FSDPModule) for each in model.modules()) == 3
    plain = load_plain(folder)
    model.gradient_checkpointing_enable()
    train_beside(model, plain)

    # Ranks stop after different numbers of tokens.
    prompt, options = tokens(dist.get_rank())[:1], {"max_new_tokens": 2 + dist.get_rank()}
    generated, expected = (each.eval().generate(prompt, **options) for each in (model, plain))
    assert torch.equal(generated, expected)
    train_beside(model.train(), plain, steps=1)

    huggingface.save_pretrained(model, tmp_path / "export")
    assert_same_logits(load_plain(tmp_path / "export"), plain)
    assert keys_in(tmp_path / "export") == keys_in(folder)
    config = json.loads((tmp_path / "export" / "config.json").read_text())
    assert config["architectures"] == [type(plain).__name__]


def keys_in(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        return set(file.keys())


@both_engines
@on_ranks()
def test_encoder_decoder_built_from_different_seeds(engine):
    model = huggingface.shard_model(build("t5", seed=dist.get_rank()), engine=engine)
    plain = build("t5")
    assert sum(isinstance(each, FSDPModule) for each in model.modules()) == 5
    generated, expected = (each.generate(tokens(0), max_new_tokens=3) for each in (model, plain))
    assert torch.equal(generated, expected)
    train_beside(model, plain)


@both_engines
@on_ranks()
def test_lora_trains_and_exports_its_adapter(engine, tmp_path):
    folder = stored(tmp_path)
    torch.manual_seed(dist.get_rank())
    model = huggingface.load_sharded(folder, peft_config=lora(), engine=engine)
    torch.manual_seed(0)
    plain = peft.get_peft_model(load_plain(folder), lora())
    model.gradient_checkpointing_enable(NOT_REENTRANT)
    train_beside(model, plain)
    generated, expected = (
        each.eval().generate(tokens(0), max_new_tokens=2) for each in (model, plain)
    )
    assert torch.equal(generated, expected)
    huggingface.save_pretrained(model, tmp_path / "adapter")
    exported = peft.PeftModel.from_pretrained(load_plain(folder), tmp_path / "adapter")
    assert_same_logits(exported, plain)


@on_ranks()
def test_a_meta_model_gets_its_rotary_buffers_and_loads_by_rows(tmp_path):
    with torch.device("meta"):
        model = build()
    load_safetensors(huggingface.shard_model(model), stored(tmp_path))
    plain = build()
    assert torch.equal(model.model.rotary_emb.inv_freq, plain.model.rotary_emb.inv_freq)
    train_beside(model, plain)
    duplicate = copy.deepcopy(unshard_model(model))
    model.lm_head.weight.data.zero_()
    generated, expected = (
        each.generate(tokens(0), max_new_tokens=3) for each in (duplicate, plain)
    )
    assert torch.equal(generated, expected)


@both_engines
@on_ranks()
def test_the_environment_chooses_the_backend(engine):
    os.environ["FSDP_ALL_GATHER_BACKEND"] = "no-such-backend"
    with pytest.raises(Exception, match="no-such-backend"):
        huggingface.shard_model(build(), engine=engine)


@both_engines
@on_ranks()
def test_accelerate_accumulates_and_clips(engine, tmp_path):
    as_under_torchrun()
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=2)
    model, plain = huggingface.shard_model(build(), engine=engine), build()
    loader = torch.utils.data.DataLoader(torch.cat(list(map(tokens, range(8)))), batch_size=2)
    model, optimizer, loader = huggingface.prepare(
        accelerator, model, sgd(model.parameters()), loader
    )
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    optimizer = sgd(plain.parameters())
    for first in (0, 4):
        (sum(loss_of(plain, tokens(first + each)) for each in range(4)) / 4).backward()
        assert torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5) > 0.5
        optimizer.step()
        optimizer.zero_grad()
    assert_same_weights(model, plain)
    with pytest.raises(RuntimeError, match="only the first rank's shards"):
        accelerator.save_state(tmp_path)


@on_ranks()
def test_accelerate_still_autocasts():
    as_under_torchrun()
    model = huggingface.shard_model(build())
    seen = []
    model.lm_head.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    huggingface.prepare(accelerate.Accelerator(mixed_precision="bf16"), model)(tokens(0))
    assert seen == [torch.bfloat16]


def trainer_for(model, folder, trainer_class=huggingface.Trainer, **arguments):
    as_under_torchrun()
    examples = [{"input_ids": row, "labels": row} for seed in range(12) for row in tokens(seed)]
    settings = {
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,  # so that rounding errors in tiny gradients do not grow
        "label_smoothing_factor": 0.1,
        "gradient_checkpointing_kwargs": NOT_REENTRANT,
        "logging_steps": 1,
        "report_to": "none",
        "save_steps": 2,
        "use_cpu": True,
        "ddp_backend": "gloo",
        "disable_tqdm": True,
    }
    args = transformers.TrainingArguments(folder, **settings | arguments)
    return trainer_class(model, args, train_dataset=examples, eval_dataset=examples[:4])


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


@both_engines
@pytest.mark.parametrize("adapter", [False, True])
@on_ranks()
def test_trainer_matches_the_stock_trainer_and_resumes(engine, adapter, tmp_path):
    def fresh():
        return peft.get_peft_model(build(), lora()) if adapter else build()

    plain = trainer_for(fresh(), tmp_path / "plain", transformers.Trainer, save_strategy="no")
    plain.train()
    expected = plain.evaluate()["eval_loss"]
    for checkpoint in (None, tmp_path / "run" / "checkpoint-2"):
        model = huggingface.shard_model(fresh(), engine=engine)
        trainer = trainer_for(model, tmp_path / "run", gradient_checkpointing=True)
        trainer.evaluate()
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        for key in ("loss", "grad_norm"):
            assert logged(trainer, key) == pytest.approx(logged(plain, key), rel=1e-4)
        assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
        assert_same_weights(model, plain.model)
    trainer.save_model(tmp_path / "export")
    if adapter:
        exported = peft.PeftModel.from_pretrained(build(), tmp_path / "export")
    else:
        exported = load_plain(tmp_path / "export")
    assert_same_logits(exported, plain.model)


@on_ranks()
def test_trainer_ends_on_the_best_checkpoint(tmp_path):
    model = huggingface.shard_model(build())
    trainer = trainer_for(
        model,
        tmp_path,
        eval_strategy="steps",
        save_steps=1,
        load_best_model_at_end=True,
        greater_is_better=True,
        metric_for_best_model="loss",
    )
    trainer.train()
    losses = logged(trainer, "eval_loss")
    assert max(losses) > losses[-1]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(max(losses), rel=1e-6)


@on_ranks()
def test_mistakes_are_named_on_every_rank(tmp_path):
    with pytest.raises(TypeError, match="not a Linear"):
        huggingface.shard_model(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="not 'ddp'"):
        huggingface.shard_model(build(), engine="ddp")
    with torch.device("meta"):
        empty = build()
    with pytest.raises(ValueError, match="meta device"):
        huggingface.shard_model(empty, engine="torch")
    with pytest.raises(ValueError, match="is not sharded"):
        trainer_for(build(), tmp_path)
    with pytest.raises(Exception, match="config"):
        huggingface.load_sharded(tmp_path)
    model = huggingface.shard_model(build())
    with pytest.raises(ValueError, match="already sharded"):
        huggingface.shard_model(model)
    with pytest.raises(RuntimeError, match="DDP cannot wrap"):
        as_under_torchrun()
        accelerate.Accelerator().prepare(model)
    with pytest.raises(ValueError, match="auto_find_batch_size"):
        trainer_for(model, tmp_path, auto_find_batch_size=True)
    with pytest.raises(ValueError, match="no complete 'shards' folder"):
        trainer_for(model, tmp_path).train(resume_from_checkpoint=str(tmp_path))
    (tmp_path / "file").touch()
    with pytest.raises((FileExistsError, RuntimeError), match="File exists"):
        huggingface.save_pretrained(model, tmp_path / "file")


def import_beside(library, version):
    real = importlib.metadata.version
    with (
        mock.patch.dict(sys.modules),
        mock.patch(
            "importlib.metadata.version", lambda name: version if name == library else real(name)
        ),
        mock.patch.object(sys.modules["mfsdp_fsdp2.integrations"], "huggingface"),
    ):
        del sys.modules[huggingface.__name__]
        return importlib.import_module(huggingface.__name__)


@pytest.mark.parametrize("library, version", [("transformers", "4.9.2"), ("accelerate", "1.9.0")])
def test_an_older_release_is_refused_by_name(library, version):
    with pytest.raises(ImportError, match=rf"{library} \S+ or later, not {version}\. Run `pip"):
        import_beside(library, version)


@pytest.mark.parametrize("library, version", [("transformers", "10.0"), ("accelerate", "1.100rc1")])
def test_a_newer_release_gets_a_warning(library, version):
    with pytest.warns(UserWarning, match=rf"tested with {library} up to \S+, not {version}\."):
        assert import_beside(library, version).shard_model is huggingface.shard_model
