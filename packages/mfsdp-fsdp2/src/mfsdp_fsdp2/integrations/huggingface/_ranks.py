"""What the first rank does for all."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import torch.distributed as dist

_T = TypeVar("_T")


def from_each_rank(value: _T) -> list[_T]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def together(occasion: str) -> Iterator[None]:
    """If the block fails on any rank, it fails on all. No rank leaves before the last is done."""
    try:
        yield
    except Exception as error:
        from_each_rank(f"{type(error).__name__}: {error}")
        raise
    for rank, failure in enumerate(from_each_rank("")):
        if failure:
            raise RuntimeError(f"{occasion} failed on rank {rank}. {failure}")
