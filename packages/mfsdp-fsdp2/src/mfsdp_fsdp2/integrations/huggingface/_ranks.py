"""What the first rank does for all."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from mfsdp_comm.control import Control, GroupChannel


def first_ranks_value(value: Any, occasion: str) -> Any:
    """It travels as JSON."""
    return Control.of().gather(value, occasion)[0][0]


@contextlib.contextmanager
def together(occasion: str) -> Iterator[None]:
    """If the block fails on any rank, it fails on all. No rank leaves before the last is done."""
    # Not `occasion`, which may name a folder that each node spells differently.
    tag = "a step of a Hugging Face helper"
    try:
        yield
    except Exception as error:
        Control.of().gather(f"{type(error).__name__}: {error}", tag)
        raise
    except BaseException as error:  # Ctrl-C must not wait for the other ranks
        _world().abort(f"{type(error).__name__}. {occasion} was interrupted")
        raise
    for failure, ranks in Control.of().gather("", tag):
        if failure:
            raise RuntimeError(f"{occasion} failed on rank {ranks[0]}. {failure}")


@contextlib.contextmanager
def telling_peers(occasion: str) -> Iterator[None]:
    """For a block with collectives of its own: if a rank fails, the others' `together` raises."""
    channel = _world()
    try:
        yield
    except BaseException as error:
        channel.abort(f"{occasion} failed. {type(error).__name__}: {error}")
        raise


def _world() -> GroupChannel:
    assert dist.group.WORLD is not None
    return GroupChannel(dist.group.WORLD)
