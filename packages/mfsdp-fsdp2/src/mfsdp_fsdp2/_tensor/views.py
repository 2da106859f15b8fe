"""Views of sharded tensors. Taking one never communicates."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat as compat
from .bounds import Bounds
from .dispatch import Kind, handles
from .operands import map_value, reshaped
from .sharding import Sharding
from .tensor import LazyView, ShardedDTensor


@handles("detach", "alias")
def alias(op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensor = args[0]
    with compat.inference_mode_of(tensor):
        if tensor._lazy_view is not None:
            return ShardedDTensor._lazy(tensor._lazy_view, tensor)
        return ShardedDTensor(compat.local_tensor(tensor), tensor._sharding)


@handles("view", "_unsafe_view")
def reshape(op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Stays sharded where the ranks' rows are also whole rows of the new shape."""
    tensor, size = args
    if isinstance(size, torch.dtype) or not tensor._sharding.cuts:
        return lazy(op, args, kwargs)
    shape = op(_meta_like(tensor), size).shape
    if shape == tensor.shape:
        return alias(op, args, kwargs)
    cut, *more_cuts = tensor._sharding.cuts
    old_row, new_row = math.prod(tensor.shape[1:]), math.prod(shape[1:])
    if more_cuts or not isinstance(cut.bounds, Bounds) or cut.dim or not shape or not new_row:
        return lazy(op, args, kwargs)
    if (bounds := cut.bounds.rescaled(old_row, new_row)) is None:
        return lazy(op, args, kwargs)
    sharding = Sharding(tensor.device_mesh, shape, (cut._replace(bounds=bounds),))
    with compat.inference_mode_of(tensor):
        return ShardedDTensor(reshaped(compat.local_tensor(tensor), sharding.local_shape), sharding)


@handles(Kind.VIEW)
def lazy(op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Any other view is remembered, and applied to the whole tensor when something uses it."""
    tensor, *rest = args
    with compat.inference_mode_of(tensor):
        if tensor._lazy_view is None and not tensor._sharding.cuts:
            return map_value(
                op(compat.local_tensor(tensor), *rest, **kwargs),
                lambda view: ShardedDTensor(view, Sharding(tensor.device_mesh, view.shape)),
            )
        base, earlier = tensor._lazy_view or (alias(op, args, kwargs), lambda whole: whole)

        def apply(whole: torch.Tensor) -> Any:
            return op(earlier(whole), *rest, **kwargs)

        def part(index: int) -> Callable[[torch.Tensor], Any]:
            return lambda whole: apply(whole)[index]

        shaped = apply(_meta_like(base))
        if isinstance(shaped, torch.Tensor):
            return ShardedDTensor._lazy(LazyView(base, apply), shaped)
        return [
            ShardedDTensor._lazy(LazyView(base, part(i)), like) for i, like in enumerate(shaped)
        ]


@handles(Kind.IN_PLACE_VIEW)
def in_place(op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`t_()` and its kin turn a temporary into a view of its former self."""
    tensor, *rest = args
    if _is_idle_resize(op, args, kwargs):
        return tensor
    if (
        not isinstance(tensor, ShardedDTensor)
        or isinstance(tensor, torch.nn.Parameter)
        or op.overloadpacket.__name__.startswith(("resize", "set_"))
    ):
        raise NotImplementedError(
            f"{op} would change the shape or storage of a sharded tensor in place. "
            "Use the out-of-place form, or copy_()."
        )
    view = lazy(lambda whole: op(whole.detach(), *rest, **kwargs), (tensor,), {})
    tensor._become_view(view)
    return compat.return_and_correct_aliasing(op, args, kwargs, tensor)


def _is_idle_resize(op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Torch resizes many an `out=` to the shape that it has."""
    if op not in (torch.ops.aten.resize_.default, torch.ops.aten.resize_as_.default):
        return False
    tensor, size = args
    shape = size.shape if isinstance(size, torch.Tensor) else torch.Size(size)
    return shape == tensor.shape and kwargs.get("memory_format") is None


def _meta_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
