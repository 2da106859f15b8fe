"""Placements. Each names an *atom*: the run of rows that a rank boundary may not cut."""

import math
from dataclasses import dataclass

from ._integers import Shape, as_int, ceil_div


class Placement:
    """The common type of `RowAtomic`, `BlockAtomic`, `TensorAtomic` and `EvenChunks`."""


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


@dataclass(frozen=True)
class EvenChunks(Placement):
    """Ranks hold the rows that `torch.chunk` gives them, as under FSDP2.

    The tensor is padded to equal chunks, and has a lane to itself.
    """


def as_placement(name: str, placement: object) -> Placement:
    if not isinstance(placement, RowAtomic | BlockAtomic | TensorAtomic | EvenChunks):
        raise TypeError(
            f"The placement of {name} must be RowAtomic(), BlockAtomic(block_size), "
            f"TensorAtomic() or EvenChunks(), not {placement!r}."
        )
    return placement


def padded_numel(shape: Shape, world_size: int) -> int:
    """Elements in the lane of an `EvenChunks` tensor."""
    return ceil_div(shape[0] if shape else 1, world_size) * world_size * math.prod(shape[1:])


def atom_numel(shape: Shape, placement: Placement) -> int:
    """Elements in the first, and so the largest, atom of a tensor."""
    if isinstance(placement, TensorAtomic) or not shape:
        return math.prod(shape)
    block_size = placement.block_size if isinstance(placement, BlockAtomic) else 1
    return min(block_size, shape[0]) * math.prod(shape[1:])
