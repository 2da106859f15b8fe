"""The guard under which the engine runs its own tensor operations."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import _python_dispatch

from .subclass_dispatch import BYPASSES_SUBCLASSES, SubclassDispatch

_C: Any = torch._C


class NoGradGuard:
    """Hides the engine's own tensor operations from whatever the caller has switched on.

    That is autograd, inference mode (buffers made under it could not train later), default
    devices, and selective checkpointing, which expects a recomputation to repeat each operation.
    """

    __slots__ = ("_entered", "_grad_enabled")

    def __init__(self) -> None:
        self._grad_enabled = torch.is_grad_enabled()
        self._entered: list[tuple[Any, Any]] = []

    def enter(self) -> None:
        contexts: list[Any] = [_C.DisableTorchFunction()]
        if torch.is_inference_mode_enabled():
            contexts.append(torch.inference_mode(False))
        if _C._len_torch_dispatch_stack() and _selective_checkpoint_active():
            contexts.append(_python_dispatch._disable_current_modes())
        if BYPASSES_SUBCLASSES:  # with torch functions off, nothing else enters this mode
            contexts.append(SubclassDispatch())
        for context in contexts:
            self._entered.append((context, context.__enter__()))
        _C._set_grad_enabled(False)

    def exit(self) -> None:
        """Undoes as much as `enter` did. If it is interrupted, another call does the rest."""
        while self._entered:
            self._entered.pop()[0].__exit__(None, None, None)
        _C._set_grad_enabled(self._grad_enabled)

    def __enter__(self) -> None:
        self.enter()

    def __exit__(self, *_: object) -> None:
        self.exit()


def _selective_checkpoint_active() -> bool:
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)
