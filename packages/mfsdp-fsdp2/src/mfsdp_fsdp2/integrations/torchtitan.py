"""TorchTitan config overrides that put a decoder model on mfsdp (see docs/frameworks.md)."""

# ruff: noqa: E402 - the version check has to come before the imports that it explains
# mypy: disable-error-code="import-not-found, import-untyped, misc, untyped-decorator"

from __future__ import annotations

import dataclasses
import functools
import logging
from typing import Any, Literal

from ._adapting import evenly_sharded, refuse, require_release, sharding_with

require_release("torchtitan", "0.4")

import torch
from mfsdp_comm import Backend
from torchtitan.config import derive, override
from torchtitan.distributed import cuda_graph
from torchtitan.distributed import fsdp as titan_fsdp
from torchtitan.models.common.decoder import Decoder
from torchtitan.quantization.utils import has_quantization

from .._attach import attach as attach_backend
from .._fully_shard import fully_shard
from .._summary import summary
from .._tensor import ShardedDTensor

__all__ = ["attach", "engine"]

_logger = logging.getLogger(__name__)


@override(target=Decoder.Config, description="Shard with mfsdp's engine")
def engine(
    config: Any,
    *,
    backend: str | type[Backend] | None = None,
    strategy: Literal["zero1", "zero2", "zero3"] = "zero3",
) -> Any:
    """Return a model's config, changed so that mfsdp's `fully_shard` carries out its FSDP plan.

    `backend` and `strategy` are those of `mfsdp_fsdp2.fully_shard`.
    """
    model_class = _model_class(config)
    shard = functools.partial(_shard, backend=backend, strategy=strategy)

    class OnEngine(model_class):  # type: ignore[valid-type]
        state_dict_adapter_cls = _on_even_shards(model_class.state_dict_adapter_cls)

        def _apply_fsdp(self, *, parallelism_context: Any, **configs: Any) -> None:
            refuse(
                "mfsdp's engine for TorchTitan",
                _limits_of_backends(**configs) | _limits_of_engine(config, strategy, **configs),
            )
            with sharding_with(titan_fsdp, shard):
                super()._apply_fsdp(parallelism_context=parallelism_context, **configs)
            _logger.info("mfsdp sharded the model, on backend %s", summary(self).backend)

        @classmethod
        def _register_optimizer_hooks(cls, optimizers: Any, *others: Any) -> None:
            refuse("mfsdp's engine for TorchTitan", _limits_of_optimizers(optimizers))
            super()._register_optimizer_hooks(optimizers, *others)

    return _config_for(OnEngine, config)


@override(target=Decoder.Config, description="Give stock FSDP2 an mfsdp backend")
def attach(config: Any, *, backend: str | type[Backend] | None = None) -> Any:
    """Return a model's config, changed so that stock FSDP2 communicates through `backend`."""

    class Attached(_model_class(config)):
        def _apply_fsdp(self, *, parallelism_context: Any, **configs: Any) -> None:
            refuse("mfsdp's attach for TorchTitan", _limits_of_backends(**configs))
            super()._apply_fsdp(parallelism_context=parallelism_context, **configs)
            _logger.info("mfsdp attached backend %s", attach_backend(self, backend).name)

    return _config_for(Attached, config)


def _model_class(config: Any) -> Any:
    if not isinstance(config, Decoder.Config):
        raise TypeError(
            f"mfsdp adapts TorchTitan's decoder models, not {type(config).__qualname__}. "
            "Pass the recipe's `config.model`."
        )
    if config._owner.__module__ == __name__:
        raise ValueError("This model's config already uses mfsdp. Apply engine or attach, once.")
    return config._owner


def _config_for(model_class: Any, config: Any) -> Any:
    """`config` with the same values, but building `model_class`."""
    model_class.__name__ = model_class.__qualname__ = f"Mfsdp{config._owner.__name__}"
    model_class.Config = dataclasses.make_dataclass(
        "Config", [], bases=(type(config),), kw_only=True, slots=True
    )
    model_class.Config.__qualname__ = f"{model_class.__name__}.Config"
    model_class.Config._owner = model_class
    return derive(config, model_class.Config)


def _shard(module: Any, *, strategy: Literal["zero1", "zero2", "zero3"], **options: Any) -> Any:
    if strategy != "zero3":  # TorchTitan's default, which these strategies replace
        options.pop("reshard_after_forward", None)
    return fully_shard(module, strategy=strategy, **options)


def _on_even_shards(adapter_class: Any) -> Any:
    """Hugging Face adapters cut and rejoin weights, and restore placements as if they were even."""
    if adapter_class is None:
        return None

    class OnEvenShards(adapter_class):
        def to_hf(self, state_dict: dict[str, Any], **options: Any) -> Any:
            even = {key: evenly_sharded(value) for key, value in state_dict.items()}
            return super().to_hf(even, **options)

    return OnEvenShards


def _limits_of_backends(training: Any, parallelism: Any) -> dict[tuple[str, str], object]:
    return {
        ("CUDA graphs", "set training.disable_cuda_graphs=True"): (
            not training.disable_cuda_graphs and cuda_graph.cuda_graphs_supported()
        ),
        ("parallelism.fsdp_symm_mem_scope", "leave it None: the backend provides the memory"): (
            parallelism.fsdp_symm_mem_scope
        ),
    }


def _limits_of_engine(
    model: Any, strategy: str, training: Any, parallelism: Any
) -> dict[tuple[str, str], object]:
    return {
        ("quantized linear layers", "drop the converter, or use attach"): has_quantization(model),
        (f"fsdp_reshard_after_forward='always' with strategy={strategy!r}", "drop one"): (
            parallelism.fsdp_reshard_after_forward == "always" and strategy != "zero3"
        ),
    }


def _limits_of_optimizers(optimizers: Any) -> dict[tuple[str, str], object]:
    """DistMuon works out which rows a rank holds, and assumes even shards."""
    cure = "set MFSDP_PLACEMENT=even, or use Adam or AdamW"
    return {
        (f"the optimizer {type(each).__name__} on uneven shards", cure): (
            not isinstance(each, torch.optim.Adam | torch.optim.AdamW)
            and any(isinstance(p, ShardedDTensor) for g in each.param_groups for p in g["params"])
        )
        for each in optimizers
    }
