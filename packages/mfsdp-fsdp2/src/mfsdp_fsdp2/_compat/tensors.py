"""Tensor subclasses, DTensor's fields, and kernels that work on lists."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec as DTensorSpec
from torch.distributed.tensor._dtensor_spec import TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard
from torch.optim import optimizer as _optimizer
from torch.utils import _foreach_utils, _pytree

from .autograd import hook_tables, set_hook_tables

StridedShard = _StridedShard

_C: Any = torch._C
_TensorT = TypeVar("_TensorT", bound=torch.Tensor)

# The descriptors under the `grad` and `data` properties that our subclasses override.
raw_grad: Any = _C.TensorBase.grad
raw_data: Any = _C.TensorBase.data
without_torch_function: Callable[[], Any] = _C.DisableTorchFunction
foreach_copy: Callable[..., Any] = torch._foreach_copy_
foreach_zero: Callable[..., Any] = torch._foreach_zero_
foreach_norm: Callable[..., Any] = torch._foreach_norm


def make_wrapper(
    cls: type[_TensorT],
    shape: Sequence[int],
    stride: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> _TensorT:
    wrapper: _TensorT = _C.TensorBase._make_wrapper_subclass(
        cls, shape, strides=stride, dtype=dtype, device=device
    )
    return wrapper


def make_spec(
    mesh: DeviceMesh,
    placements: tuple[Placement, ...],
    shape: torch.Size,
    stride: tuple[int, ...],
    dtype: torch.dtype,
) -> DTensorSpec:
    return DTensorSpec(mesh, placements, tensor_meta=TensorMeta(shape, stride, dtype))


# A DTensor's own rows. Unlike `to_local()`, this records nothing for autograd.
local_tensor: Callable[[DTensor], torch.Tensor] = operator.attrgetter("_local_tensor")


def set_local_tensor(tensor: DTensor, local: torch.Tensor) -> None:
    tensor._local_tensor = local


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if type(tensor) is DTensor else tensor


def wait_for_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def leaves(value: Any) -> list[Any]:
    return _pytree.tree_leaves(value)


def take_metadata(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Give a wrapper another's dtype and device, which leaves that one unusable."""
    if tensor.is_meta == other.is_meta:
        raw_data.__set__(tensor, other)
        return
    other.requires_grad = tensor.requires_grad
    set_hook_tables(other, hook_tables(tensor))
    _C._swap_tensor_impl(tensor, other)


def allow_foreach(cls: type[torch.Tensor]) -> None:
    """Let optimizers and gradient clipping choose their foreach kernels for `cls`."""
    _optimizer._foreach_supported_types.append(cls)
    _foreach_utils._foreach_supported_types.append(cls)
