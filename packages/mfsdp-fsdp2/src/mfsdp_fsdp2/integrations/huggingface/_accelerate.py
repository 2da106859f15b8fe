"""Lets accelerate drive a model that is already sharded."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import nn

from .._adapting import refuse
from ._shard import check_sharded


def prepare(accelerator: Any, model: nn.Module, *others: Any) -> Any:
    """Use this in place of `accelerator.prepare`, which would wrap the model in DDP."""
    check_sharded(model, "prepare")
    kind = accelerator.distributed_type.value
    refuse(
        "A model that is already sharded",
        {
            (f"accelerate's {kind} plug-in", "switch it off"): kind
            in ("FSDP", "DEEPSPEED", "MEGATRON_LM", "XLA"),
            ("parallelism_config", "give shard_model a mesh"): accelerator.parallelism_config,
        },
    )
    # Evaluation mode only leaves out the wrapper: autocast and compilation still apply.
    prepared = accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
    for each in (model, prepared):
        vars(each)["_is_accelerate_prepared"] = True
    accelerator.register_save_state_pre_hook(_refuse_state)
    accelerator.register_load_state_pre_hook(_refuse_state)
    return accelerator.prepare(prepared, *others)


def _refuse_state(*_: object) -> NoReturn:
    raise RuntimeError(
        "accelerate's save_state and load_state would cover only the first rank's shards. "
        "Use torch.distributed.checkpoint, or save_pretrained for the weights alone."
    )
