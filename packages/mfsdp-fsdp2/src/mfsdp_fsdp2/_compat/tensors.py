"""Tensor subclasses, and kernels that work on lists."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.optim import optimizer as _optimizer
from torch.utils import _foreach_utils, _pytree

from .autograd import hook_tables, set_hook_tables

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


def make_wrapper_like(cls: type[_TensorT], like: torch.Tensor, device: torch.device) -> _TensorT:
    """Also with its offset and its conjugate and negative bits, which torch reads undispatched."""
    wrapper: _TensorT = _C.TensorBase._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    if like.is_conj() or like.is_neg():
        _C._set_conj(wrapper, like.is_conj())
        _C._set_neg(wrapper, like.is_neg())
    return wrapper


# How `nn.Parameter(tensor)` marks a tensor subclass, whose type it cannot change.
PARAMETER_FLAG = "_is_param"


def leaves(value: Any) -> list[Any]:
    return _pytree.tree_leaves(value)


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors that hold the values of a subclass. For any other tensor, itself."""
    if not is_wrapper(tensor):
        return [tensor]
    # Not `__tensor_flatten__`, which in torchao's float8 makes the host wait for the device.
    held = [each for each in vars(tensor).values() if isinstance(each, torch.Tensor)]
    return [inner for each in held for inner in inner_tensors(each)]


def holds_one_array(tensor: torch.Tensor) -> bool:
    """Whether it is plain or only wraps its values, rather than packing them as NF4 does."""
    return any((t.shape, t.dtype) == (tensor.shape, tensor.dtype) for t in inner_tensors(tensor))


def as_plain(tensor: torch.Tensor) -> torch.Tensor:
    if not is_wrapper(tensor):
        return tensor
    plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    plain.copy_(tensor)
    return plain


def is_wrapper(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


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
