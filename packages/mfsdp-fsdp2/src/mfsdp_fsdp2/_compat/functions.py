"""Changes what one of PyTorch's Python functions does."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any


def intercept(function: Any, handler: Callable[..., Any]) -> None:
    """Turn each call of `function` into `handler(original, ...)`.

    The function object stays, so this also reaches modules that have imported it by name.
    """
    original = types.FunctionType(function.__code__, function.__globals__)
    original.__defaults__, original.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    function.__code__, function.__defaults__ = _call_handler.__code__, None
    function.__kwdefaults__ = {"_handler": handler, "_original": original}
    function.__wrapped__ = original  # for `inspect.signature`


def _call_handler(*args: Any, _handler: Any, _original: Any, **kwargs: Any) -> Any:
    return _handler(_original, *args, **kwargs)
