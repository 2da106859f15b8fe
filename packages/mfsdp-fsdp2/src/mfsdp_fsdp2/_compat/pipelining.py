"""The two halves into which zero-bubble schedules split a backward.

Both find a weight's place in the graph through `module.parameters()`, and the second assigns
`.grad` outside autograd. Sharded parameters are in no graph, so their gradients would be lost
silently. torch has no hook around either half, so the stage's names for them are wrapped.
"""

from __future__ import annotations

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from .tensors import without_torch_function

__all__ = ["graph_leaf", "wrap_split_backward"]

# It gets a stage's parameters, and a function that runs the half on the weights that it is given.
_Wrapper = Callable[[list[torch.Tensor], Callable[[Sequence[Any]], Any]], Any]


def graph_leaf(weight: torch.Tensor) -> SimpleNamespace:
    """All that the halves use of a weight, which may be released. The second sets its `grad`."""
    with without_torch_function(), torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(weight).node if weight.requires_grad else None
    return SimpleNamespace(requires_grad=node is not None, grad_fn=node, grad=None)


def wrap_split_backward(for_inputs: _Wrapper, for_weights: _Wrapper) -> None:
    """Once, and only if pipelining is in use, since importing it is slow."""
    if (stage := sys.modules.get("torch.distributed.pipelining.stage")) is not None:
        _wrap(stage, "stage_backward_input", for_inputs)
        _wrap(stage, "stage_backward_weight", for_weights)


@functools.cache
def _wrap(stage: ModuleType, name: str, wrapper: _Wrapper) -> None:
    half: Any = getattr(stage, name, None)
    if half is None or "weights" not in (signature := inspect.signature(half)).parameters:
        warnings.warn(
            f"The pipelining of torch {torch.__version__} has no {name}(weights), so a zero-bubble "
            "schedule may lose mfsdp's gradients. Use 1F1B, or upgrade mfsdp-fsdp2.",
            stacklevel=1,
        )
        return

    @functools.wraps(half)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)

        def run(weights: Sequence[Any]) -> Any:
            bound.arguments["weights"] = iter(weights)
            return half(*bound.args, **bound.kwargs)

        return wrapper(list(bound.arguments["weights"]), run)

    setattr(stage, name, wrapped)
