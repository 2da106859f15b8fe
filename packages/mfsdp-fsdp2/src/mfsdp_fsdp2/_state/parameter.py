"""One managed parameter: its sharded form, and the places where modules register it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from mfsdp_comm import DBuffer
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from .. import _compat as compat
from .._tensor import (
    ShardedDTensor,
    Sharding,
    any_sharding_of,
    average_stock_gradients,
    become,
    make_dtensor,
    memory_format_of,
    shard_like,
    user_attributes,
)
from .subclass import Extension, has_hooks, own_chunk

# Attributes that mark a tensor.
REPLACED = "_mfsdp_replaced"  # a parameter that its model no longer uses; the value is its name
_STOCK = "_mfsdp_stock"  # a sharded parameter that is a stock DTensor, under `EvenChunks`
STANDS_FOR = "_mfsdp_stands_for"  # an unsharded parameter; the value is the sharded one
BORROWED = "_mfsdp_borrowed"  # a copy that full_parameters() has put in a module
# bitsandbytes needs this attribute in forward. If it saw it on a sharded weight, it would add keys
# to the state dictionary that FSDP2's lacks, and that torch can neither gather nor load.
_QUANT_STATE, _HIDDEN_QUANT_STATE = "quant_state", "_unsharded_quant_state"


class Location(NamedTuple):
    """Where a module keeps a parameter. Holding the module itself would make a reference cycle."""

    table: dict[str, Any]
    key: str


class ModelParallel(NamedTuple):
    """How a parameter was distributed before `fully_shard`, by tensor or expert parallelism."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    data_parallel_dims: tuple[int, ...]  # of `mesh`; the engine reduces over these itself
    is_plain: bool = False  # modules compute with the piece itself, not with a DTensor
    partial_dims: tuple[int, ...] = ()  # of `mesh`; a plain gradient is an addend along these


class ManagedParameter:
    """The *piece* is what data parallelism shards: the tensor, or its tensor-parallel part."""

    def __init__(
        self,
        key: str,
        sharded: DTensor,
        locations: list[Location],
        shardings: tuple[Sharding, Sharding],
        dim: int,
        model_parallel: ModelParallel | None,
        extension: Extension | None,
    ) -> None:
        self.key = key  # in the group's layout
        self.name = key  # within the root, once that is known
        self.sharded = sharded
        self.is_stock = type(sharded) is DTensor
        self.locations = locations
        self.sharding, self._piece_sharding = shardings
        self.piece_shape = self._piece_sharding.shape
        self.dim = dim
        self.model_parallel = model_parallel
        self.extension = extension  # if it is a tensor subclass with all-gather hooks
        self.local_shape = self.sharding.local_shape
        self.was_meta = sharded.is_meta  # until a forward has checked its values
        self.memory_format = torch.contiguous_format  # of the gathered weight

    @property
    def local(self) -> torch.Tensor:
        """This rank's rows of the main weight."""
        return compat.local_tensor(self.sharded)

    @property
    def is_channels_last(self) -> bool:
        return self.memory_format is not torch.contiguous_format

    def bind(self, tensor: torch.Tensor) -> None:
        """Make `tensor` the modules' parameter."""
        for table, key in self.locations:
            table[key] = tensor

    def relocate(self, name: str, locations: list[Location]) -> None:
        self.name, self.locations = name, locations

    def wrap(self, local: torch.Tensor) -> DTensor:
        """This rank's rows of a tensor like the parameter, as a DTensor."""
        return make_dtensor(local, self.sharding, self.is_stock)

    def set_sharded(self, sharded: DTensor) -> None:
        self.sharded, self.was_meta = sharded, sharded.is_meta
        self._mark()

    def note_conversion(self) -> None:
        self.was_meta |= self.sharded.is_meta
        self._mark()

    def follow_memory_format(self, tensor: torch.Tensor) -> None:
        if self.extension is None:  # a subclass's hooks choose its format
            self.memory_format = memory_format_of(tensor) or self.memory_format

    def mark_initialized(self) -> None:
        self.was_meta = False

    def take_over(self, old: ManagedParameter) -> None:
        """Become `old` in a new layout. The user's parameter stays the same object."""
        old.sharded.grad = None
        become(old.sharded, self.sharded)
        self.sharded, self.name, self.was_meta = old.sharded, old.name, False
        self.memory_format = old.memory_format
        self._mark()

    def adopt(self, replacement: torch.Tensor) -> None:
        """Take over a parameter that the user put in this one's place."""
        if replacement.shape != self.sharding.shape:
            raise ValueError(
                f"Parameter {self.name!r} was sharded with shape {tuple(self.sharding.shape)} and "
                f"then replaced by one of shape {tuple(replacement.shape)}. Resize it before "
                "fully_shard, or call unshard_model, resize it and shard again."
            )
        previous = self.sharded
        self.follow_memory_format(replacement)
        is_alike = type(replacement) is type(previous)
        if isinstance(replacement, DTensor) and is_alike and self._is_cut_alike(replacement):
            self._check_subclass(compat.local_tensor(replacement))
            self.sharded = replacement
            vars(replacement).pop(REPLACED, None)
        else:
            local = self._rows_of(replacement)
            self._check_subclass(local)
            self.sharded = as_parameter(self.wrap(local), like=replacement)
            mark_replaced(replacement, self.name)
        self._mark()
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
        cuts = self._piece_sharding.cuts
        if self.extension is not None:
            position = self._piece_sharding.position(cuts[0].mesh_dims)
            return own_chunk(piece, len(cuts[0].bounds) - 1, position, self.dim)
        return self._piece_sharding.piece_of(piece[None] if cuts and not piece.ndim else piece)

    def gather_piece(self, tensor: torch.Tensor | None = None) -> torch.Tensor:
        """A new copy of the main weight's piece, or that of a tensor like it. Collective."""
        source = shard_like(self.sharded if tensor is None else tensor, self.sharding)
        local = compat.local_tensor(source)
        local = local if local.is_meta else local.to(self.sharding.mesh.device_type)  # if offloaded
        if self.extension is not None and has_hooks(local):
            return self.extension.gather(local)
        piece = self._piece_sharding.gather(local)
        return piece.to(memory_format=self.memory_format) if self.is_channels_last else piece

    def unsharded(self, piece: torch.Tensor) -> torch.Tensor:
        """The piece as the module knew it before sharding: plain, or a stock DTensor."""
        if self.model_parallel is None or self.model_parallel.is_plain:
            return piece
        mesh, placements, *_ = self.model_parallel
        shape, stride = self.sharding.shape, self.sharding.stride
        spec = compat.make_spec(mesh, placements, shape, stride, piece.dtype)
        stock: DTensor = DTensor(piece, spec, requires_grad=False)
        return stock

    def piece_gradient(self, gradient: torch.Tensor, reduce_dtype: torch.dtype) -> torch.Tensor:
        """This rank's addend of the piece's gradient, as a dense plain tensor."""
        if self.model_parallel is not None and isinstance(gradient, DTensor):
            _, placements, data_parallel_dims, *_ = self.model_parallel
            target = tuple(
                actual if dim in data_parallel_dims and not actual.is_shard() else wanted
                for dim, (actual, wanted) in enumerate(
                    zip(gradient.placements, placements, strict=True)
                )
            )
            if target != gradient.placements:
                gradient = gradient.redistribute(placements=target)
            gradient = compat.wait_for_tensor(gradient.to_local())
        gradient = gradient.to_dense() if gradient.is_sparse else gradient
        if self.model_parallel is not None and self.model_parallel.partial_dims:
            dtype = torch.promote_types(gradient.dtype, reduce_dtype)
            gradient = gradient.to(dtype, copy=True).contiguous()
            for dim in self.model_parallel.partial_dims:
                dist.all_reduce(gradient, group=self.model_parallel.mesh.get_group(dim))
        return gradient

    @property
    def annotated(self) -> ModelParallel | None:
        """The model parallelism that `unsharded` does not show."""
        return self.model_parallel if self.model_parallel and self.model_parallel.is_plain else None

    def _mark(self) -> None:
        vars(self.sharded).pop(_STOCK, None)
        if self.is_stock:
            vars(self.sharded)[_STOCK] = True
            compat.count_stock_accesses(_STOCK)
            average_stock_gradients(_STOCK)

    def _is_cut_alike(self, tensor: torch.Tensor) -> bool:
        return any_sharding_of(tensor) == self.sharding

    def _rows_of(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.extension is None or isinstance(tensor, DTensor) or self.model_parallel:
            return compat.local_tensor(shard_like(tensor, self.sharding))
        return self.own_rows(tensor.detach())

    def _check_subclass(self, local: torch.Tensor) -> None:
        if type(local) is not type(self.local) and (self.extension or has_hooks(local)):
            raise ValueError(
                f"Parameter {self.name!r} was sharded as a {type(self.local).__name__} and then "
                f"replaced by a {type(local).__name__}, which is gathered in another way. Convert "
                "it before fully_shard, and load into it without assign=True."
            )


def is_sharded(tensor: torch.Tensor) -> bool:
    """Whether it is a sharded parameter of ours, rather than tensor parallelism's or FSDP2's."""
    return isinstance(tensor, ShardedDTensor) or bool(vars(tensor).get(_STOCK))


def mark_replaced(parameter: torch.Tensor, name: str) -> None:
    """Note that a model no longer uses `parameter`, so training it would achieve nothing."""
    vars(parameter)[REPLACED] = name


def as_parameter(tensor: Any, like: torch.Tensor) -> Any:
    """`tensor` as a parameter with the trainability, attributes and gradient hooks of `like`."""
    parameter = nn.Parameter(tensor, like.requires_grad)
    fields = vars(compat.local_part(parameter))  # in which a subclass keeps its values
    attributes = {k: v for k, v in unsharded_attributes(like).items() if k not in fields}
    if isinstance(parameter, DTensor) and _QUANT_STATE in attributes:
        attributes[_HIDDEN_QUANT_STATE] = attributes.pop(_QUANT_STATE)
    vars(parameter).update(attributes)
    compat.set_hook_tables(parameter, compat.hook_tables(like))
    return parameter


def unsharded_attributes(sharded: torch.Tensor) -> dict[str, Any]:
    """The user's attributes that a whole copy of `sharded` has."""
    attributes = user_attributes(sharded)
    if _HIDDEN_QUANT_STATE in attributes:
        attributes[_QUANT_STATE] = attributes.pop(_HIDDEN_QUANT_STATE)
    return attributes
