"""Plans which rank holds which rows of a group of tensors. Integers only: no torch."""

from ._lane import Lane
from ._layout import GlobalLayout
from ._placement import BlockAtomic, EvenChunks, Placement, RowAtomic, TensorAtomic
from ._plan import plan

__all__ = [
    "BlockAtomic",
    "EvenChunks",
    "GlobalLayout",
    "Lane",
    "Placement",
    "RowAtomic",
    "TensorAtomic",
    "plan",
]
