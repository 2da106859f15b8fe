"""Reads and writes Hugging Face's model folders."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.tensor import DTensor

from ..._device.mesh import default_mesh
from ..pretrained import from_pretrained
from ._ranks import together
from ._shard import check_sharded, pretrained_in, shard_model


def load_sharded(
    name: str | os.PathLike[str],
    model_class: Any = transformers.AutoModelForCausalLM,
    *,
    dtype: torch.dtype | str = "auto",
    peft_config: Any = None,
    model_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Load a model from the Hub or a folder, and shard it. Call it on every rank.

    Only the first rank reads the weights, into host memory, and each rank keeps its share.
    `model_options` go to `model_class.from_pretrained`, and `options` to `shard_model`.
    Unlike `from_pretrained`, it returns the model in training mode.
    """
    if not dist.is_initialized():
        default_mesh()
    # Kernels would be chosen for the CPU, or fail on the meta device.
    arguments = {"use_kernels": False, "dtype": dtype, **(model_options or {})}
    if "device_map" in arguments:
        raise ValueError("load_sharded places the model itself. Drop device_map.")
    with together(f"Loading {name}"):
        model = from_pretrained(
            model_class, name, device_map="meta" if dist.get_rank() else None, **arguments
        )
        vars(model).pop("hf_device_map", None)
        if peft_config is not None:
            import peft

            model = peft.get_peft_model(model, peft_config)
    return shard_model(model.train(), **options)


def save_pretrained(model: nn.Module, folder: str | os.PathLike[str], **options: Any) -> None:
    """Write what `model.save_pretrained` would for the unsharded model. Call it on every rank.

    The first rank collects the weights in host memory: of a PEFT model, not the frozen layers.
    """
    check_sharded(model, "save_pretrained")
    writes = dist.get_rank() == 0
    state: dict[str, Any] = {}
    whole: dict[int, torch.Tensor] = {}  # Tied weights must stay one tensor, to be stored once.
    for name, value in _worth_saving(model).items():
        if isinstance(value, DTensor) and id(value) not in whole:
            on_device: Any = value.detach().to(value.device_mesh.device_type)
            whole[id(value)] = on_device.full_tensor().to("cpu" if writes else "meta", copy=True)
        state[name] = whole.get(id(value), value)
    with together(f"Saving to {folder}"):
        if writes:
            # Given a file, transformers would log an error and return.
            Path(folder).mkdir(parents=True, exist_ok=True)
            save: Any = model.save_pretrained
            save(os.fspath(folder), state_dict=state, **options)


def _worth_saving(model: nn.Module) -> dict[str, Any]:
    state = model.state_dict(keep_vars=True)
    adapters = set(getattr(model, "peft_config", ()))
    if not adapters:
        return state
    # PEFT picks from these. It may want biases, and embeddings that were resized.
    pretrained = pretrained_in(model)
    ends = filter(None, [pretrained.get_input_embeddings(), pretrained.get_output_embeddings()])
    embeddings = {id(each) for module in ends for each in module.parameters()}
    return {
        name: value
        for name, value in state.items()
        if not isinstance(value, DTensor)
        or value.requires_grad
        or value.ndim < 2
        or id(value) in embeddings
        or adapters.intersection(name.split("."))
    }
