"""What torch.compile must skip, or must know about our modules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch._compile import _disable_dynamo

_C: Any = torch._C
_FunctionT = TypeVar("_FunctionT", bound=Callable[..., Any])

COMPILER_MODULE = "torch._dynamo"
# The modules whose frames lie between a function under `never_compiled` and its caller.
DYNAMO_WRAPPERS = (COMPILER_MODULE, "torch._compile")


def never_compiled(function: _FunctionT) -> _FunctionT:
    return cast(_FunctionT, _disable_dynamo(function))


def is_tracing() -> bool:
    return torch._guards.CompileContext.try_get() is not None


def is_tracing_operation() -> bool:
    """Tracing also runs operations for real, as when it creates an optimizer's state."""
    return is_tracing() and _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def break_graph(what: str) -> NoReturn:
    """Have torch.compile, which is tracing the caller, run `what` eagerly instead."""
    raise torch._dynamo.exc.Unsupported(f"mfsdp does not compile {what}.")


def run_uncompiled(what: str) -> None:
    if is_tracing_operation():
        break_graph(what)


def mark_managed(module: torch.nn.Module, managed: bool) -> None:
    """Dynamo then treats parameters as graph inputs, which may change between calls."""
    for flag in ("_is_fsdp_managed_module", "_fsdp_use_orig_params"):
        if managed:
            vars(module)[flag] = True
        else:
            vars(module).pop(flag, None)
