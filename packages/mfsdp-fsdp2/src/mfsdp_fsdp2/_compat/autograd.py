"""The running backward, hooks on tensors, and autograd's modes."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch

_C: Any = torch._C

graph_task_id: Callable[[], int] = _C._current_graph_task_id
NO_GRAPH_TASK = -1


def in_backward() -> bool:
    return graph_task_id() != NO_GRAPH_TASK


def in_custom_function() -> bool:
    """Whether the forward of an `autograd.Function` is running, as in a reentrant checkpoint."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def after_graph_task(callback: Callable[[], None]) -> None:
    """Run `callback` when the running backward ends. If that raises, it is dropped instead."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_newest_node(node: Any) -> bool:
    """Whether autograd has recorded nothing since `node`, and so will run it first."""
    return node is not None and bool(node._sequence_nr() + 1 == _C._autograd._get_sequence_nr())


def gradient_hooks(tensors: Iterable[torch.Tensor]) -> list[Any]:
    """Each tensor's table of `register_hook` hooks, or None."""
    return list(map(_GRADIENT_HOOKS, tensors))


_GRADIENT_HOOKS = operator.attrgetter("_backward_hooks")


def share_gradient_hooks(tensor: torch.Tensor, table: Any) -> None:
    tensor._backward_hooks = table


def hook_tables(tensor: torch.Tensor) -> tuple[Any, Any]:
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def set_hook_tables(tensor: torch.Tensor, tables: tuple[Any, Any]) -> None:
    """The tables are shared rather than copied, so that their handles still remove hooks."""
    if tables[0]:
        tensor._backward_hooks = tables[0]
    if tables[1]:
        tensor._post_accumulate_grad_hooks = tables[1]


def has_post_accumulate_hooks(tensors: Iterable[torch.Tensor]) -> bool:
    return any(map(_POST_ACCUMULATE_HOOKS, tensors))


def run_post_accumulate_hooks(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in filter(_POST_ACCUMULATE_HOOKS, tensors):
        for hook in list(_POST_ACCUMULATE_HOOKS(tensor).values()):
            hook(tensor)


_POST_ACCUMULATE_HOOKS = operator.attrgetter("_post_accumulate_grad_hooks")


is_profiling: Callable[[], bool] = _C._autograd._profiler_enabled


def inference_mode_of(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """A view must be an inference tensor exactly if its base is."""
    if torch.is_inference_mode_enabled() == tensor.is_inference():
        return contextlib.nullcontext()
    return torch.inference_mode(tensor.is_inference())
