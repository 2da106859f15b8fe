"""Operations that each rank runs on its own rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import _compat as compat
from . import gathering
from .dispatch import Kind, handles
from .memory_format import note_conversion
from .operands import Operands, map_value, memory_of, tensors_in
from .sharding import Sharding
from .tensor import ShardedDTensor, sharding_of


@handles(Kind.POINTWISE, "copy_", "_to_copy", "clone", "_pin_memory")
@handles("fill", "fill_", "zero", "zero_", "empty_like", "zeros_like", "ones_like", "full_like")
def single(op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    written = compat.written_arguments(op)
    arguments = [*enumerate(args), *kwargs.items()]
    tensors = list(tensors_in(args, kwargs))
    targets = [value for key, value in arguments if key in written]
    sharding = _common_sharding(tensors, targets)
    # Combined with a rank's own value, a scalar must give each rank its own result.
    if sharding is None or (not sharding.shape and not targets and len(tensors) > 1):
        return gathering.gather(op, args, kwargs)
    if kwargs and compat.takes_out(op) and not _fills(args, kwargs, written, sharding.shape):
        return gathering.gather(op, args, kwargs)
    operands = Operands()
    plain = [
        operands.take(value, sharding, key in written) if isinstance(value, torch.Tensor) else value
        for key, value in arguments
    ]
    result = op(*plain[: len(args)], **dict(zip(kwargs, plain[len(args) :], strict=True)))
    gathering.check_gradient_path(op, tensors, result)
    if op is not torch.ops.aten.copy_.default:
        gathering.warn_if_gathered(op, operands)
    if op.overloadpacket.__name__ in ("clone", "_to_copy"):
        result = result.contiguous()
        note_conversion(plain[0], result, kwargs.get("memory_format"))
    return operands.finish(result, lambda local: ShardedDTensor(local.contiguous(), sharding))


@handles(Kind.OPTIMIZER_KERNEL)
def foreach(op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Foreach and fused kernels: still one call, on the lists of local tensors."""
    written = compat.written_arguments(op)
    columns = {
        position: value
        for position, value in enumerate(args)
        if isinstance(value, list) and value and isinstance(value[0], torch.Tensor)
    }
    operands = Operands()
    plain = list(args)
    shardings: Sequence[Sharding | None] | None = _aligned_shardings(columns)
    if shardings is not None:
        for position, column in columns.items():
            if type(column[0]) is ShardedDTensor:
                plain[position] = compat.local_tensors(column)
                if position in written:
                    torch.autograd.graph.increment_version(plain[position])
    else:
        shardings = _line_up(columns, written, operands, plain)
    for position, value in enumerate(args):
        if isinstance(value, torch.Tensor):
            plain[position] = operands.whole(value)
    result = op(*plain, **{key: map_value(value, operands.whole) for key, value in kwargs.items()})
    gathering.warn_if_gathered(op, operands)
    operands.finish(None, lambda tensor: tensor)
    if not isinstance(result, list):
        return result
    for index, local in enumerate(result if torch.is_grad_enabled() else ()):
        gathering.check_gradient_path(op, [column[index] for column in columns.values()], local)
    return [
        ShardedDTensor(local.contiguous(), sharding)
        if sharding
        else gathering.wrapper_for([column[index] for column in columns.values()])(local)
        for index, (local, sharding) in enumerate(zip(result, shardings, strict=True))
    ]


@handles("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full")
def new(op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ShardedDTensor:
    """`new_zeros` and its kin: sharded if the shape is the source's, else replicated."""
    source, shape, *rest = args
    template = torch.empty(0, dtype=source.dtype, device=source.device)
    sharding = source._sharding
    if not sharding.cuts or torch.Size(shape) != source.shape:
        sharding = Sharding(sharding.mesh, torch.Size(shape))
    elif op is torch.ops.aten.new_empty_strided.default:
        op, rest = torch.ops.aten.new_empty.default, []
    return ShardedDTensor(op(template, sharding.local_shape, *rest, **kwargs), sharding)


@handles("is_pinned", "record_stream")
def on_local(op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op(compat.local_tensor(args[0]), *args[1:], **kwargs)


def _common_sharding(tensors: list[torch.Tensor], targets: list[torch.Tensor]) -> Sharding | None:
    """The sharding to compute in; None if the operation needs whole tensors."""
    sharding = next(filter(None, map(sharding_of, targets or tensors)), None)
    if sharding is None or (len(targets) > 1 and any(sharding_of(t) != sharding for t in targets)):
        return None
    shape = sharding.shape
    for tensor in tensors:
        if tensor.shape != shape and torch.broadcast_shapes(tensor.shape, shape) != shape:
            return None
    return sharding


def _fills(
    args: tuple[Any, ...], kwargs: dict[str, Any], written: frozenset[int | str], shape: torch.Size
) -> bool:
    """Whether the result has the shape of `out=`. Otherwise torch would resize the local tensor."""
    inputs = tensors_in(args, {key: value for key, value in kwargs.items() if key not in written})
    shapes = {each.shape for each in inputs}
    # A scalar's local tensor has one dimension, which the result might lack.
    return bool(shape) and (shape in shapes or torch.broadcast_shapes(*shapes) == shape)


def _aligned_shardings(columns: dict[int, list[Any]]) -> list[Sharding] | None:
    """The usual case, checked quickly: lists sharded alike, beside lists of plain scalars."""
    shardings: list[Sharding] | None = None
    for position, column in columns.items():
        kinds = set(map(type, column))
        if kinds == {ShardedDTensor}:
            theirs = [tensor._sharding for tensor in column]
            if shardings is not None and theirs != shardings:
                return None
            shardings = theirs
        elif kinds != {torch.Tensor} or position == 0 or any(map(torch.Tensor.dim, column)):
            return None
    if shardings is None or not all(sharding.cuts and sharding.shape for sharding in shardings):
        return None
    return shardings


def _line_up(
    columns: dict[int, list[Any]],
    written: frozenset[int | str],
    operands: Operands,
    plain: list[Any],
) -> list[Sharding | None]:
    """Choose a sharding for each index of the lists on its own, and fill `plain` to match."""
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    shardings = []
    for row in rows:
        tensors = list(row.values())
        # A fused kernel also takes step counts, which every rank holds in full.
        targets = [row[at] for at in row if at in written and row[at].shape == tensors[0].shape]
        shardings.append(_common_sharding(tensors, targets))
    if written and _splits_memory(rows, shardings, written):
        shardings = [None] * len(rows)
    for position in columns:
        plain[position] = []
    for row, sharding in zip(rows, shardings, strict=True):
        for position, tensor in row.items():
            plain[position].append(operands.take(tensor, sharding, position in written))
    return shardings


def _splits_memory(
    rows: list[dict[int, Any]], shardings: list[Sharding | None], written: frozenset[int | str]
) -> bool:
    """Whether a tensor would be written, and be used both as a gathered copy and in pieces.

    One index of the lists would then miss what another wrote.
    """
    gathered, in_pieces, changed = set(), set(), set()
    for row, sharding in zip(rows, shardings, strict=True):
        for position, tensor in row.items():
            if isinstance(tensor, DTensor):
                memory = memory_of(tensor)
                if sharding is None or sharding_of(tensor) != sharding:
                    gathered.add(memory)
                if sharding is not None:
                    in_pieces.add(memory)
                if position in written:
                    changed.add(memory)
    return bool(gathered & in_pieces & changed)
