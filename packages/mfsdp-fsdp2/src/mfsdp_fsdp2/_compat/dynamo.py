"""What torch.compile must skip, or must know about our modules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch._compile import _disable_dynamo

_FunctionT = TypeVar("_FunctionT", bound=Callable[..., Any])


def never_compiled(function: _FunctionT) -> _FunctionT:
    return cast(_FunctionT, _disable_dynamo(function))


def is_tracing() -> bool:
    return torch._guards.CompileContext.try_get() is not None


def mark_managed(module: torch.nn.Module, managed: bool) -> None:
    """Dynamo then treats parameters as graph inputs, which may change between calls."""
    for flag in ("_is_fsdp_managed_module", "_fsdp_use_orig_params"):
        if managed:
            vars(module)[flag] = True
        else:
            vars(module).pop(flag, None)
