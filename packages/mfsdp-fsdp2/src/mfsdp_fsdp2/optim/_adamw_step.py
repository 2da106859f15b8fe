"""AdamW's options, and its arithmetic on plain tensors, with moments in fp32 or in 8 bits."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from . import _moment_codes as codec
from ._moment_codes import Coded


class AdamWStep:
    """Moments come as the average, the squares and, under amsgrad, the largest squares."""

    def __init__(self, group: Mapping[str, Any], step: int) -> None:
        lr = float(group["lr"])
        self._beta1, self._beta2 = map(float, group["betas"])
        self._sign = -1.0 if group["maximize"] else 1.0
        self._decay = 1 - lr * group["weight_decay"]
        correction = math.sqrt(1 - self._beta2**step)
        self._eps = group["eps"] * correction
        self._size = lr * correction / (1 - self._beta1**step)
        self._dither = codec.dither_at(step)

    def run(
        self, weight: torch.Tensor, gradient: torch.Tensor, moments: Sequence[torch.Tensor]
    ) -> None:
        """Update `weight` and fp32 `moments` in place, without fused operations (see `codec`)."""
        averages, squares, *largest = moments
        gradient = gradient.float()
        averages.mul_(self._beta1).add_(gradient * (self._sign * (1 - self._beta1)))
        squares.mul_(self._beta2).add_((gradient * (1 - self._beta2)).mul_(gradient))
        if largest:
            squares = torch.maximum(largest[0], squares, out=largest[0])
        update = (averages * self._size).div_(squares.sqrt().add_(self._eps))
        precise = weight.to(torch.promote_types(weight.dtype, torch.float32))
        weight.copy_(precise.mul_(self._decay).sub_(update))

    def run_coded(
        self, weight: torch.Tensor, gradient: torch.Tensor, moments: Sequence[Coded]
    ) -> None:
        """The update uses this step's moments before they are rounded."""
        coded_averages, *coded_squares = moments
        squares = [codec.decode_squares(each) for each in coded_squares]
        averages = codec.decode_averages(coded_averages, codec.root_of(squares[0]))
        self.run(weight, gradient, [averages, *squares])
        for values, coded in zip(squares, coded_squares, strict=True):
            codec.encode_squares(values, coded, self._dither)
        root = codec.root_of(codec.decode_squares(coded_squares[0]))
        codec.encode_averages(averages, coded_averages, root, self._dither)


def check_adamw_options(group: Mapping[str, Any]) -> None:
    for name in ("lr", "eps", "weight_decay"):
        if not group[name] >= 0:
            raise ValueError(f"AdamW's {name} must be at least 0, not {group[name]!r}.")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"AdamW's betas must be two numbers in [0, 1), not {group['betas']!r}.")
