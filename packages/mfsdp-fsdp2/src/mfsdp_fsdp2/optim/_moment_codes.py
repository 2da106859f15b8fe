"""Adam's moments in one byte each. Dimension `BLOCK` of every tensor here runs along a block.

A moment often moves by less than one code in a step, so rounding to the nearest would freeze it.
Instead values are rounded up or down by a *dither*, a fraction that depends on the step alone.
Over time that is unbiased, and it needs no random state.

All arithmetic is exact or correctly rounded, one operation at a time. Fused operations round
differently in a kernel's last few elements, which would make results depend on the shards.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

BLOCK = 2

# A float's bits, read as an integer, grow with its logarithm, and dropping the low ones leaves a
# grid. The finest grid has 2,048 points per octave. The coarsest has 8, and spans 32 octaves.
_FINEST_SHIFT, _COARSEST_SHIFT = 12, 20
_SHIFT_MASK = 0b11111
_TINY = 1e-18  # keeps a root of zero from dividing; its square is still a normal float


class Coded(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor  # one for each block


def dither_at(step: int) -> float:
    """Multiples of the golden ratio cover [0, 1) more evenly than random numbers do."""
    return (step * 40503 % 2**16) / 2**16


def decode_squares(coded: Coded) -> torch.Tensor:
    shift = coded.scales & _SHIFT_MASK
    bits = coded.codes.to(torch.int32).bitwise_left_shift_(shift).add_(coded.scales - shift)
    return bits.view(torch.float32)


def encode_squares(values: torch.Tensor, coded: Coded, dither: float) -> None:
    """Store non-negative `values` on the finest logarithmic grid that spans their block.

    A scale holds the bits of code 0's value, with the grid's shift in the lowest five. Values
    below the coarsest grid are raised to it, which can only shorten a step. Grids are aligned,
    so a value that has not changed is not rounded again when its neighbours move.
    """
    bits = values.view(torch.int32)
    top, bottom = bits.amax(BLOCK, keepdim=True), bits.amin(BLOCK, keepdim=True)
    needed = torch.frexp(((top - bottom) // 254).float()).exponent
    shift = needed.clamp_(_FINEST_SHIFT, _COARSEST_SHIFT)
    first = torch.maximum(bottom >> shift, (top >> shift) - 254)
    nudge = shift.new_full((), int(dither * 2**_COARSEST_SHIFT)) >> (_COARSEST_SHIFT - shift)
    coded.codes.copy_((bits + nudge).bitwise_right_shift_(shift).sub_(first).clamp_(0, 255))
    coded.scales.copy_((first << shift) + shift)


def root_of(squares: torch.Tensor) -> torch.Tensor:
    return squares.sqrt().clamp_(min=_TINY)


def decode_averages(coded: Coded, root: torch.Tensor) -> torch.Tensor:
    return coded.codes.float().mul_(coded.scales).mul_(root)


def encode_averages(values: torch.Tensor, coded: Coded, root: torch.Tensor, dither: float) -> None:
    """Store `values` over `root`, the stored second moment's, on a linear grid.

    That ratio is Adam's step, so an element with tiny gradients is kept as well as its neighbours.
    """
    ratios = values / root
    sizes = ratios.abs()
    scales = sizes.amax(BLOCK, keepdim=True).div_(127).clamp_(min=_TINY)
    # Storing truncates towards zero.
    coded.codes.copy_(sizes.div_(scales).add_(dither).clamp_(max=127).copysign_(ratios))
    coded.scales.copy_(scales)
