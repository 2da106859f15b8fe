"""Runs TorchTitan's Trainer on a small Llama or mixture of experts, on one rank of a pool."""

import torchtitan_on_cpu  # isort: skip

import contextlib
import dataclasses
import json
import os
import random
from unittest import mock

import mori_stand_in
from mfsdp_comm import Backend
from mfsdp_fsdp2._state.unit import units_in
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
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
from torchtitan.models.common.moe.moe import MicrobatchWiseLoadBalanceLoss
from torchtitan.models.llama3 import flavors as llama3
from torchtitan.models.qwen3 import flavors as qwen3
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

TOKENS = 32
ROWS = 4
STEPS = 4


def write_assets(folder):
    """A tokenizer, and one step's text, so that a step has the same on any number of ranks."""
    words = ["<s>", "</s>", *(f"w{index}" for index in range(30))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(words[:2])
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    draw = random.Random(0)
    rows = [{"text": " ".join(draw.choices(words[2:], k=TOKENS - 1))} for _ in range(ROWS)]
    (folder / "text.jsonl").write_text("\n".join(map(json.dumps, rows)))


def for_cpu(model, context_parallel=False):
    model.local_compile_regions = []
    # Smaller, because a CPU's norm of a large tensor is off by more than the tests' tolerance.
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = 128
    kernel = torchtitan_on_cpu.CausalAttention
    kernel = torchtitan_on_cpu.ContextParallelAttention if context_parallel else kernel
    for layer in model.layers:
        layer.attention.inner_attention = kernel.Config(
            sharding_config=layer.attention.inner_attention.sharding_config
        )
    return model


def smaller(model):
    """Llama's debug model, with the four layers that a pipeline needs and no more."""
    model.layers = llama3._build_llama3_layers(
        n_layers=4,
        dim=model.dim,
        n_heads=16,
        n_kv_heads=4,
        hidden_dim=32,
        rope=model.layers[0].attention.rope,
        attn_backend="varlen",
        enable_sp=True,
    )
    return model


def llama(parallelism):
    return smaller(llama3.build_model_config("debugmodel", seq_len=TOKENS, parallelism=parallelism))


def experts(parallelism):
    """Qwen3's debug mixture of experts, which has 300 million parameters, with smaller layers."""
    model = qwen3.build_model_config("debugmodel_moe", seq_len=TOKENS, parallelism=parallelism)
    model.layers = qwen3._build_qwen3_moe_layers(
        n_layers=2,
        dim=model.dim,
        n_heads=4,
        n_kv_heads=2,
        head_dim=16,
        moe_hidden_dim=32,
        num_experts=4,
        top_k=2,
        attn_backend="varlen",
        rope=dataclasses.replace(model.layers[0].attention.rope, dim=16),
        enable_sp=parallelism.enable_sequence_parallel,
        enable_ep=parallelism.expert_parallel_degree > 1,
    )
    for layer in model.layers:
        # Qwen3's own depends on how many ranks share a batch.
        layer.feed_forward.router.aux_loss = MicrobatchWiseLoadBalanceLoss.Config(coeff=1e-3)
    return model


def recipe(assets, output, build=llama, **degrees):
    parallelism = ParallelismConfig(**degrees)
    model = for_cpu(build(parallelism), parallelism.context_parallel_degree > 1)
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
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=1, total_steps=STEPS),
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=TOKENS,
            num_tokens_per_train_step=ROWS * TOKENS,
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


def train(
    assets, output, route=None, settings=None, adjust=None, model=llama, parallelism=None, **options
):
    """Each step's loss and gradient norm, and which parts of mfsdp took part."""
    _clear_sharding_prop_cache()  # It would hand this run the meshes of the last.
    config = recipe(assets, output, model, **parallelism or {})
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
        "on_engine": all(map(units_in, trainer.engine.model_parts)),
    }


def train_on_mori(*arguments, **options):
    with mori_stand_in.installed(FSDP_ALL_GATHER_BACKEND="mori") as mori:
        return train(*arguments, **options) | {"mori_gathers": mori.calls["gather"]}


def spy(owner, method):
    return mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method))
