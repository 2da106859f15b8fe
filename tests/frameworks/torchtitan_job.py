"""Runs TorchTitan's Trainer on its Llama debug model, on one rank of a pool."""

import torchtitan_on_cpu  # isort: skip

import contextlib
import json
import os
import random
from unittest import mock

import mori_stand_in
from mfsdp_comm import Backend
from mfsdp_fsdp2._state.unit import units_in
from tokenizers import Tokenizer, models, pre_tokenizers
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data import (
    ConcatThenSplitPackingConfig,
    GrainDataLoader,
    SingleDatasetConfig,
)
from torchtitan.components.data.sources import IndexedJsonlSource
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.config import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.llama3 import build_model_config
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

TOKENS = 32
STEPS = 4


def write_assets(folder):
    """A tokenizer, and text over so few of its words that four steps lower the loss."""
    words = ["<s>", "</s>", *(f"w{index}" for index in range(30))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(words[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    draw = random.Random(0)
    rows = [{"text": " ".join(draw.choices(words[2:], k=TOKENS - 1))} for _ in range(64)]
    (folder / "text.jsonl").write_text("\n".join(map(json.dumps, rows)))


def for_cpu(model):
    model.local_compile_regions = []
    for layer in model.layers:
        layer.attention.inner_attention = torchtitan_on_cpu.CausalAttention.Config(
            sharding_config=layer.attention.inner_attention.sharding_config
        )
    return model


def recipe(assets, output):
    parallelism = ParallelismConfig()
    model = for_cpu(build_model_config("debugmodel", seq_len=TOKENS, parallelism=parallelism))
    text = SingleDatasetConfig(
        source=IndexedJsonlSource.Config(patterns=(str(assets / "text.jsonl"),)),
        processor=TextProcessor.Config(),
    )
    config = Trainer.Config(
        model=model,
        hf_assets_path=str(assets),
        dump_folder=str(output),
        loss=ChunkedLossWrapper.Config(
            loss_fn=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size), num_chunks=2
        ),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*")]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=1),
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=TOKENS,
            max_context_length=TOKENS,
            steps=STEPS,
            mixed_precision_param="float32",
        ),
        dataloader=GrainDataLoader.Config(
            dataset=ConcatThenSplitPackingConfig(dataset=text), shuffle=False
        ),
        metrics=MetricsProcessor.Config(log_freq=1),
        parallelism=parallelism,
        checkpointer=CheckpointManager.Config(keep_latest_k=0, load_only=True),
        activation_remat=None,
    )
    config.debug.seed = 0
    return config


def change(config, settings):
    for path, value in settings.items():
        *parents, name = path.split(".")
        node = config
        for parent in parents:
            node = getattr(node, parent)
        setattr(node, name, value)


def train(assets, output, route=None, settings=None, adjust=None, **options):
    """Each step's loss and gradient norm, and which parts of mfsdp took part."""
    config = recipe(assets, output)
    change(config, settings or {})
    if adjust:
        adjust(config)
    if route:
        config.override.imports.append((f"mfsdp_fsdp2.integrations.torchtitan.{route}", options))
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, LOCAL_RANK="0"))
        log = stack.enter_context(spy(MetricsProcessor, "log"))
        validation = stack.enter_context(spy(MetricsProcessor, "log_validation"))
        gathers = stack.enter_context(spy(Backend, "all_gather"))
        trainer = stack.enter_context(contextlib.closing(config.build()))
        if config.create_seed_checkpoint:
            trainer.engine.save_checkpoint(last_step=True)
        else:
            trainer.train()
    return {
        "steps": {call.args[1]: (call.args[2], call.args[4]) for call in log.call_args_list},
        "validation": [call.kwargs["loss"] for call in validation.call_args_list],
        "gathers": gathers.call_count,
        "backends": {call.args[0].name for call in gathers.call_args_list},
        "on_engine": bool(units_in(trainer.engine.model_parts[0])),
    }


def train_on_mori(*arguments, **options):
    with mori_stand_in.installed(FSDP_ALL_GATHER_BACKEND="mori") as mori:
        return train(*arguments, **options) | {"mori_gathers": mori.calls["gather"]}


def spy(owner, method):
    return mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method))
