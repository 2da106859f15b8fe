"""This rank's part of a parameter, its gradient and its state, as plain tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from .._tensor import ShardedDTensor, Sharding, any_sharding_of, shard_like


class StateMetadata(NamedTuple):
    """What one tensor of optimizer state looks like. Without a sharding it is a plain tensor."""

    shape: torch.Size
    dtype: torch.dtype
    sharding: Sharding | None

    @classmethod
    def like(cls, parameter: torch.Tensor, dtype: torch.dtype | None = None) -> StateMetadata:
        return cls(parameter.shape, dtype or parameter.dtype, checked_sharding(parameter))


def describe(group: Mapping[str, Any], index: int) -> str:
    """A group's parameter, as errors name it."""
    name = repr(group["param_names"][index]) if "param_names" in group else f"number {index}"
    return f"parameter {name} of shape {tuple(group['params'][index].shape)}"


def evaluate(closure: Callable[[], Any] | None) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()


def checked_sharding(parameter: torch.Tensor) -> Sharding | None:
    """How our DTensors, and PyTorch's own, are cut. None for a plain tensor."""
    sharding = any_sharding_of(parameter)
    if sharding is None and isinstance(parameter, DTensor):
        raise ValueError(
            f"A parameter of shape {tuple(parameter.shape)} has placements {parameter.placements}, "
            "but mfsdp's optimizers take only Shard and Replicate on PyTorch's own DTensors. "
            "Shard the model with mfsdp_fsdp2.fully_shard."
        )
    return sharding


def local_weight(parameter: torch.Tensor) -> torch.Tensor:
    return parameter.to_local() if isinstance(parameter, DTensor) else parameter


def local_gradient(parameter: torch.Tensor) -> torch.Tensor:
    """Call it on every rank, even one with no rows: a first read may reduce the gradient."""
    gradient = parameter.grad
    assert gradient is not None
    if gradient.is_sparse:
        raise RuntimeError(
            f"A parameter of shape {tuple(parameter.shape)} has a sparse gradient, which mfsdp's "
            "optimizers cannot use. Build its module with sparse=False."
        )
    if type(parameter) is DTensor and type(gradient) is DTensor:
        if gradient.placements != parameter.placements:  # a partial sum, for one
            gradient = gradient.redistribute(placements=parameter.placements)
        return gradient.to_local()
    return local_weight(_cut_like(gradient, checked_sharding(parameter)))


def local_state(
    state: dict[str, Any], key: str, wanted: StateMetadata, device: torch.device
) -> torch.Tensor:
    """`state[key]`, which starts as zeros. What was loaded in another sharding is cut anew."""
    if key not in state:
        shape = wanted.shape if wanted.sharding is None else wanted.sharding.local_shape
        zeros = torch.zeros(shape, dtype=wanted.dtype, device=device)
        state[key] = zeros if wanted.sharding is None else ShardedDTensor(zeros, wanted.sharding)
    found = state[key]
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        raise ValueError(
            f"The optimizer's {key!r} has shape {tuple(found.shape)} and {found.dtype}, but its "
            f"parameter needs {tuple(wanted.shape)} and {wanted.dtype}. Load state that was "
            "saved for the same parameters in the same order, sharded along the same "
            "dimensions."
        )
    state[key] = _cut_like(found, wanted.sharding)
    return local_weight(state[key])


def _cut_like(tensor: torch.Tensor, sharding: Sharding | None) -> torch.Tensor:
    if sharding is None:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    found = tensor._sharding if isinstance(tensor, ShardedDTensor) else None
    return tensor if found is sharding or found == sharding else shard_like(tensor, sharding)
