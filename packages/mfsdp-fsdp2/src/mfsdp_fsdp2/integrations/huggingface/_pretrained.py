"""Reads and writes Hugging Face's model folders."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.tensor import DTensor

from ..._device.mesh import default_mesh
from ..._safetensors.staging import Staging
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
    After a failure or a kill, `folder` holds the old export or the new.
    """
    if options.get("push_to_hub"):  # transformers would name it after the staging folder
        options.setdefault("repo_id", Path(folder).name)
    export(model, Path(folder), options)


def export(
    model: nn.Module,
    folder: Path,
    options: Mapping[str, Any],
    write_more: Callable[[Path], None] | None = None,
) -> None:
    """The first rank calls `write_more` with a folder, for files that change with the weights."""
    check_sharded(model, "save_pretrained")
    writes = dist.get_rank() == 0
    state: dict[str, Any] = {}
    whole: dict[int, torch.Tensor] = {}  # Tied weights must stay one tensor, to be stored once.
    for name, value in _worth_saving(model).items():
        if isinstance(value, DTensor) and id(value) not in whole:
            on_device: Any = value.detach().to(value.device_mesh.device_type)
            whole[id(value)] = on_device.full_tensor().to("cpu" if writes else "meta", copy=True)
        state[name] = whole.get(id(value), value)
    with together(f"Saving to {folder}"), Staging(folder) as staging:
        if writes:
            staging.begin()
            card = folder / "README.md"
            if hasattr(model, "create_or_update_model_card") and card.is_file():
                shutil.copyfile(card, staging.path / card.name)  # PEFT adds to it
            save: Any = model.save_pretrained
            save(os.fspath(staging.path), state_dict=state, **options)
            if write_more is not None:
                write_more(staging.path)
            staging.commit()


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
