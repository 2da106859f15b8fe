"""Tensors under `torch.func`'s transforms and forward-mode differentiation."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

_C: Any = torch._C


def is_transforming() -> bool:
    return bool(_C._are_functorch_transforms_active()) or forward_ad._current_level >= 0


def layers_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """`tensor`, its tangent, and whatever transforms have wrapped in them, each with a graph."""
    if _C._functorch.is_batchedtensor(tensor):
        return layers_of(_C._functorch.get_unwrapped(tensor))
    layers = [tensor]
    if _C._functorch.is_functorch_wrapped_tensor(tensor):
        layers += layers_of(_C._functorch.get_unwrapped(tensor))
    with _C._DisableFuncTorch():
        tangent = forward_ad.unpack_dual(tensor).tangent
    return layers if tangent is None else layers + layers_of(tangent)
