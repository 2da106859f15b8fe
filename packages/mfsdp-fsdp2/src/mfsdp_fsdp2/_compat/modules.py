"""A module's tables of parameters, children and buffers."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch

# The method that names a module's class in `repr`, and the attribute that DDP reads first.
NAME_METHOD = "_get_name"
DDP_IGNORED = "_ddp_params_and_buffers_to_ignore"


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def parameters_and_children(modules: list[torch.nn.Module]) -> Iterable[Any]:
    tables = itertools.chain.from_iterable(map(_PARAMETERS_AND_CHILDREN, modules))
    return itertools.chain.from_iterable(map(dict.values, tables))


_PARAMETERS_AND_CHILDREN = operator.attrgetter("_parameters", "_modules")


def is_persistent(module: torch.nn.Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


def before_load_state_dict(module: torch.nn.Module, hook: Callable[..., None]) -> Any:
    return module._register_load_state_dict_pre_hook(hook, with_module=True)


def load_assigns(metadata: dict[str, Any]) -> bool:
    """Whether a pre-hook's `metadata` comes from `load_state_dict(assign=True)`."""
    return bool(metadata.get("assign_to_params_buffers"))


def first_after_state_dict(module: torch.nn.Module, hook: Callable[..., None]) -> Any:
    """A post-hook that runs before those that the module already has."""
    handle = module._register_state_dict_hook(hook)
    hooks: Any = module._state_dict_hooks
    hooks.move_to_end(handle.id, last=False)
    return handle
