"""Finds an optimizer's schedulers: the only place where we search Python's objects.

An optimizer does not know its schedulers, and `reshard` is not told of them. Yet a rank that joins
with a stale one would diverge.
"""

from __future__ import annotations

import gc

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from . import _compat as compat


def schedulers_of(optimizer: Optimizer) -> dict[str, LRScheduler]:
    """The outermost ones, by the name of their class."""
    if not any("initial_lr" in group for group in optimizer.param_groups):
        return {}
    gc.collect()
    found = [
        each
        for each in gc.get_objects()
        if issubclass(type(each), LRScheduler) and vars(each).get("optimizer") is optimizer
    ]
    inner = {id(child) for each in found for child in compat.chained_schedulers(each)}
    outer = [each for each in found if id(each) not in inner]
    by_class = {type(each).__name__: each for each in outer}
    if len(by_class) < len(outer):
        raise ValueError(
            "Two schedulers of one class drive this optimizer, so their states cannot be told "
            "apart. Combine them in a ChainedScheduler, or delete the one no longer used."
        )
    return by_class
