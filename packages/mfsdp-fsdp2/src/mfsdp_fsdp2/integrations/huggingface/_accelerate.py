"""Lets accelerate drive a model that is already sharded."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import nn
from torch.distributed.fsdp import FSDPModule

from .._adapting import refuse
from ._shard import check_sharded


def prepare(accelerator: Any, model: nn.Module, *others: Any) -> Any:
    """Use this in place of `accelerator.prepare`, which would wrap the model in DDP."""
    check_sharded(model, "prepare")
    adapt(accelerator)
    return accelerator.prepare(model, *others)


def adapt(accelerator: Any) -> None:
    """From now on, `accelerator` neither wraps nor moves the models that we have sharded."""
    _check_plug_ins(accelerator)
    prepare_any = accelerator.prepare_model

    def prepare_model(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(each, FSDPModule) for each in model.modules()):
            return prepare_any(model, *args, **kwargs)
        # Evaluation mode only leaves out the wrapper: autocast and compilation still apply.
        return prepare_any(model, device_placement=False, evaluation_mode=True)

    accelerator.prepare_model = prepare_model
    accelerator.register_save_state_pre_hook(_refuse_state)
    accelerator.register_load_state_pre_hook(_refuse_state)


def _check_plug_ins(accelerator: Any) -> None:
    kind = accelerator.distributed_type.value
    refuse(
        "A model that is already sharded",
        {
            (f"accelerate's {kind} plug-in", "switch it off"): kind
            in ("FSDP", "DEEPSPEED", "MEGATRON_LM", "XLA"),
            ("parallelism_config", "give shard_model a mesh"): accelerator.parallelism_config,
        },
    )


def _refuse_state(*_: object) -> NoReturn:
    raise RuntimeError(
        "accelerate's save_state and load_state would cover only the first rank's shards. "
        "Use torch.distributed.checkpoint, or save_pretrained for the weights alone."
    )
