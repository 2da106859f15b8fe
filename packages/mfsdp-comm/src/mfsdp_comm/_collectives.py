"""Our collectives in terms of torch.distributed's. Arguments are checked and not empty.

On NCCL, `async_op` puts a collective on the group's own stream. Without it the collective runs on
the current stream, and torch returns no work object.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mfsdp_comm import _compat as compat
from mfsdp_comm._compat import all_gather_single, reduce_scatter_single
from mfsdp_comm._operation import Operation, as_bytes, flat


class Started(NamedTuple):
    """torch's work objects, the memory that they use, and what is left to do once they end."""

    works: list[Any]
    buffers: Sequence[torch.Tensor] = ()
    finish: Callable[[], object] | None = None


def all_gather(
    group: dist.ProcessGroup,
    output: torch.Tensor,
    shard: torch.Tensor,
    op: Operation,
    gloo: bool,
    async_op: bool,
) -> Started:
    # As bytes, since transports know only some dtypes.
    buffers = output, shard = as_bytes(output), as_bytes(shard)
    if op.even:
        return Started([all_gather_single(output, shard, group=group, async_op=async_op)], buffers)
    parts = list(output.split([count * op.dtype.itemsize for count in op.counts]))
    if not gloo:
        return Started([dist.all_gather(parts, shard, group=group, async_op=async_op)], buffers)
    parts[group.rank()].copy_(shard)
    return Started(
        [
            dist.broadcast(part, group=group, group_src=owner, async_op=True)
            for owner, part in enumerate(parts)
            if part.numel()
        ]
    )


def reduce_scatter(
    group: dist.ProcessGroup,
    shard: torch.Tensor,
    full: torch.Tensor,
    op: Operation,
    gloo: bool,
    async_op: bool,
) -> Started:
    buffers = shard, full = _as_real(shard), _as_real(full)
    if op.even and not gloo:
        work = reduce_scatter_single(shard, full, group=group, async_op=async_op)
        return Started([work], buffers)
    counts = [count * 2 for count in op.counts] if op.dtype.is_complex else list(op.counts)
    if gloo:
        return _scatter_then_sum(group, shard, full, counts)
    parts = list(full.split(counts))
    return Started([dist.reduce_scatter(shard, parts, group=group, async_op=async_op)], buffers)


def all_to_all(
    group: dist.ProcessGroup,
    received: torch.Tensor,
    full: torch.Tensor,
    op: Operation,
    async_op: bool,
) -> Started:
    buffers = received, full = as_bytes(received), as_bytes(full)
    sent = None if op.even else [count * op.dtype.itemsize for count in op.counts]
    sizes = sent and [sent[group.rank()]] * len(sent)
    return Started([dist.all_to_all_single(received, full, sizes, sent, group, async_op)], buffers)


def all_reduce(group: dist.ProcessGroup, tensor: torch.Tensor, async_op: bool) -> Started:
    tensor = _as_real(tensor)
    return Started([dist.all_reduce(tensor, group=group, async_op=async_op)], [tensor])


def coalesced(
    group: dist.ProcessGroup,
    kind: str,
    wholes: Sequence[torch.Tensor],
    shards: Sequence[torch.Tensor],
    async_op: bool,
) -> Started:
    """Several even collectives of one kind as one launch. An all-reduce has no `shards`."""
    convert = as_bytes if kind == "all_gather" else _as_real
    wholes, shards = list(map(convert, wholes)), list(map(convert, shards))
    return Started([compat.coalesced(group, kind, wholes, shards, async_op)], wholes + shards)


def _scatter_then_sum(
    group: dist.ProcessGroup, shard: torch.Tensor, full: torch.Tensor, counts: list[int]
) -> Started:
    """Gloo's own reduce-scatter all-reduces a copy: twice the traffic, and equal counts only."""
    with in_inference_mode(False):
        received = full.new_empty(len(counts) * shard.numel())
    sizes = [shard.numel()] * len(counts)
    work = dist.all_to_all_single(received, full, sizes, counts, group=group, async_op=True)
    parts = received.view(len(counts), shard.numel())

    def finish() -> None:
        with in_inference_mode(shard.is_inference()):
            torch.sum(parts, dim=0, dtype=shard.dtype, out=shard)

    return Started([work], finish=finish)


def in_inference_mode(enabled: bool) -> contextlib.AbstractContextManager[object]:
    """Only where it changes anything, since a signal inside it can leave autograd turned off."""
    if enabled == torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    return torch.inference_mode(enabled)


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    vector = flat(tensor)
    return vector.view(vector.dtype.to_real()) if vector.is_complex() else vector
