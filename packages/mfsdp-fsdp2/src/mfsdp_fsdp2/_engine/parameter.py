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
from .optimizer_guard import REPLACED, mark_replaced


class Site(NamedTuple):
    """A registration. It holds the module's table rather than the module, which holds us."""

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
        sites: list[Site],
        piece_shape: torch.Size,
        dim: int,
        model_parallel: ModelParallel | None,
    ) -> None:
        self.key = key  # in the group's layout
        self.name = key  # within the root, once that is known
        self.sharded = sharded
        self.sites = sites
        self.piece_shape = piece_shape
        self.dim = dim
        self.model_parallel = model_parallel
        self.sharding: Sharding = sharded._sharding
        self.local_shape = self.sharding.local_shape
        self.was_meta = sharded.is_meta  # until a forward has checked its values

    def register(self, tensor: torch.Tensor) -> None:
        for table, key in self.sites:
            table[key] = tensor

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
        self.register(self.sharded)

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
        """The piece of the master, or of a tensor like it, in memory of its own. Collective."""
        local = shard_like(self.sharded if tensor is None else tensor, self.sharding)._local_tensor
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


def as_parameter(tensor: Any, like: torch.Tensor) -> Any:
    """`tensor` as a parameter with the trainability, attributes and gradient hooks of `like`."""
    parameter = nn.Parameter(tensor, like.requires_grad)
    vars(parameter).update(user_attributes(like))
    compat.set_hook_tables(parameter, compat.hook_tables(like))
    return parameter
