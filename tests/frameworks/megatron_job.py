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
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import unwrap_model
from mfsdp_comm import Backend
from mfsdp_fsdp2._state.unit import units_in
from mfsdp_fsdp2.integrations._megatron_checkpoint import mend_optimizer_lookup
from mfsdp_fsdp2.integrations.megatron import AttachedDataParallel, EngineDataParallel

WRAPPERS = {
    "stock": TorchFullyShardedDataParallel,
    "engine": EngineDataParallel,
    "attach": AttachedDataParallel,
}
GATED = {"gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False}
VOCABULARY, TOKENS, BATCH = 64, 8, 6


@functools.lru_cache(maxsize=1)
def join_groups(tensor_parallel_size):
    """Only when it changes: each call leaves dozens of gloo groups behind, with their threads."""
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tensor_parallel_size)


def build(**settings):
    join_groups(settings.get("tensor_model_parallel_size", 1))
    config = TransformerConfig(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        transformer_impl="local",
        **settings,
    )
    torch.manual_seed(0)
    return GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, TOKENS)


def wrap(route, model, ddp_config=None, **options):
    ddp_config = ddp_config or TorchFullyShardedDataParallelConfig()
    if route is None:
        model.ddp_config = ddp_config
        return model
    if route == "stock":  # It cannot save optimizer state on this torch otherwise.
        mend_optimizer_lookup()
    return WRAPPERS[route](model.config, ddp_config, model, **options)


def train_step(model, optimizer, step):
    """The loss and gradient norm over a batch that is the same for any number of ranks."""
    group = parallel_state.get_data_parallel_group()
    generator = torch.Generator().manual_seed(step)
    batch = torch.randint(VOCABULARY // 8, (BATCH, TOKENS + 1), generator=generator)
    batch = batch.chunk(group.size())[group.rank()]
    future = torch.ones(1, 1, TOKENS, TOKENS, dtype=torch.bool).triu(1)
    positions = torch.arange(TOKENS).expand(len(batch), -1)
    optimizer.zero_grad()
    loss = model(batch[:, :-1], positions, future, labels=batch[:, 1:]).mean()
    loss.backward()
    if isinstance(model, EngineDataParallel | AttachedDataParallel):
        finalize_model_grads([model])
    norm = float(optimizer.get_grad_norm())
    optimizer.step()
    total = loss.detach().clone()
    dist.all_reduce(total, group=group)
    return total.item() / group.size(), norm


def checkpoint_state(model, optimizer, metadata=None):
    weights = unwrap_model(model).sharded_state_dict(metadata=metadata)
    return {"model": weights, "optimizer": optimizer.sharded_state_dict(weights)}


def resume(model, optimizer, folder, metadata, in_place):
    train_step(model, optimizer, 100)  # creates the optimizer's state, with the wrong values
    loaded = dist_checkpointing.load(checkpoint_state(model, optimizer, metadata), folder)
    if in_place:  # as Megatron-LM does under FSDP2, whose tensors the load has filled
        for state in optimizer.optimizer.state.values():
            state["step"].copy_(loaded["optimizer"]["state"]["common_step"])
    else:
        unwrap_model(model).load_state_dict(loaded["model"])
        optimizer.load_state_dict(loaded["optimizer"])


def train(
    route, steps, settings=None, load=None, save=None, metadata=None, in_place=None, **options
):
    """Each step's loss and gradient norm, and which parts of mfsdp took part."""
    model = wrap(route, build(**settings or {}), **options)
    optimizer_config = OptimizerConfig(lr=1e-2, clip_grad=0.0, adam_eps=1e-5)
    optimizer = get_megatron_optimizer(optimizer_config, [model])
    if load:
        resume(model, optimizer, load, metadata, in_place or route in ("stock", "attach"))
    spy = mock.patch.object(Backend, "all_gather", autospec=True, side_effect=Backend.all_gather)
    with spy as gathers:
        results = {step: train_step(model, optimizer, step) for step in steps}
    if save:
        dist_checkpointing.save(checkpoint_state(model, optimizer), save)
    return {
        "steps": results,
        "gathers": gathers.call_count,
        "backends": {call.args[0].name for call in gathers.call_args_list},
        "on_engine": bool(units_in(model)),
    }


def train_on_mori(*arguments, **options):
    with mori_stand_in.installed(FSDP_ALL_GATHER_BACKEND="mori") as mori:
        return train(*arguments, **options) | {"mori_gathers": mori.calls["gather"]}
