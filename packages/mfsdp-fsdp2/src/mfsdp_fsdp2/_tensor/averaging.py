"""Averages the gradient of a plain tensor that was taken from a sharded parameter.

Such a tensor may meet a rank's own data outside any unit, where the engine reduces nothing. If it
does not, all ranks have the same gradient, and the mean changes nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from .. import _compat as compat

# The attribute of a main weight's storage: a function that gives its unit's own factor, or None.
DIVIDE_FACTOR = "_mfsdp_divide_factor"


def average_gradient(plain: torch.Tensor, source: DTensor, mesh_dims: Iterable[int]) -> None:
    mesh = source.device_mesh
    groups = [mesh.get_group(dim) for dim in mesh_dims if mesh.size(dim) > 1]
    if groups and plain.requires_grad:
        parameter = _parameter_behind(source)
        local = None if parameter is None else compat.local_tensor(parameter)
        plain.register_hook(functools.partial(_average, groups, mesh.device_type, local))


@functools.cache
def average_stock_gradients(mark: str) -> None:
    """Do the same for `full_tensor()` of stock DTensors that have the attribute `mark`."""

    def full_tensor(original: Callable[..., torch.Tensor], self: DTensor, **options: Any) -> Any:
        whole = original(self, **options)
        is_eager = not torch.compiler.is_compiling() and options.get("grad_placements") is None
        if is_eager and whole.requires_grad and hasattr(_parameter_behind(self), mark):
            average_gradient(whole, self, range(self.device_mesh.ndim))
        return whole

    compat.intercept(DTensor.full_tensor, full_tensor)


def _parameter_behind(tensor: torch.Tensor) -> DTensor | None:
    """The leaf that casts, views and other operations on one tensor have made `tensor` from."""
    node: Any = tensor.grad_fn
    while node is not None and not hasattr(node, "variable"):
        inputs = [each for each, _ in node.next_functions if each is not None]
        if len(inputs) != 1:
            return None
        node = inputs[0]
    leaf = tensor if node is None else node.variable
    return leaf if isinstance(leaf, DTensor) else None


def _average(
    groups: Sequence[dist.ProcessGroup],
    device_type: str,
    main_weight: torch.Tensor | None,
    gradient: torch.Tensor | None,
) -> torch.Tensor | None:
    if gradient is None:
        return None
    own = gradient.detach().to_dense()
    dtype = torch.promote_types(own.dtype, torch.float32)
    mean = own.to(device_type, dtype, copy=True, memory_format=torch.contiguous_format)
    for group in groups:
        dist.all_reduce(mean, group=group)
        mean /= group.size()
    mean = mean.to(own)
    if main_weight is not None and _divide_factor(main_weight) is not None:
        _refuse_differences(groups, device_type, own, mean)
    return mean + (gradient - own) if gradient.requires_grad else mean


def _divide_factor(local: torch.Tensor) -> float | None:
    read = getattr(local.untyped_storage(), DIVIDE_FACTOR, None)
    return None if read is None else read()


def _refuse_differences(
    groups: Sequence[dist.ProcessGroup], device_type: str, own: torch.Tensor, mean: torch.Tensor
) -> None:
    """A penalty counts once and data counts on every rank, so no one factor suits both."""
    differs = (own - mean).abs().sum().gt(1e-4 * mean.abs().sum()).to(device_type, torch.int32)
    for group in groups:
        dist.all_reduce(differs, group=group)
    if differs.item():
        raise RuntimeError(
            "A tensor from full_tensor() or to_local() met each rank's own data, and its unit has "
            "a gradient divide factor, so its gradient would not be averaged as the others are. "
            "Use the parameter inside its unit's forward, or give full_tensor() grad_placements."
        )
