"""Muon's arithmetic for one matrix, in the stages that communication comes between."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from .. import _compat as compat
from ._local import StateMetadata, local_gradient, local_state, local_weight


class MatrixStep:
    """One step of one parameter. Only `orthogonalize` needs more than this rank's rows."""

    def __init__(
        self, parameter: torch.Tensor, state: dict[str, Any], group: Mapping[str, Any]
    ) -> None:
        metadata = StateMetadata.like(parameter)
        self._shape, self._group = parameter.shape, group
        self._weight = local_weight(parameter)
        self._gradient = local_gradient(parameter)
        self._momentum = local_state(state, "momentum_buffer", metadata, parameter.device)

    def advance(self, device: torch.device) -> torch.Tensor:
        """Add the gradient to the momentum, and return the direction in memory of its own."""
        momentum = self._group["momentum"]
        direction = self._momentum.lerp_(self._gradient, 1 - momentum)
        if self._group["nesterov"]:
            direction = self._gradient.lerp(direction, momentum)
        # The iteration starts by rounding to bf16, so sending that loses nothing.
        return direction.to(device, torch.bfloat16, copy=direction is self._momentum)

    def orthogonalize(self, direction: torch.Tensor) -> torch.Tensor:
        """Overwrites `direction`, which is the whole matrix."""
        group = self._group
        return compat.newton_schulz(
            direction, group["ns_coefficients"], group["ns_steps"], group["eps"]
        )

    def apply(self, update: torch.Tensor) -> None:
        lr = float(self._group["lr"])
        adjusted = compat.adjust_muon_lr(lr, self._group["adjust_lr_fn"], self._shape)
        self._weight.mul_(1 - lr * self._group["weight_decay"])
        self._weight.add_(update.to(self._weight.device), alpha=-adjusted)

    def run_alone(self, device: torch.device) -> None:
        """For a matrix of which this rank holds all or nothing."""
        if self._weight.numel():
            self.apply(self.orthogonalize(self.advance(device)))
