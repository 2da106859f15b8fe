"""Describes uneven shards to Megatron's distributed checkpoint, which assumes even ones.

Megatron describes the model as if it were unsharded, and each rank keeps its rows of that.
"""

# mypy: disable-error-code="import-not-found, import-untyped"

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.dist_checkpointing import optimizer as optimizer_checkpoint
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedTensor,
    ShardedTensorFactory,
)
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from .. import _compat as compat
from .._state.parameter import is_sharded
from .._tensor import Sharding, any_sharding_of, make_dtensor

STOCK_RANKS = "stock_fsdp2_ranks"  # a key of `metadata`


def mend_optimizer_lookup() -> None:
    """Megatron finds a parameter by `id(to_local())`, which is a new view in recent torch."""
    vars(optimizer_checkpoint)["to_local_if_dtensor"] = compat.local_or_self


def describe_uneven_shards(model: nn.Module) -> None:
    # The function is stored on the model, so a strong reference would be a cycle.
    vars(model)["sharded_state_dict"] = functools.partial(_sharded_state_dict, weakref.ref(model))


def _sharded_state_dict(
    reference: weakref.ref[Any],
    prefix: str = "",
    sharded_offsets: tuple[Any, ...] = (),
    metadata: dict[str, Any] | None = None,
) -> dict[str, Any]:
    model = reference()
    assert model is not None
    stock_ranks = _stock_ranks(model, metadata or {})
    with _placeholders(model) as parameters:
        entries = type(model).sharded_state_dict(model, prefix, sharded_offsets, metadata)
    result = {}
    for name, entry in entries.items():
        data = getattr(entry, "data", None)
        if id(data) in parameters:
            entry = _own_rows(entry, parameters[id(data)], stock_ranks)
        elif isinstance(data, torch.Tensor) and data.is_meta:
            raise ValueError(_rearranged(name))
        result[name] = entry
    return result


def _stock_ranks(model: Any, metadata: dict[str, Any]) -> int:
    if STOCK_RANKS not in metadata and model.config.gated_linear_unit:
        warnings.warn(
            "Before 0.19, Megatron's own FSDP2 wrapper interleaved the halves of gated weights in "
            "checkpoints; mfsdp's engine stores them as an unsharded model does. To load one that "
            f"such a wrapper wrote on N ranks, pass metadata={{{STOCK_RANKS!r}: N}}. N=1 silences "
            "this warning.",
            stacklevel=3,
        )
    ranks = metadata.get(STOCK_RANKS, 1)
    if not isinstance(ranks, int) or ranks < 1:
        raise ValueError(f"metadata[{STOCK_RANKS!r}] must be a number of ranks, not {ranks!r}.")
    return ranks


@contextlib.contextmanager
def _placeholders(model: nn.Module) -> Iterator[dict[int, DTensor]]:
    """Stand whole meta tensors in for the sharded parameters, and map their ids to those."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    locations = [
        (table, key, parameter, torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"))
        for table in map(compat.parameter_table, model.modules())
        for key, parameter in table.items()
        if isinstance(parameter, DTensor) and is_sharded(parameter)
    ]
    try:
        for table, key, _, placeholder in locations:
            table[key] = placeholder
        yield {id(placeholder): parameter for _, _, parameter, placeholder in locations}
    finally:
        for table, key, parameter, _ in locations:
            table[key] = parameter


def _own_rows(entry: Any, parameter: DTensor, stock_ranks: int) -> Any:
    """A factory, because optimizers reuse it for their state. They find it by its data's id."""
    sharding = any_sharding_of(parameter)
    assert sharding is not None
    local = compat.local_tensor(parameter)
    compat.count_local_access(local)  # A load writes to it in place.
    return ShardedTensorFactory(
        entry.key,
        local,
        functools.partial(_build, entry, sharding, stock_ranks),
        functools.partial(_merge, sharding, type(parameter) is DTensor),
        entry.replica_id,
    )


def _build(
    entry: Any,
    sharding: Sharding,
    stock_ranks: int,
    key: str,
    local: torch.Tensor,
    replica_id: tuple[int, ...],
    flattened_range: None,
) -> dict[str, Any]:
    rows = sharding.box[0]
    # The last element counts data-parallel replicas, of which there are none now.
    whole = dataclasses.replace(entry, key=key, replica_id=(*replica_id[:-1], 0))
    # A rank may have no rows, and an entry without contents would vanish before `_merge`.
    pieces = {"local": LocalNonpersistentObject(local)}
    for part, offset, held in _runs(_parts(whole, sharding), stock_ranks):
        start, stop = max(held.start, rows.start), min(held.stop, rows.stop)
        if start < stop:
            data = local.detach()[start - rows.start : stop - rows.start]
            pieces[str(start - rows.start)] = _piece(part, data, offset + start - held.start)
    return pieces


def _parts(whole: Any, sharding: Sharding) -> list[Any]:
    """Megatron's tensors for one parameter, whose rows they cover in order."""
    built = whole.build() if isinstance(whole, ShardedTensorFactory) else whole
    parts, start = list(nested_values([built])), 0
    for data in (part.data for part in parts):
        is_next_rows = data.is_contiguous() and data.storage_offset() == start * sharding.stride[0]
        if not is_next_rows or data.shape[1:] != sharding.shape[1:]:
            raise ValueError(_rearranged(whole.key))
        start += len(data)
    return parts


def _runs(parts: list[Any], stock_ranks: int) -> Iterator[tuple[Any, int, range]]:
    """Yields a part, a row of it, and the parameter's rows that are stored from there on.

    A gated weight has two parts, to which the stock wrapper deals the halves of each rank's shard.
    """
    turns, start = stock_ranks if len(parts) == 2 else 1, 0
    for turn, part in itertools.product(range(turns), parts):
        count, left_over = divmod(len(part.data), turns)
        if left_over:
            raise ValueError(f"{STOCK_RANKS}={turns} does not divide the rows of {part.key}.")
        yield part, turn * count, range(start, start + count)
        start += count


def _piece(part: Any, data: torch.Tensor, row: int) -> Any:
    """Megatron accepts an irregular piece only with every axis spelled out, the layer's too."""
    axis = part.prepend_axis_num
    data = data[(None,) * axis]
    offset = list(part.global_offset)
    offset[axis] += row
    return ShardedTensor(
        part.key,
        data,
        data.dtype,
        tuple(data.shape),
        part.global_shape,
        tuple(offset),
        axis_fragmentations=None,
        replica_id=part.replica_id,
        allow_shape_mismatch=part.allow_shape_mismatch,
    )


@torch.no_grad()
def _merge(sharding: Sharding, is_stock: bool, loaded: dict[str, torch.Tensor]) -> DTensor:
    local = loaded.pop("local")
    for start, piece in loaded.items():
        rows = piece.reshape(-1, *local.shape[1:])
        if rows.data_ptr() != local[int(start)].data_ptr():  # most strategies load in place
            local[int(start) :][: len(rows)] = rows
    return make_dtensor(local.detach(), sharding, is_stock)


def _rearranged(name: str) -> str:
    return (
        f"EngineDataParallel cannot checkpoint {name!r}, which Megatron rearranges other than by "
        "rows. Use AttachedDataParallel for this model."
    )
