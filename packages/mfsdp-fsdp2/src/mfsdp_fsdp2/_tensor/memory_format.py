"""Channels-last weights. Shards are always contiguous, so they only record the request."""

from __future__ import annotations

import functools

import torch
from torch.distributed.tensor import DTensor

from .. import _compat as compat

_REQUEST = "_mfsdp_memory_format"  # on the storage, where `detach()` and `.data` keep it
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@functools.cache  # every forward asks, for each convolution
def strides_in(shape: torch.Size, memory_format: torch.memory_format) -> tuple[int, ...]:
    return torch.empty(shape, device="meta", memory_format=memory_format).stride()


def memory_format_of(tensor: torch.Tensor) -> torch.memory_format | None:
    """What its strides show, or what it was last converted to. None if neither says."""
    if (channels_last := _CHANNELS_LAST.get(tensor.ndim)) is None:
        return None
    usual = strides_in(tensor.shape, torch.contiguous_format)
    if usual != tensor.stride() == strides_in(tensor.shape, channels_last):
        return channels_last
    if isinstance(tensor, DTensor) and type(local := compat.local_tensor(tensor)) is torch.Tensor:
        return getattr(local.untyped_storage(), _REQUEST, None)
    return None


def note_conversion(
    source: torch.Tensor, result: torch.Tensor, requested: torch.memory_format | None
) -> None:
    """Both are local tensors."""
    if result.ndim in _CHANNELS_LAST and type(source) is type(result) is torch.Tensor:
        if requested in (None, torch.preserve_format):
            requested = getattr(source.untyped_storage(), _REQUEST, None)
        vars(result.untyped_storage())[_REQUEST] = requested
