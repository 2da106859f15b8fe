"""Which box of a tensor each rank of a mesh holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard

from .. import _compat as compat
from .._integers import ceil_div
from .collectives import broadcast_first, concatenate, stack_over
from .unpickled import Origin, origin_of

EVEN_CURE = (
    "For code that assumes FSDP2's even shards, pass placement=EvenChunks() to fully_shard, or set "
    "MFSDP_PLACEMENT=even."
)


class Cut(NamedTuple):
    """A split of one tensor dimension, within the piece that earlier cuts left."""

    mesh_dims: tuple[int, ...]  # outermost first
    dim: int
    # The rank at position i holds bounds[i]:bounds[i + 1]. A tuple if `stock`, else a `Bounds`.
    bounds: Sequence[int]
    stock: bool = False  # PyTorch's even chunks, from tensor parallelism or `EvenChunks`


def stock_cut(mesh: DeviceMesh, mesh_dim: int, dim: int, length: int) -> Cut:
    ranks = mesh.size(mesh_dim)
    chunk = ceil_div(length, ranks)
    bounds = tuple(min(rank * chunk, length) for rank in range(ranks + 1))
    return Cut((mesh_dim,), dim, bounds, stock=True)


@dataclass(frozen=True)
class Sharding:
    """A shape, cut over a mesh. Without cuts every rank holds the whole tensor.

    A scalar that is cut counts as one row, so its piece has shape (1,) on its owner and (0,)
    elsewhere.
    """

    mesh: DeviceMesh
    shape: torch.Size
    cuts: tuple[Cut, ...] = ()

    def __eq__(self, other: object) -> bool:
        """Whether the local tensors line up. Those from another rank's file do not."""
        if self is other:
            return True
        if not isinstance(other, Sharding):
            return NotImplemented
        if (self.mesh, self.shape, self.cuts) != (other.mesh, other.shape, other.cuts):
            return False
        if self.origin and other.origin:
            return self.origin.holders == other.origin.holders
        origin = self.origin or other.origin
        return origin is None or origin.is_here()

    def __hash__(self) -> int:
        return hash((self.mesh, self.shape, self.cuts))

    def __deepcopy__(self, memo: dict[int, Any]) -> Sharding:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Sharding, (self.mesh, self.shape, self.cuts)

    @cached_property
    def origin(self) -> Origin | None:
        """Set if the rows came from a file."""
        return origin_of(self.mesh, self.cut_mesh_dims)

    @cached_property
    def stride(self) -> tuple[int, ...]:
        sizes = [max(size, 1) for size in self.shape]
        return tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))

    @cached_property
    def is_member(self) -> bool:
        return self.mesh.get_coordinate() is not None

    @cached_property
    def box(self) -> tuple[range, ...]:
        """This rank's indices along each dimension; none on a rank outside the mesh."""
        if not self.is_member:
            return (range(0),) * max(len(self.shape), 1)
        box = [range(size) for size in self._cut_shape]
        for cut in self.cuts:
            position = self.position(cut.mesh_dims)
            box[cut.dim] = box[cut.dim][cut.bounds[position] : cut.bounds[position + 1]]
        return tuple(box)

    @cached_property
    def local_shape(self) -> torch.Size:
        return torch.Size(map(len, self.box))

    @cached_property
    def cut_mesh_dims(self) -> tuple[int, ...]:
        return tuple(sorted(mesh_dim for cut in self.cuts for mesh_dim in cut.mesh_dims))

    @cached_property
    def placements(self) -> tuple[Placement, ...]:
        placements: list[Placement] = [Replicate()] * self.mesh.ndim
        for index, cut in enumerate(self.cuts):
            for mesh_dim in cut.mesh_dims:
                placements[mesh_dim] = (
                    self._stock_placement(cut, self.cuts[:index])
                    if cut.stock
                    else RowShard(self._bare(), cut, mesh_dim)
                )
        return tuple(placements)

    def evenly_cut(self, mesh_dim: int, dim: int) -> Sharding:
        """This one, with each rank's box cut further into PyTorch's even chunks."""
        length = self.local_shape[dim] if self.is_member else self.shape[dim]
        cut = stock_cut(self.mesh, mesh_dim, dim, length)
        return Sharding(self.mesh, self.shape, (*self.cuts, cut))

    def has_rows_of(self, shape: torch.Size) -> bool:
        """Whether the same cuts suit a tensor of this shape."""
        if not (shape and self.shape):
            return shape == self.shape
        return all(shape[cut.dim : cut.dim + 1] == (self.shape[cut.dim],) for cut in self.cuts)

    def spec(self, dtype: torch.dtype) -> compat.DTensorSpec:
        if dtype not in self._specs:
            self._specs[dtype] = compat.make_spec(
                self.mesh, self.placements, self.shape, self.stride, dtype
            )
        return self._specs[dtype]

    def position(self, mesh_dims: tuple[int, ...]) -> int:
        position = 0
        for mesh_dim in mesh_dims:
            position = position * self.mesh.size(mesh_dim) + self._coordinate[mesh_dim]
        return position

    def piece_of(self, whole: torch.Tensor) -> torch.Tensor:
        """A view of this rank's part of `whole`, whose shape may also broadcast to ours."""
        missing = len(self.box) - whole.ndim
        for dim in range(whole.ndim):
            indices, length = self.box[missing + dim], self._cut_shape[missing + dim]
            if whole.size(dim) == length != len(indices):
                whole = whole.narrow(dim, indices.start, len(indices))
        return whole

    def local_copy(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's part of a tensor of our shape, in memory of its own."""
        piece = self.piece_of(whole.reshape(self._cut_shape))
        return piece.clone(memory_format=torch.contiguous_format)

    def gather(self, local: torch.Tensor) -> torch.Tensor:
        """Undo all cuts, into new memory. Collective."""
        self._before_collective()
        piece = local if local.is_meta else local.to(self.mesh.device_type)
        for cut in reversed(self.cuts):
            stride = 1
            for depth in reversed(range(len(cut.mesh_dims))):
                ranks = self.mesh.size(cut.mesh_dims[depth])
                first = self.position(cut.mesh_dims[:depth]) * ranks * stride
                bounds = cut.bounds[first : first + ranks * stride + 1 : stride]
                piece = concatenate(piece, cut.dim, bounds, self.mesh, cut.mesh_dims[depth])
                stride *= ranks
        piece = piece.to(local.device, copy=piece is local)
        return piece if self.shape else piece.view(())

    def combine(
        self, partials: torch.Tensor, reduce: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        """Merge per-rank results; `reduce` collapses dimension 0, the ranks. Collective.

        Gathering first, unlike an all-reduce, keeps NaN in a maximum and gives every rank the
        same bits.
        """
        self._before_collective()
        device = partials.device
        for mesh_dim in () if partials.is_meta else self.cut_mesh_dims:
            mine = partials.to(self.mesh.device_type).contiguous()
            partials = reduce(stack_over(mine, self.mesh.get_group(mesh_dim)))
        return partials.to(device)

    def unify_replicas(self, local: torch.Tensor) -> None:
        """Give all ranks that hold the same box the first one's values. Collective."""
        compat.run_uncompiled("random values that replicas must share")
        for mesh_dim in range(self.mesh.ndim if self.is_member else 0):
            if mesh_dim not in self.cut_mesh_dims:
                self.check_origin([mesh_dim])
                broadcast_first(local, self.mesh.get_group(mesh_dim), self.mesh.device_type)

    def check_origin(self, mesh_dims: Sequence[int]) -> None:
        """Raise if the rows came from a file, and cannot take part in collectives over these."""
        if self.origin is not None:
            self.origin.check_rows()
            for mesh_dim in mesh_dims:
                self.origin.check_group(mesh_dim)

    def _stock_placement(self, cut: Cut, earlier: Sequence[Cut]) -> Placement:
        """PyTorch cuts in the mesh's order, unless a strided shard says what came before it."""
        before = [d for each in earlier if each.dim == cut.dim for d in each.mesh_dims]
        pieces = math.prod(self.mesh.size(d) for d in before if d > cut.mesh_dims[0])
        return compat.StridedShard(cut.dim, split_factor=pieces) if pieces > 1 else Shard(cut.dim)

    def _before_collective(self) -> None:
        compat.run_uncompiled("an operation that needs other ranks' rows")
        self.check_origin(self.cut_mesh_dims)
        if not self.is_member:
            raise RuntimeError(
                f"Rank {dist.get_rank()} is not part of this tensor's mesh "
                f"({self.mesh.mesh.tolist()}), so it cannot read the tensor."
            )

    @property
    def _cut_shape(self) -> torch.Size:
        as_row = not self.shape and (self.cuts or not self.is_member)
        return torch.Size([1]) if as_row else self.shape

    @cached_property
    def _specs(self) -> dict[torch.dtype, compat.DTensorSpec]:
        return {}

    @cached_property
    def _coordinate(self) -> list[int]:
        return list(self.mesh.get_coordinate() or ())

    def _bare(self) -> Sharding:
        # A placement that pointed back at the object caching it would be a reference cycle.
        return Sharding(self.mesh, self.shape, self.cuts)


class RowShard(compat.UnevenShard):
    """A shard placement with explicit, uneven bounds."""

    def __init__(self, sharding: Sharding, cut: Cut, mesh_dim: int) -> None:
        super().__init__(cut.dim)
        self.sharding, self.cut, self.mesh_dim = sharding, cut, mesh_dim

    def local_indices(self, length: int, rank: int) -> list[int]:
        if rank != self.sharding.position((self.mesh_dim,)):
            raise NotImplementedError("mfsdp placements only report the calling rank's rows.")
        # PyTorch applies placements in mesh order, and our cut comes last. So the first of our
        # placements selects this rank's rows of every tensor-parallel piece.
        if self.mesh_dim != min(self.cut.mesh_dims):
            return list(range(length))
        position = self.sharding.position(self.cut.mesh_dims)
        rows = range(*self.cut.bounds[position : position + 2])
        pieces = range(0, length, max(self.cut.bounds[-1], 1))
        return [piece + row for piece in pieces for row in rows]

    def refuse_even_split(self) -> NoReturn:
        raise ValueError(f"This method would cut even chunks, but {self} does not. {EVEN_CURE}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RowShard) and self.cut == other.cut

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.cut)

    def __reduce__(self) -> tuple[Any, ...]:
        return RowShard, (self.sharding, self.cut, self.mesh_dim)

    def __deepcopy__(self, memo: dict[int, Any]) -> RowShard:
        return self

    def __repr__(self) -> str:
        return f"RowShard(dim={self.cut.dim}, bounds={self.cut.bounds})"

    __str__ = __repr__
