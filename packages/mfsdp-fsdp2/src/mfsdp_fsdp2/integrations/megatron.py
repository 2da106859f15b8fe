"""Replacements for Megatron-Core's FSDP2 wrapper (see docs/frameworks.md)."""

# ruff: noqa: E402 - the version check has to come before the imports that it explains
# mypy: disable-error-code="import-not-found, import-untyped, misc"

from __future__ import annotations

import functools
import inspect
from typing import Any, Literal

from ._adapting import refuse, require_release, sharding_with

require_release("megatron-core", "0.16", "0.21")

from megatron.core.distributed import (
    TorchFullyShardedDataParallel,
    torch_fully_sharded_data_parallel,
)
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.utils import unwrap_model
from mfsdp_comm import Backend
from torch import nn
from torch.distributed.tensor import DTensor

from .._attach import attach
from .._fully_shard import fully_shard
from ._megatron_checkpoint import describe_uneven_shards, mend_optimizer_lookup

__all__ = ["AttachedDataParallel", "EngineDataParallel"]


class _Wrapper(TorchFullyShardedDataParallel):
    def __init__(
        self, config: Any, ddp_config: Any, module: nn.Module, *args: Any, **kwargs: Any
    ) -> None:
        call = inspect.signature(super().__init__).bind(config, ddp_config, module, *args, **kwargs)
        if getattr(unwrap_model(module), "share_embeddings_and_output_weights", False):
            # The model reads the tied weight outside its module's forward, so the root must own it.
            call.apply_defaults()
            kinds = set(call.arguments["sub_modules_to_wrap"])
            kinds -= {LanguageModelEmbedding, ColumnParallelLinear}
            call.arguments["sub_modules_to_wrap"] = kinds
        super().__init__(*call.args, **call.kwargs)
        mend_optimizer_lookup()

    def finish_grad_sync(self, force_all_reduce: bool = False) -> None:
        """Backward has reduced them. Megatron 0.16 passes an argument that its wrapper lacks."""
        refuse(
            type(self).__name__, {("force_all_reduce", "gradients are sharded"): force_all_reduce}
        )

    def scale_gradients(self, scaling_factor: Any) -> None:
        """Megatron's own FSDP2 wrapper ignores this call, and so `calculate_per_token_loss`."""
        if self.config.calculate_per_token_loss:  # it expects sums over ranks, and these are means
            scaling_factor = scaling_factor * self.process_group.size()
        for parameter in self.parameters():
            if (gradient := parameter.grad) is not None:
                local = gradient.to_local() if isinstance(gradient, DTensor) else gradient
                local.mul_(scaling_factor)


class EngineDataParallel(_Wrapper):
    """Shards as `TorchFullyShardedDataParallel` does, from the same arguments, on our engine.

    `backend` and `strategy` are those of `mfsdp_fsdp2.fully_shard`. "zero1" and "zero2" need
    `ddp_config.reshard_after_forward=False`.
    """

    def __init__(
        self,
        config: Any,
        ddp_config: Any,
        module: nn.Module,
        *args: Any,
        backend: str | type[Backend] | None = None,
        strategy: Literal["zero1", "zero2", "zero3"] = "zero3",
        **kwargs: Any,
    ) -> None:
        limits = _limits_of_both(config, ddp_config) | _limits_of_engine(config)
        refuse("EngineDataParallel", limits)
        shard = functools.partial(fully_shard, backend=backend, strategy=strategy)
        with sharding_with(torch_fully_sharded_data_parallel, shard):
            super().__init__(config, ddp_config, module, *args, **kwargs)
        # Megatron-LM takes off every wrapper before it asks a model for its checkpoint.
        describe_uneven_shards(unwrap_model(module))


class AttachedDataParallel(_Wrapper):
    """`TorchFullyShardedDataParallel`, on stock FSDP2, communicating through `backend`."""

    def __init__(
        self,
        config: Any,
        ddp_config: Any,
        module: nn.Module,
        *args: Any,
        backend: str | type[Backend] | None = None,
        **kwargs: Any,
    ) -> None:
        refuse("AttachedDataParallel", _limits_of_both(config, ddp_config))
        super().__init__(config, ddp_config, module, *args, **kwargs)
        attach(module, backend)


def _limits_of_both(config: Any, ddp_config: Any) -> dict[tuple[str, str], object]:
    off = "set it to False"
    return {
        # Each of these expects the gradient buffers of Megatron's own data parallelism.
        ("use_distributed_optimizer", off): ddp_config.use_distributed_optimizer,
        ("use_megatron_fsdp", off): ddp_config.use_megatron_fsdp,
        ("gradient_accumulation_fusion", off): config.gradient_accumulation_fusion,
        ("cuda_graph_impl", "set it to 'none'"): config.cuda_graph_impl != "none",
        # The wrapper would average the gradients of different experts.
        ("expert_model_parallel_size", "set it to 1"): config.expert_model_parallel_size > 1,
    }


def _limits_of_engine(config: Any) -> dict[tuple[str, str], object]:
    instead = "turn it off, or use AttachedDataParallel"
    return {
        ("fp8_param", instead): config.fp8_param,
        ("fp4_param", instead): config.fp4_param,
    }
