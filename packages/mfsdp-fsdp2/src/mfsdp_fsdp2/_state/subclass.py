"""Tensor subclasses that say, through FSDP2's hooks, what a gather is to carry."""

from __future__ import annotations

import inspect
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from .. import _compat as compat
from .._integers import ceil_div
from .._tensor import Sharding, as_bytes

_PRE, _POST = "fsdp_pre_all_gather", "fsdp_post_all_gather"


def has_hooks(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, _PRE) or hasattr(tensor, _POST)


def check_hooks(name: str, tensor: torch.Tensor) -> None:
    kind = f"Parameter {name!r} is a {type(tensor).__name__}"
    if not (hasattr(tensor, _PRE) and hasattr(tensor, _POST)):
        raise ValueError(f"{kind} with only one of {_PRE} and {_POST}. Define both.")
    if _argument_count(tensor) not in (1, 5):
        raise ValueError(
            f"{kind} whose {_PRE} must take (mesh), or (mesh, outer_size, outer_stride, module, "
            "mp_policy)."
        )


def own_chunk(piece: torch.Tensor, ranks: int, rank: int, dim: int) -> torch.Tensor:
    """A copy of a rank's chunk. It uses only the operations that FSDP2 asks of a subclass."""
    chunks = piece.chunk(ranks, dim)
    if rank < len(chunks):
        chunk = piece.new_zeros(chunks[rank].shape)
        chunk.copy_(chunks[rank])
        return chunk
    return piece.new_zeros((*piece.shape[:dim], 0, *piece.shape[dim + 1 :]))


class Payload(NamedTuple):
    """One of the tensors that each rank sends."""

    dtype: torch.dtype
    nbytes: int  # from each rank
    gathered_shape: tuple[int, ...]
    rows: int  # the ranks' parts are joined within each of this many rows


class Extension:
    """Calls one parameter's hooks, and carries the metadata from the first to the second."""

    def __init__(
        self, name: str, module: nn.Module, mesh: DeviceMesh, piece: Sharding, dim: int
    ) -> None:
        self._name, self._module, self._mesh = name, weakref.ref(module), mesh
        self._piece, self._dim = piece, dim
        self._metadata: Any = None
        self._wants_context: bool | None = None
        self.payloads: list[Payload] = []  # once `learn_payloads` has run

    def learn_payloads(self, local: torch.Tensor, policy: MixedPrecisionPolicy) -> None:
        """Collective, as the hook may be."""
        if not has_hooks(local):
            raise ValueError(
                f"Parameter {self._name!r} was sharded with all-gather hooks, and a conversion has "
                f"made it a {type(local).__name__} without them. Convert it before fully_shard."
            )
        self._wants_context = _argument_count(local) == 5
        self.payloads = list(map(self._describe, self._pre_all_gather(local, policy)))

    def inputs(self, local: torch.Tensor, policy: MixedPrecisionPolicy) -> list[torch.Tensor]:
        """What this rank sends now."""
        tensors = list(map(_tensor_of, self._pre_all_gather(local, policy)))
        now, planned = [t.nbytes for t in tensors], [each.nbytes for each in self.payloads]
        if now != planned:
            raise RuntimeError(
                f"The {_PRE} of {self._name!r} returned tensors of {now} bytes, and earlier of "
                f"{planned}. Their number and sizes must stay the same."
            )
        return tensors

    def first_result(
        self, local: torch.Tensor, outputs: Sequence[torch.Tensor], dtype: torch.dtype
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The unsharded piece, and the tensors that hold its values."""
        piece, inner = getattr(local, _POST)(tuple(outputs), self._metadata, dtype)
        if piece.shape != self._piece.shape:
            if self._dim and piece.numel() != self._piece.shape.numel():
                raise RuntimeError(
                    f"The {_POST} of {self._name!r} must drop the padding along dimension "
                    f"{self._dim}: it returned {tuple(piece.shape)} for {tuple(self._piece.shape)}."
                )
            piece = torch.as_strided(piece, self._piece.shape, self._piece.stride, 0)
        return piece, list(inner)

    def refill(
        self,
        local: torch.Tensor,
        outputs: Sequence[torch.Tensor],
        dtype: torch.dtype,
        unsharded: torch.Tensor,
    ) -> None:
        getattr(local, _POST)(tuple(outputs), self._metadata, dtype, out=unsharded)

    def gather(self, local: torch.Tensor) -> torch.Tensor:
        """The whole piece with its stored values, in new memory. Collective.

        Not by the subclass's own collectives: on gloo, torchao's NF4 corrupts the heap in those.
        """
        if compat.holds_one_array(local):  # whose hooks may round it, as float8's do
            piece = local.new_zeros(self._piece.shape)
            piece.copy_(self._piece.gather(compat.as_plain(local)))
            return piece
        self._wants_context = _argument_count(local) == 5
        sent = self._pre_all_gather(local, MixedPrecisionPolicy())
        outputs = []
        for each in sent:
            payload, ranks = self._describe(each), self._mesh.size()
            own = as_bytes(_tensor_of(each).contiguous()).view(payload.rows, -1)
            joined = torch.Size([payload.rows, own.size(1) * ranks])
            whole = Sharding(self._mesh, joined).evenly_cut(0, 1).gather(own)
            outputs.append(whole.view(-1).view(payload.dtype).view(payload.gathered_shape))
        return self.first_result(local, outputs, local.dtype)[0]

    def _pre_all_gather(self, local: torch.Tensor, policy: MixedPrecisionPolicy) -> Sequence[Any]:
        piece = self._piece
        context = (piece.shape, piece.stride, self._module(), policy) if self._wants_context else ()
        inputs, self._metadata = getattr(local, _PRE)(self._mesh, *context)
        return list(inputs)

    def _describe(self, sent: Any) -> Payload:
        tensor, ranks = _tensor_of(sent), self._mesh.size()
        shape = list(tensor.shape) or [1]
        if sent is tensor:  # it stands for the padded chunk, and comes back flat in dimension 0
            dim, rows = 0, math.prod(self._piece.shape[: self._dim]) if tensor.numel() else 1
        else:
            dim = sent.dim % len(shape)
            rows = math.prod(shape[:dim])
        if rows and tensor.numel() % rows:
            chunk = ceil_div(self._piece.shape[self._dim], ranks)
            raise RuntimeError(
                f"The {_PRE} of {self._name!r} returned shape {tuple(shape)}, which is not that of "
                f"a chunk of {chunk} along dimension {self._dim}. Shard it along dimension 0."
            )
        shape[dim] *= ranks
        return Payload(tensor.dtype, tensor.nbytes, tuple(shape), max(rows, 1))


def _tensor_of(sent: Any) -> torch.Tensor:
    """A hook returns tensors, or torch's `AllGatherInput` records."""
    tensor: torch.Tensor = sent if isinstance(sent, torch.Tensor) else sent.tensor
    return tensor


def _argument_count(tensor: torch.Tensor) -> int:
    return len(inspect.signature(getattr(tensor, _PRE)).parameters)
