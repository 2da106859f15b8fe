"""One managed parameter: its sharded form, and the places where modules register it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from mfsdp_comm import DBuffer
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from .. import _compat as compat
from .._tensor import ShardedDTensor, Sharding, shard_like, user_attributes

# Attributes that mark a tensor.
REPLACED = "_mfsdp_replaced"  # a parameter that its model no longer uses; the value is its name
STANDS_FOR = "_mfsdp_stands_for"  # an unsharded parameter; the value is the sharded one
BORROWED = "_mfsdp_borrowed"  # a copy that full_parameters() has put in a module


class Location(NamedTuple):
    """Where a module keeps a parameter. Holding the module itself would make a reference cycle."""

    table: dict[str, Any]
    key: str


class ModelParallel(NamedTuple):
    """How a parameter was distributed before `fully_shard`, by tensor or expert parallelism."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    data_parallel_dims: tuple[int, ...]  # of `mesh`; the engine reduces over these itself


class ManagedParameter:
    """The *piece* is what data parallelism shards: the tensor, or its tensor-parallel part."""

    def __init__(
        self,
        key: str,
        sharded: ShardedDTensor,
        locations: list[Location],
        piece_shape: torch.Size,
        dim: int,
        model_parallel: ModelParallel | None,
    ) -> None:
        self.key = key  # in the group's layout
        self.name = key  # within the root, once that is known
        self.sharded = sharded
        self.locations = locations
        self.piece_shape = piece_shape
        self.dim = dim
        self.model_parallel = model_parallel
        self.sharding: Sharding = sharded._sharding
        self.local_shape = self.sharding.local_shape
        self.was_meta = sharded.is_meta  # until a forward has checked its values

    @property
    def local(self) -> torch.Tensor:
        """This rank's rows of the main weight."""
        return compat.local_tensor(self.sharded)

    def bind(self, tensor: torch.Tensor) -> None:
        """Make `tensor` the modules' parameter."""
        for table, key in self.locations:
            table[key] = tensor

    def relocate(self, name: str, locations: list[Location]) -> None:
        self.name, self.locations = name, locations

    def set_sharded(self, sharded: ShardedDTensor) -> None:
        self.sharded, self.was_meta = sharded, sharded.is_meta

    def note_conversion(self) -> None:
        self.was_meta |= self.sharded.is_meta

    def mark_initialized(self) -> None:
        self.was_meta = False

    def take_over(self, old: ManagedParameter) -> None:
        """Become `old` in a new layout. The user's parameter stays the same object."""
        old.sharded.grad = None
        old.sharded._become(self.sharded)
        self.sharded, self.name, self.was_meta = old.sharded, old.name, False

    def adopt(self, replacement: torch.Tensor) -> None:
        """Take over a parameter that the user put in this one's place."""
        if replacement.shape != self.sharding.shape:
            raise ValueError(
                f"Parameter {self.name!r} was sharded with shape {tuple(self.sharding.shape)} and "
                f"then replaced by one of shape {tuple(replacement.shape)}. Resize it before "
                "fully_shard, or call unshard_model, resize it and shard again."
            )
        previous = self.sharded
        if isinstance(replacement, ShardedDTensor) and replacement._sharding == self.sharding:
            self.sharded = replacement
            vars(replacement).pop(REPLACED, None)
        else:
            self.sharded = as_parameter(shard_like(replacement, self.sharding), like=replacement)
            mark_replaced(replacement, self.name)
        mark_replaced(previous, self.name)
        self.bind(self.sharded)

    def local_rows(self, buffer: DBuffer) -> torch.Tensor:
        """This parameter in a sharded buffer, shaped like its local tensor."""
        rows = buffer.tensor(self.key)
        return rows.movedim(0, self.dim) if self.dim else rows.view(self.local_shape)

    def whole_piece(self, buffer: DBuffer) -> torch.Tensor:
        """This parameter in an unsharded buffer, shaped like its piece."""
        rows = buffer.tensor(self.key)
        return rows.movedim(0, self.dim) if self.dim else rows.view(self.piece_shape)

    def own_rows(self, piece: torch.Tensor) -> torch.Tensor:
        """This rank's part of the piece."""
        if not self.sharding.cuts or self.sharding.cuts[-1].stock:
            return piece
        cut = self.sharding.cuts[-1]
        position = self.sharding.position(cut.mesh_dims)
        start, stop = cut.bounds[position : position + 2]
        return (piece if piece.ndim else piece[None]).narrow(self.dim, start, stop - start)

    def gather_piece(self, tensor: torch.Tensor | None = None) -> torch.Tensor:
        """A new copy of the main weight's piece, or that of a tensor like it. Collective."""
        source = shard_like(self.sharded if tensor is None else tensor, self.sharding)
        local = compat.local_tensor(source)
        local = local if local.is_meta else local.to(self.sharding.mesh.device_type)  # if offloaded
        return self.sharding.gather(local, keep_cuts=sum(cut.stock for cut in self.sharding.cuts))

    def unsharded(self, piece: torch.Tensor) -> torch.Tensor:
        """The piece as the module knew it before sharding: plain, or a stock DTensor."""
        if self.model_parallel is None:
            return piece
        mesh, placements, _ = self.model_parallel
        shape, stride = self.sharding.shape, self.sharding.stride
        spec = compat.make_spec(mesh, placements, shape, stride, piece.dtype)
        stock: DTensor = DTensor(piece, spec, requires_grad=False)
        return stock

    def piece_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        """This rank's addend of the piece's gradient, as a dense plain tensor."""
        if self.model_parallel is not None and isinstance(gradient, DTensor):
            _, placements, data_parallel_dims = self.model_parallel
            target = tuple(
                actual if dim in data_parallel_dims and not actual.is_shard() else wanted
                for dim, (actual, wanted) in enumerate(
                    zip(gradient.placements, placements, strict=True)
                )
            )
            if target != gradient.placements:
                gradient = gradient.redistribute(placements=target)
            gradient = compat.wait_for_tensor(gradient.to_local())
        return gradient.to_dense() if gradient.is_sparse else gradient


def mark_replaced(parameter: torch.Tensor, name: str) -> None:
    """Note that a model no longer uses `parameter`, so training it would achieve nothing."""
    vars(parameter)[REPLACED] = name


def as_parameter(tensor: Any, like: torch.Tensor) -> Any:
    """`tensor` as a parameter with the trainability, attributes and gradient hooks of `like`."""
    parameter = nn.Parameter(tensor, like.requires_grad)
    vars(parameter).update(user_attributes(like))
    compat.set_hook_tables(parameter, compat.hook_tables(like))
    return parameter
