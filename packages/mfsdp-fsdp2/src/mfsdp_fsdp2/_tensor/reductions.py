"""Reductions over a whole tensor: each rank reduces its rows, and the results are merged."""

from __future__ import annotations

import math
from typing import Any

import torch

from .. import _compat as compat
from . import gathering
from .dispatch import handles
from .operands import Operands
from .sharding import Sharding
from .tensor import ShardedDTensor, sharding_of

_ARGUMENTS = {"self", "ord", "dim", "keepdim", "dtype"}


@handles("sum", "mean", "linalg_vector_norm", "max", "min", "amax", "amin", "any", "all")
def whole_tensor(op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    named = compat.named_arguments(op, args, kwargs)
    tensor, dims = named["self"], named.get("dim")
    sharding = sharding_of(tensor)
    if (
        sharding is None
        or not named.keys() <= _ARGUMENTS
        or isinstance(dims, int)
        or (dims and len(dims) < tensor.ndim)
        or not tensor.numel()
        or tensor.is_complex()
    ):
        return gathering.gather(op, args, kwargs)
    # PyTorch itself checks the arguments, and gives the result's shape and dtype.
    sample = torch.zeros([1] * tensor.ndim, dtype=tensor.dtype, device="cpu")
    like = op(sample, *args[1:], **kwargs)
    name = op.overloadpacket.__name__
    local = compat.local_tensor(tensor)
    if name == "linalg_vector_norm":
        value = _norms([local], sharding, named.get("ord", 2), like.dtype)
    elif name in ("sum", "mean"):
        value = sharding.combine(local.sum(dtype=_wide(like.dtype)), lambda each: each.sum(0))
        value = value / tensor.numel() if name == "mean" else value
    else:
        value = _extreme(local.bool() if name in ("any", "all") else local, sharding, name)
    return _replicated(value.to(like.dtype).reshape(like.shape), sharding)


@handles("_foreach_norm")
def foreach_norm(op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One collective for all the tensors that are cut over the same ranks."""
    named = compat.named_arguments(op, args, kwargs)
    tensors, order, dtype = named["self"], named.get("ord", 2), named.get("dtype")
    norms: dict[int, torch.Tensor] = {}
    batches: dict[tuple[Any, ...], list[int]] = {}
    for index, tensor in enumerate(tensors):
        sharding = sharding_of(tensor)
        if sharding is None or tensor.is_complex():
            norms[index] = torch.linalg.vector_norm(tensor, order, dtype=dtype)
        else:
            key = (sharding.mesh, sharding.cut_mesh_dims, tensor.device, dtype or tensor.dtype)
            batches.setdefault(key, []).append(index)
    for (mesh, _, _, result_dtype), indices in batches.items():
        sharding = sharding_of(tensors[indices[0]])
        assert sharding is not None
        locals_ = [compat.local_tensor(tensors[index]) for index in indices]
        values = _norms(locals_, sharding, order, result_dtype).to(result_dtype)
        scalar = Sharding(mesh, torch.Size())
        for index, value in zip(indices, values, strict=True):
            norms[index] = ShardedDTensor(value, scalar)
    return [norms[index] for index in range(len(tensors))]


@handles("_amp_foreach_non_finite_check_and_unscale_")
def unscale_gradients(op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """GradScaler's check: if one rank finds an overflow, all must skip the step."""
    gradients, found, inverse_scale = args
    operands = Operands()
    shardings = [sharding_of(gradient) for gradient in gradients]
    pieces = [operands.take(*pair, True) for pair in zip(gradients, shardings, strict=True)]
    op(pieces, found, inverse_scale)
    operands.finish(None, lambda tensor: tensor)
    for sharding in {(s.mesh, s.cut_mesh_dims): s for s in shardings if s}.values():
        found.copy_(sharding.combine(found, lambda each: each.amax(0)))


def _norms(
    locals_: list[torch.Tensor], sharding: Sharding, order: float, dtype: torch.dtype
) -> torch.Tensor:
    wide = _wide(dtype)
    neutral = torch.full((), math.inf if order < 0 else 0, dtype=wide, device=locals_[0].device)
    held = [local for local in locals_ if local.numel()]
    found = iter(compat.foreach_norm(held, order, dtype=wide) if held else ())
    partials = torch.stack([next(found) if local.numel() else neutral for local in locals_])
    if order == 0:  # a count of the elements that are not zero
        return sharding.combine(partials, lambda each: each.sum(0))
    return sharding.combine(partials, lambda each: torch.linalg.vector_norm(each, order, dim=0))


def _extreme(local: torch.Tensor, sharding: Sharding, name: str) -> torch.Tensor:
    largest = name in ("max", "amax", "any")
    reduce = torch.amax if largest else torch.amin
    if local.numel():
        return sharding.combine(reduce(local), lambda each: reduce(each, 0))
    limits: tuple[float, float]
    if local.dtype is torch.bool:
        limits = (False, True)
    elif local.is_floating_point():
        limits = (-math.inf, math.inf)
    else:
        limits = (torch.iinfo(local.dtype).min, torch.iinfo(local.dtype).max)
    neutral = local.new_full((), limits[0] if largest else limits[1])
    return sharding.combine(neutral, lambda each: reduce(each, 0))


def _wide(dtype: torch.dtype) -> torch.dtype:
    """Partial results in 16 bits would round once per rank."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def _replicated(value: torch.Tensor, sharding: Sharding) -> ShardedDTensor:
    return ShardedDTensor(value, Sharding(sharding.mesh, value.shape))
