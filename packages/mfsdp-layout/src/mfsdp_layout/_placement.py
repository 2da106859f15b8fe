"""Placements. Each names an *atom*: the run of rows that a rank boundary may not cut."""

import math
from dataclasses import dataclass

from ._integers import Shape, as_int


class Placement:
    """The common type of `RowAtomic`, `BlockAtomic` and `TensorAtomic`."""


@dataclass(frozen=True)
class RowAtomic(Placement):
    """Ranks hold whole rows (indices of dimension 0)."""


@dataclass(frozen=True)
class BlockAtomic(Placement):
    """Ranks hold whole blocks of `block_size` rows. A tensor's last block may be short."""

    block_size: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "block_size", as_int(self.block_size, "block_size", 1))


@dataclass(frozen=True)
class TensorAtomic(Placement):
    """One rank, the tensor's owner, holds all of it."""


def as_placement(name: str, placement: object) -> Placement:
    if not isinstance(placement, RowAtomic | BlockAtomic | TensorAtomic):
        raise TypeError(
            f"The placement of {name} must be RowAtomic(), BlockAtomic(block_size) or "
            f"TensorAtomic(), not {placement!r}."
        )
    return placement


def atom_numel(shape: Shape, placement: Placement) -> int:
    """Elements in the first, and so the largest, atom of a tensor."""
    if isinstance(placement, TensorAtomic) or not shape:
        return math.prod(shape)
    block_size = placement.block_size if isinstance(placement, BlockAtomic) else 1
    return min(block_size, shape[0]) * math.prod(shape[1:])
