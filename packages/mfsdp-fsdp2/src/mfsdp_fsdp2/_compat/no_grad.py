"""The guard under which the engine runs its own tensor operations."""

from __future__ import annotations

from typing import Any

import torch
from torch._functorch import pyfunctorch
from torch.utils import _python_dispatch

from .subclass_dispatch import BYPASSES_SUBCLASSES, SubclassDispatch

_C: Any = torch._C


class NoGradGuard:
    """Hides the engine's own tensor operations from whatever the caller has switched on.

    That is autograd, inference mode (buffers made under it could not train later), default
    devices, `torch.func`'s transforms, and selective checkpointing, which expects a recomputation
    to repeat each operation.
    """

    __slots__ = ("_functions", "_grad_enabled", "_inference", "_modes")

    def __init__(self) -> None:
        self._grad_enabled = torch.is_grad_enabled()
        self._functions: Any = None
        self._inference: Any = None
        self._modes: list[tuple[Any, Any]] = []

    def enter(self) -> None:
        # A signal can land right after any call. So the next two guards are stored before they
        # are entered, and `exit` asks torch whether they took effect.
        if not _C._is_torch_function_all_disabled():
            self._functions = _C.DisableTorchFunction()
            self._functions.__enter__()
        if torch.is_inference_mode_enabled():
            self._inference = torch.inference_mode(False)
            self._inference.__enter__()
        if _C._len_torch_dispatch_stack() and _selective_checkpoint_active():
            self._enter_mode(_python_dispatch._disable_current_modes())
        if _C._are_functorch_transforms_active():
            self._enter_mode(pyfunctorch.temporarily_clear_interpreter_stack())
        if BYPASSES_SUBCLASSES:  # with torch functions off, nothing else enters this mode
            self._enter_mode(SubclassDispatch())
        _C._set_grad_enabled(False)

    def exit(self) -> None:
        """Undoes as much as `enter` did. If it is interrupted, another call does the rest."""
        while self._modes:
            self._modes.pop()[0].__exit__(None, None, None)
        if self._inference is not None and not torch.is_inference_mode_enabled():
            self._inference.__exit__(None, None, None)
        if self._functions is not None and _C._is_torch_function_all_disabled():
            self._functions.__exit__(None, None, None)
        _C._set_grad_enabled(self._grad_enabled)

    def _enter_mode(self, mode: Any) -> None:
        self._modes.append((mode, mode.__enter__()))

    def __enter__(self) -> None:
        self.enter()

    def __exit__(self, *_: object) -> None:
        self.exit()


def _selective_checkpoint_active() -> bool:
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.checkpoint" for mode in modes)
