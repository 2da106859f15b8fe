"""Which box of a tensor each rank of a mesh holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard

from .. import _compat as compat
from .._integers import ceil_div
from .unpickled import Origin, origin_of

# Newer releases of torch deprecate the second name.
_all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_MOST_BROADCASTS = 4  # to gather one tensor over one mesh dimension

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
                piece = _concatenate(piece, cut.dim, bounds, self.mesh, cut.mesh_dims[depth])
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
            everyone = mine.new_empty(self.mesh.size(mesh_dim), *mine.shape)
            _all_gather(as_bytes(everyone), as_bytes(mine), group=self.mesh.get_group(mesh_dim))
            partials = reduce(everyone)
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


def stock_sharding(
    mesh: DeviceMesh, placements: Sequence[Placement], shape: torch.Size
) -> Sharding | None:
    """What PyTorch's own placements mean; None if they are partial, or give a rank no one box."""
    order: list[tuple[int, int]] = []  # of the cuts, as (mesh dimension, tensor dimension)
    for mesh_dim, placement in reversed(list(enumerate(placements))):
        if type(placement) is Shard or type(placement) is compat.StridedShard:
            at, pieces, wanted = 0, 1, getattr(placement, "split_factor", 1)
            while pieces < wanted and at < len(order):
                pieces *= mesh.size(order[at][0]) if order[at][1] == placement.dim else 1
                at += 1
            if pieces != wanted:
                return None
            order.insert(at, (mesh_dim, placement.dim))
        elif type(placement) is not Replicate:
            return None
    sharding = Sharding(mesh, shape)
    for mesh_dim, dim in order:
        sharding = sharding.evenly_cut(mesh_dim, dim)
    return sharding


def resolved(tensor: torch.Tensor) -> torch.Tensor:
    """With its values in memory as they read, which is how collectives and files take them."""
    return tensor.contiguous().resolve_conj().resolve_neg()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's memory. Transports lack some dtypes, but none lacks bytes."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def broadcast_first(tensor: torch.Tensor, group: dist.ProcessGroup, device_type: str) -> None:
    """Overwrite `tensor` with the values on the group's first rank."""
    if group.size() == 1 or tensor.is_meta or not tensor.numel():
        return
    staged = resolved(tensor.to(device_type))
    dist.broadcast(as_bytes(staged), group=group, group_src=0)
    if staged is not tensor and group.rank():
        tensor.copy_(staged)


def _concatenate(
    piece: torch.Tensor, dim: int, bounds: Sequence[int], mesh: DeviceMesh, mesh_dim: int
) -> torch.Tensor:
    rows = piece.movedim(dim, 0)
    joined = rows.new_empty(bounds[-1] - bounds[0], *rows.shape[1:])
    if joined.numel() and not piece.is_meta:
        _join_rows(joined, rows, [each - bounds[0] for each in bounds], mesh.get_group(mesh_dim))
    return joined.movedim(0, dim).contiguous()


def _join_rows(
    joined: torch.Tensor, rows: torch.Tensor, bounds: list[int], group: dist.ProcessGroup
) -> None:
    """Fill `joined` with every rank's `rows`, in place and in a few collectives at most."""
    parts = [slice(*pair) for pair in pairwise(bounds)]
    holders = [rank for rank, part in enumerate(parts) if part.start < part.stop]
    mine = joined[parts[group.rank()]]
    if len({part.stop - part.start for part in parts}) == 1:
        _all_gather(as_bytes(joined), as_bytes(mine.copy_(rows)), group=group)
    elif len(holders) <= _MOST_BROADCASTS:
        mine.copy_(rows)
        works = [
            dist.broadcast(as_bytes(joined[parts[at]]), group=group, group_src=at, async_op=True)
            for at in holders
        ]
        for work in works:
            work.wait()
    else:
        # An all-gather would pad every rank to the largest part, which may be nearly the whole.
        # A sum moves the tensor twice, but needs no other memory. Bytes, unlike floats, keep
        # every bit when zeros are added to them.
        as_bytes(joined).zero_()
        mine.copy_(rows)
        dist.all_reduce(as_bytes(joined), group=group)
