"""Ways to step in where PyTorch offers a custom placement no hook."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .dtensor import local_tensor
from .dynamo import is_tracing, never_compiled
from .functions import intercept
from .storage import count_local_access
from .tensors import inner_tensors, raw_data


def on_new_dtensor(hook: Callable[[DTensor], None]) -> None:
    """Call `hook` on each stock DTensor that Python code constructs."""
    original = DTensor.__init__

    @functools.wraps(original)
    def initialize(self: DTensor, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        hook(self)

    DTensor.__init__ = never_compiled(initialize)  # type: ignore[method-assign]


@functools.cache
def count_stock_accesses(mark: str) -> None:
    """Edits through `.data` or `to_local()` may move no version counter, so count the calls.

    The `.data` of a tensor with the attribute `mark` shares its counter, in case it is kept.
    """

    def read_data(tensor: DTensor) -> Any:
        count_access(tensor)
        return tensor.detach() if hasattr(tensor, mark) else raw_data.__get__(tensor)

    def to_local(original: Callable[..., Any], self: DTensor, **options: Any) -> Any:
        count_access(self)
        return original(self, **options)

    DTensor.data = property(read_data, raw_data.__set__)  # type: ignore[assignment]
    intercept(DTensor.to_local, to_local)


def count_access(tensor: DTensor) -> None:
    """Record that the user may be about to edit a stock DTensor's local values."""
    if not (torch.compiler.is_compiling() or is_tracing()):
        for inner in filter(torch._C._has_storage, inner_tensors(local_tensor(tensor))):
            count_local_access(inner)


class _ListEdits:
    """Counts in-place `_foreach` operations on stock DTensors, which move no version counter.

    Only the first after each reading is seen and counted, so an optimizer pays for one.
    """

    def __init__(self) -> None:
        self._count, self._is_watching = 0, False

    def read(self) -> int:
        if not self._is_watching:
            self._is_watching = True
            DTensor._op_dispatcher._custom_op_handlers.update(self._handlers)
        return self._count

    @functools.cached_property
    def _handlers(self) -> dict[Any, Callable[..., Any]]:
        names = [name for name in dir(torch) if re.fullmatch("_(foreach|fused)_.*_", name)]
        packets = [getattr(torch.ops.aten, name) for name in names]
        operators = {getattr(each, overload) for each in packets for overload in each.overloads()}
        theirs = DTensor._op_dispatcher._custom_op_handlers
        return dict.fromkeys(operators - theirs.keys(), self._note)

    def _note(self, operator: Any, args: Any, kwargs: Any) -> Any:
        for each in self._handlers:
            DTensor._op_dispatcher._custom_op_handlers.pop(each, None)
        self._count, self._is_watching = self._count + 1, False
        return operator(*args, **kwargs)


list_edits = _ListEdits().read
