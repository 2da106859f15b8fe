"""One mesh axis as a `DBuffer` sees it, and how its lanes' collectives start there."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Protocol

import torch

from mfsdp_comm._backend import Backend


class Waitable(Protocol):
    def wait(self) -> object: ...

    def wait_readable(self) -> object: ...


class Axis(Protocol):
    """The part of a backend that a DBuffer uses."""

    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    def all_gather(
        self, output: torch.Tensor, shard: torch.Tensor, *, counts: Sequence[int] | None, tag: str
    ) -> Waitable: ...

    def reduce_scatter(
        self, shard: torch.Tensor, full: torch.Tensor, *, counts: Sequence[int] | None, tag: str
    ) -> Waitable: ...

    def all_reduce(self, tensor: torch.Tensor, *, tag: str) -> Waitable: ...


# The whole lane, this rank's slice of it, and every rank's count if they differ.
Lane = tuple[torch.Tensor, torch.Tensor, tuple[int, ...] | None]


def start_lanes(kind: str, axis: Axis, lanes: Sequence[Lane], tag: str) -> list[Waitable]:
    """Start a collective on each lane: on the even ones as one launch, if the backend can."""
    handles: list[Waitable] = []
    if len(lanes) > 1 and isinstance(axis, Backend) and kind in axis._coalesced_kinds:
        joins = [
            not counts and 0 < full.nbytes <= axis._largest_coalesced for full, _, counts in lanes
        ]
        if sum(joins) > 1:
            wholes, shards, _ = zip(*itertools.compress(lanes, joins), strict=True)
            handles.append(
                axis._coalesce(kind, wholes, () if kind == "all_reduce" else shards, tag)
            )
            lanes = [lane for lane, joined in zip(lanes, joins, strict=True) if not joined]
    for full, shard, counts in lanes:
        if kind == "all_gather":
            handles.append(axis.all_gather(full, shard, counts=counts, tag=tag))
        elif kind == "reduce_scatter":
            handles.append(axis.reduce_scatter(shard, full, counts=counts, tag=tag))
        else:
            handles.append(axis.all_reduce(full, tag=tag))
    return handles
