"""Hooks on every torch optimizer.

A step concerns only the models whose parameters it holds, or whose local tensors it could reach.
"""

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
from .._device.ordering import is_capturing
from .._state.main_weight import any_steps
from .._state.parameter import REPLACED, STANDS_FOR
from .._state.unit import UnitState, owners_of
from .._tensor import EVEN_CURE, ShardedDTensor, shard_like
from .runtime import locate

_ALIGNED = "_mfsdp_aligned"  # on an optimizer: the state and the layouts that were last matched
_STEPPING = "_mfsdp_stepping"  # on an optimizer: the groups that its present step updates
# By the module of their base class: the library, and our nearest optimizer.
_EVEN_ONLY = {
    "torchao.optim.adam": ("torchao", "AdamW8bit"),  # wraps its state as stock DTensors
    "dion.megabatch_base": ("dion", "Muon"),  # fails on some ranks, and the others would hang
}


@functools.cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


@compat.never_compiled
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    parameters = _parameters(optimizer)
    _refuse_unused(parameters)
    any_steps.note()
    sharded = [each for each in parameters if type(each) is ShardedDTensor]
    if sharded:
        _refuse_even_only(optimizer)
    owners = owners_of(parameters)
    vars(optimizer)[_STEPPING] = [weakref.ref(group) for _, group in owners]
    for unit, group in owners:
        # The copy is about to go stale, and an edit of it would then undo the step.
        if unit.state is UnitState.UNSHARDED:
            runtime, root = locate(unit)
            runtime.settle(root, unit.bind_sharded_if_idle)
        group.main.note_step()  # also here, since the step may not finish
    if not sharded:
        return
    layouts = [each._sharding for each in sharded]
    state, earlier = vars(optimizer).get(_ALIGNED, (None, None))
    if state is not optimizer.state or layouts != earlier:  # loading replaces the dictionary
        _align_state(optimizer)
        vars(optimizer)[_ALIGNED] = (optimizer.state, layouts)


@compat.never_compiled
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    any_steps.note()
    for group in filter(None, [each() for each in vars(optimizer).pop(_STEPPING, ())]):
        group.main.note_step()  # a closure may have gathered the weights since `_before_step`
        if group.mesh.has_streams and is_capturing(group.mesh.device):
            group.main.mark_captured()


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _refuse_unused(parameters: list[torch.Tensor]) -> None:
    for parameter in parameters:
        attributes = parameter.__dict__
        if REPLACED in attributes and parameter.requires_grad:
            raise RuntimeError(
                f"This optimizer holds parameter {attributes[REPLACED]!r} from before it was "
                "replaced (by fully_shard, unshard_model or an assignment), so the model "
                "would not train. Build the optimizer afterwards."
            )
        if STANDS_FOR in attributes:
            raise RuntimeError(
                "This optimizer was built while parameters were gathered, and holds temporary "
                "copies. Build it before the first forward, or after model.reshard()."
            )


def _refuse_even_only(optimizer: Optimizer) -> None:
    for base in type(optimizer).__mro__:
        if base.__module__ in _EVEN_ONLY:
            library, ours = _EVEN_ONLY[base.__module__]
            raise TypeError(
                f"{library}'s {type(optimizer).__name__} cannot train mfsdp's parameters, because "
                f"it assumes that ranks hold even shards. Use mfsdp_fsdp2.optim.{ours}. {EVEN_CURE}"
            )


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
