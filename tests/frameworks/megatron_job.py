"""Trains Megatron-Core's GPTModel with its own optimizer and checkpoints, on one rank of a pool."""

import megatron_on_cpu  # noqa: F401  # isort: skip

import functools
from unittest import mock

import mori_stand_in
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import (
    TorchFullyShardedDataParallel,
    TorchFullyShardedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import unwrap_model
from mfsdp_comm import Backend
from mfsdp_fsdp2._state.unit import units_in
from mfsdp_fsdp2.integrations._megatron_checkpoint import mend_optimizer_lookup
from mfsdp_fsdp2.integrations.megatron import AttachedDataParallel, EngineDataParallel
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

WRAPPERS = {
    "stock": TorchFullyShardedDataParallel,
    "engine": EngineDataParallel,
    "attach": AttachedDataParallel,
}
GATED = {"gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False}
VOCABULARY, TOKENS, BATCH, MICROBATCHES = 64, 8, 12, 2


@functools.lru_cache(maxsize=1)
def join_groups(tensor_size, pipeline_size):
    """Only when it changes: each call leaves dozens of gloo groups behind, with their threads."""
    parallel_state.destroy_model_parallel()
    _clear_sharding_prop_cache()  # It would hand out meshes on the old groups.
    parallel_state.initialize_model_parallel(
        tensor_size, pipeline_size, create_gloo_process_groups=False
    )


def build(chunk=None, tied=False, **settings):
    """The model, or this rank's stage of it, or one of its several stages."""
    config = TransformerConfig(
        num_layers=4,
        hidden_size=32,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        transformer_impl="local",
        pipeline_dtype=torch.float32,
        deallocate_pipeline_outputs=True,  # as in Megatron-LM
        finalize_model_grads_func=finalize_model_grads,
        **settings,
    )
    join_groups(config.tensor_model_parallel_size, config.pipeline_model_parallel_size)
    stages = config.virtual_pipeline_model_parallel_size
    parallel_state.set_virtual_pipeline_model_parallel_world_size(stages)
    torch.manual_seed(0)
    return GPTModel(
        config,
        get_gpt_layer_local_spec(qk_layernorm=config.qk_layernorm),
        VOCABULARY,
        TOKENS,
        pre_process=parallel_state.is_pipeline_first_stage(chunk is None, chunk),
        post_process=parallel_state.is_pipeline_last_stage(chunk is None, chunk),
        share_embeddings_and_output_weights=tied,
        vp_stage=chunk,
    )


def wrap(route, model, ddp_config=None, **options):
    ddp_config = ddp_config or TorchFullyShardedDataParallelConfig()
    if route is None:
        model.ddp_config = ddp_config
        model.finish_grad_sync = lambda **_: None
        return model
    if route == "stock":  # It cannot save optimizer state on this torch otherwise.
        mend_optimizer_lookup()
    wrapped = WRAPPERS[route](model.config, ddp_config, model, **options)
    if route == "stock":  # In 0.16 it does not take the argument that Megatron passes.
        wrapped.finish_grad_sync = lambda **_: None
    return wrapped


def forward(batches, model):
    batch = next(batches)
    future = torch.ones(1, 1, TOKENS, TOKENS, dtype=torch.bool).triu(1)
    positions = torch.arange(TOKENS).expand(len(batch), -1)
    output = model(batch[:, :-1], positions, future, labels=batch[:, 1:])
    if model.config.calculate_per_token_loss:
        count = torch.tensor(batch[:, 1:].numel(), dtype=torch.int)
        return output, lambda losses: (losses.sum(), count, losses.mean().item())
    return output, lambda losses: (losses.mean(), losses.mean().item())


def train_step(chunks, optimizer, step):
    """The loss and gradient norm over a batch that is the same for any number of ranks."""
    group = parallel_state.get_data_parallel_group()
    generator = torch.Generator().manual_seed(step)
    batch = torch.randint(VOCABULARY // 8, (BATCH, TOKENS + 1), generator=generator)
    microbatches = batch.chunk(group.size())[group.rank()].chunk(MICROBATCHES)
    optimizer.zero_grad()
    losses = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=[iter(microbatches) for _ in chunks],
        model=chunks,
        num_microbatches=MICROBATCHES,
        seq_length=TOKENS,
        micro_batch_size=len(microbatches[0]),
    )
    norm = float(optimizer.get_grad_norm())
    optimizer.step()
    # Only the last stage of a pipeline has losses.
    totals = torch.tensor([sum(losses), len(losses)], dtype=torch.float64)
    dist.all_reduce(totals)
    return (totals[0] / totals[1]).item(), norm


def checkpoint_state(chunks, optimizer, metadata=None):
    weights = {
        f"model{index}": unwrap_model(chunk).sharded_state_dict(metadata=metadata)
        for index, chunk in enumerate(chunks)
    }
    state = optimizer.sharded_state_dict(weights)
    # On torch 2.16, Megatron's safe unpickler cannot pass a plain tensor between ranks.
    state["state"]["common_step"] = float(state["state"]["common_step"])
    return weights | {"optimizer": state}


def resume(chunks, optimizer, folder, metadata, in_place):
    train_step(chunks, optimizer, 100)  # creates the optimizer's state, with the wrong values
    loaded = dist_checkpointing.load(checkpoint_state(chunks, optimizer, metadata), folder)
    if in_place:  # as Megatron-LM does under FSDP2, whose tensors the load has filled
        for state in optimizer.optimizer.state.values():
            state["step"].fill_(loaded["optimizer"]["state"]["common_step"])
    else:
        for index, chunk in enumerate(chunks):
            unwrap_model(chunk).load_state_dict(loaded[f"model{index}"])
        optimizer.load_state_dict(loaded["optimizer"])


def train(
    route, steps, settings=None, load=None, save=None, metadata=None, in_place=None, **options
):
    """Each step's loss and gradient norm, and which parts of mfsdp took part."""
    settings = settings or {}
    indices = range(settings.get("virtual_pipeline_model_parallel_size", 0)) or [None]
    chunks = [wrap(route, build(index, **settings), **options) for index in indices]
    optimizer_config = OptimizerConfig(lr=1e-2, clip_grad=0.0, adam_eps=1e-5)
    optimizer = get_megatron_optimizer(optimizer_config, chunks, use_gloo_process_groups=False)
    if load:
        resume(chunks, optimizer, load, metadata, in_place or route in ("stock", "attach"))
    spy = mock.patch.object(Backend, "all_gather", autospec=True, side_effect=Backend.all_gather)
    with spy as gathers:
        results = {step: train_step(chunks, optimizer, step) for step in steps}
    if save:
        dist_checkpointing.save(checkpoint_state(chunks, optimizer), save)
    return {
        "steps": results,
        "gathers": gathers.call_count,
        "backends": {call.args[0].name for call in gathers.call_args_list},
        "on_engine": all(map(units_in, chunks)),
    }


def train_on_mori(*arguments, **options):
    with mori_stand_in.installed(FSDP_ALL_GATHER_BACKEND="mori") as mori:
        return train(*arguments, **options) | {"mori_gathers": mori.calls["gather"]}
