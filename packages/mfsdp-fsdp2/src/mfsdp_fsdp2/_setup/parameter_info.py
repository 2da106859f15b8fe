"""What is known of a parameter before it is sharded."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from mfsdp_layout import EvenChunks, Placement, RowAtomic
from torch import nn

from .. import _compat as compat
from .._device.mesh import DataParallel
from .._state.parameter import Location, ModelParallel
from .._state.settings import Settings
from .placements import quantized_placement


@dataclass(frozen=True, eq=False)
class ParameterInfo:
    """A parameter that is about to be sharded, and how."""

    name: str
    tensor: torch.Tensor
    locations: list[Location]
    mesh: DataParallel
    dim: int
    placement: Placement = field(default_factory=RowAtomic)
    is_quantized: bool = False
    dtype_override: torch.dtype | None = None
    cost: float | None = None  # to its owner, if the user gave a function
    hooks_module: nn.Module | None = None  # its module, if it is a subclass with all-gather hooks
    annotated: ModelParallel | None = None  # how a plain `tensor` is a piece of a larger one

    def placed(self, wanted: Placement | None, settings: Settings) -> ParameterInfo:
        ranks = self.mesh.count(self.mesh.cut_dims)
        if self.is_quantized and settings.quantize is not None:
            format = settings.quantize.format
            wanted = quantized_placement(format, self.name, self.tensor, self.dim, wanted, ranks)
        placed = replace(self, placement=wanted or RowAtomic())
        if placed.is_stock and self.mesh.depth == 2 and self.piece.size(self.dim) % ranks:
            raise ValueError(
                f"With spread_optimizer=True, EvenChunks() needs rows that the {ranks} ranks "
                f"divide, and {self.name!r} has {self.piece.size(self.dim)}. Give that parameter "
                "RowAtomic(), in a dictionary of placements."
            )
        return placed

    @property
    def is_stock(self) -> bool:
        """Whether it becomes a stock DTensor. That cannot shard a scalar."""
        return isinstance(self.placement, EvenChunks) and self.tensor.ndim > 0

    @property
    def piece(self) -> torch.Tensor:
        return compat.local_part(self.tensor).detach()

    @property
    def rows_first_shape(self) -> tuple[int, ...]:
        shape = list(self.piece.shape)
        return (shape.pop(self.dim), *shape) if shape else ()
