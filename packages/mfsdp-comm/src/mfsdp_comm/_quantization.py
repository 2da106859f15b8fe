"""Block formats: FP8 values (E4M3), and one scale for each block of the last two dimensions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch.nn import functional

from mfsdp_comm._alignment import ceil_div

VALUE_DTYPE = torch.float8_e4m3fn
_LARGEST = 448.0  # of E4M3
_LARGEST_EXPONENT = 8
_MANTISSA_BITS = 23  # of float32
_NAN_EXPONENT = 255


class BlockFormat(ABC):
    """A value is its FP8 number times its block's scale. Blocks at the edges may be short.

    A block that holds an infinity or a NaN dequantizes to something that is not finite either.
    """

    scale_dtype: ClassVar[torch.dtype]

    @property
    @abstractmethod
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a scale."""

    def quantize(self, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The values, in the tensor's shape, and the scales, one for each block."""
        if tensor.ndim < 2 or not tensor.is_floating_point():
            raise ValueError(
                f"{self} quantizes floating-point matrices, or stacks of them, not a "
                f"{tensor.dtype} tensor of shape {tuple(tensor.shape)}."
            )
        blocks = self._in_blocks(tensor.float())
        scales, divisors = self._scales(blocks.abs().amax((-3, -1)))
        scaled = (blocks / divisors[..., None, :, None]).clamp_(-_LARGEST, _LARGEST)
        return _from_blocks(scaled, tensor.shape).to(VALUE_DTYPE).contiguous(), scales

    def dequantize(self, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """What `values` and `scales` stand for, in float32."""
        blocks = self._in_blocks(values.float()).mul_(scales.float()[..., None, :, None])
        return _from_blocks(blocks, values.shape)

    @abstractmethod
    def _scales(self, largest: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """From each block's largest magnitude, its stored scale and what to divide it by."""

    def _in_blocks(self, tensor: torch.Tensor) -> torch.Tensor:
        """Shaped (..., block rows, height, block columns, width), padded with zeros."""
        (rows, columns), (height, width) = tensor.shape[-2:], self.block
        if rows % height or columns % width:
            tensor = functional.pad(tensor, (0, -columns % width, 0, -rows % height))
        counts = (ceil_div(rows, height), height, ceil_div(columns, width), width)
        return tensor.reshape(*tensor.shape[:-2], *counts)


@dataclass(frozen=True)
class MXFP8(BlockFormat):
    """The OCP microscaling format: 32 neighbours along a row, or a column, share a power of two."""

    along: Literal["rows", "columns"] = "rows"
    scale_dtype = torch.float8_e8m0fnu

    def __post_init__(self) -> None:
        if self.along not in ("rows", "columns"):
            raise ValueError(f"MXFP8 runs along 'rows' or 'columns', not {self.along!r}.")

    @property
    def block(self) -> tuple[int, int]:
        return (1, 32) if self.along == "rows" else (32, 1)

    def _scales(self, largest: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        # E8M0 has float32's exponent bias, so the scale is the exponent's bits, shifted down.
        exponent = (largest.view(torch.int32) >> _MANTISSA_BITS) - _LARGEST_EXPONENT
        exponent = exponent.clamp_(min=0).masked_fill_(largest.isnan(), _NAN_EXPONENT)
        divisors = (exponent << _MANTISSA_BITS).view(torch.float32).clamp_(min=2.0**-127)
        return exponent.to(torch.uint8).view(self.scale_dtype), divisors


@dataclass(frozen=True)
class BlockFP8(BlockFormat):
    """Blocks of 128 by 128 share a float32 scale, which maps their largest magnitude to 448."""

    scale_dtype = torch.float32

    @property
    def block(self) -> tuple[int, int]:
        return (128, 128)

    def _scales(self, largest: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        # A block of zeros must not be divided by zero.
        scales = (largest / _LARGEST).clamp_(min=torch.finfo(torch.float32).tiny)
        return scales, scales


def _from_blocks(blocks: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return blocks.flatten(-2).flatten(-3, -2)[..., : shape[-2], : shape[-1]]
