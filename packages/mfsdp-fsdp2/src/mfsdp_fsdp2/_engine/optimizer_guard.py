"""Watches every torch optimizer, once something has been sharded."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .. import _compat as compat
from .._tensor import ShardedDTensor, shard_like
from .streams import is_capturing

REPLACED = "_mfsdp_replaced"

# Units whose modules show gathered copies, as they still do after a forward with no backward.
lingering: weakref.WeakSet[Any] = weakref.WeakSet()
masters: weakref.WeakSet[Any] = weakref.WeakSet()

_steps = _relayouts = 0
_aligned_states: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def optimizer_steps() -> int:
    """Kernels that write through raw pointers move no version counter, but this moves."""
    return _steps


def note_relayout() -> None:
    global _relayouts
    _relayouts += 1


def mark_replaced(parameter: torch.Tensor, name: str) -> None:
    """Note that a model no longer uses `parameter`, so training it would achieve nothing."""
    vars(parameter)[REPLACED] = name


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            attributes = vars(parameter)
            if REPLACED in attributes and parameter.requires_grad:
                raise RuntimeError(
                    f"This optimizer holds parameter {attributes[REPLACED]!r} from before it was "
                    "replaced (by fully_shard, unshard_model or an assignment), so the model "
                    "would not train. Build the optimizer afterwards."
                )
            if "_mfsdp_gathered" in attributes:
                raise RuntimeError(
                    "This optimizer was built while parameters were gathered, and holds temporary "
                    "copies. Build it before the first forward, or after model.reshard()."
                )
    _refuse_torchao(optimizer)
    if lingering:
        _hide_copies(optimizer)
    state, layouts = _aligned_states.get(optimizer, (None, None))
    if state is not optimizer.state or layouts != _relayouts:  # loading replaces the dictionary
        _align_state(optimizer)
        _aligned_states[optimizer] = (optimizer.state, _relayouts)


def _refuse_torchao(optimizer: Optimizer) -> None:
    """Its Adams compile their step and wrap their state as stock DTensors."""
    if not any(base.__module__ == "torchao.optim.adam" for base in type(optimizer).__mro__):
        return
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    if any(isinstance(each, ShardedDTensor) for each in parameters):
        raise TypeError(
            f"torchao's {type(optimizer).__name__} cannot train mfsdp's parameters, because it "
            "assumes that ranks hold even shards. Use mfsdp_fsdp2.optim.AdamW8bit."
        )


def _hide_copies(optimizer: Optimizer) -> None:
    """They are about to go stale, and an edit of one would then undo the step."""
    stepped = _identities(optimizer)
    for unit in list(lingering):
        if not unit.users and any(id(each.sharded) in stepped for each in unit.parameters()):
            with compat.NoGradGuard():
                unit.hide()


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    global _steps
    _steps += 1
    firsts = (each for group in optimizer.param_groups for each in group["params"][:1])
    accelerator = compat.default_device_type()
    if any(each.device.type == accelerator and is_capturing(each.device) for each in firsts):
        stepped = _identities(optimizer)
        for master in masters:
            master.changes_unseen |= master.holds_any(stepped)


def _identities(optimizer: Optimizer) -> set[int]:
    return {id(each) for group in optimizer.param_groups for each in group["params"]}


def _align_state(optimizer: Optimizer) -> None:
    """State loaded as full or evenly cut tensors would otherwise be gathered on every step."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, ShardedDTensor) and parameter.ndim and isinstance(state, dict):
            for key, value in state.items():
                if isinstance(value, ShardedDTensor) and value.device_mesh != parameter.device_mesh:
                    raise RuntimeError(
                        f"This optimizer's {key!r} is on another mesh than its parameter. Pass "
                        "every optimizer to reshard, or build a new one."
                    )
                is_like = isinstance(value, torch.Tensor) and value.shape == parameter.shape
                if is_like and getattr(value, "_sharding", None) != parameter._sharding:
                    state[key] = shard_like(value, parameter._sharding)
