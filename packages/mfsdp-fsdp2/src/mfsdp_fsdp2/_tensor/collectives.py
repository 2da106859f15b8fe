"""The collectives behind sharded tensors. They move bytes, so any dtype will do."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .. import _compat as compat

_MOST_BROADCASTS = 4  # to gather one tensor over one mesh dimension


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


def stack_over(partial: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Every rank's contiguous `partial`, along a new first dimension."""
    everyone = partial.new_empty(group.size(), *partial.shape)
    compat.all_gather_single(as_bytes(everyone), as_bytes(partial), group=group)
    return everyone


def concatenate(
    piece: torch.Tensor, dim: int, bounds: Sequence[int], mesh: DeviceMesh, mesh_dim: int
) -> torch.Tensor:
    """The ranks' pieces along one mesh dimension, joined. They start at `bounds` along `dim`."""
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
        compat.all_gather_single(as_bytes(joined), as_bytes(mine.copy_(rows)), group=group)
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
