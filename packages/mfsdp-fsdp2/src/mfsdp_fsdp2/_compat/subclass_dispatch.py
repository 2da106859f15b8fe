"""Makes torch 2.11 call the `__torch_dispatch__` of a DTensor subclass."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils import _python_dispatch

_C: Any = torch._C

# Torch 2.11 hands subclasses of DTensor to DTensor's own dispatcher, whatever they define.
BYPASSES_SUBCLASSES = torch.__version__ < (2, 12)  # type: ignore[operator]
_own_dispatch: list[type[DTensor]] = []
_COMPUTED_PROPERTIES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})


class SubclassDispatch(_python_dispatch.TorchDispatchMode):
    """A mode is asked before DTensor's dispatcher is."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for cls in types:
            if cls in _own_dispatch:
                with SubclassDispatch():
                    return cls.__torch_dispatch__(func, types, args, kwargs)
        if func is torch.ops.aten.detach_.default:  # autograd has done it, and DTensor would raise
            return args[0]
        return func(*args, **(kwargs or {}))


def _call_in_mode(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    with _C.DisableTorchFunctionSubclass():
        is_property = getattr(func, "__name__", "") == "__get__"
        if is_property and getattr(func.__self__, "__name__", "") not in _COMPUTED_PROPERTIES:
            return func(*args)
        with SubclassDispatch():
            result = func(*args, **(kwargs or {}))
        for each in result if isinstance(result, (tuple, list)) else [result]:
            if isinstance(each, torch.Tensor):
                honor_dispatch_in_backward(each, args)
        return result


def honor_dispatch_in_backward(result: torch.Tensor, operands: Iterable[Any] = ()) -> None:
    """Autograd calls no torch function, so the nodes behind `result` enter the mode themselves."""
    if not BYPASSES_SUBCLASSES or not torch.is_grad_enabled() or result.grad_fn is None:
        return
    plain = [each.grad_fn for each in operands if type(each) is torch.Tensor and each is not result]
    nodes: list[Any] = [result.grad_fn]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in plain and SubclassDispatch not in node.metadata:
            node.metadata[SubclassDispatch] = True
            # Autograd restores the thread's modes after each node.
            node.register_prehook(lambda _: _C._push_on_torch_dispatch_stack(SubclassDispatch()))
            nodes += [following for following, _ in node.next_functions]


def honor_dispatch(cls: type[DTensor]) -> None:
    """See that a DTensor subclass's `__torch_dispatch__` is called."""
    if BYPASSES_SUBCLASSES:
        _own_dispatch.append(cls)
        cls.__torch_function__ = classmethod(_call_in_mode)  # type: ignore[assignment]
