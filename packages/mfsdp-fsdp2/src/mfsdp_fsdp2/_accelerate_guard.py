"""Keeps accelerate from mixing up the parameters of a model that is already sharded."""

from __future__ import annotations

import functools
import sys
from typing import Any

from torch import nn

from ._tensor import ShardedDTensor

_METHOD = "_prepare_fsdp2"


def guard_accelerate() -> None:
    """Have its FSDP2 plug-in prepare such a model apart from the optimizer.

    Given both, it looks the optimizer's parameters up again by the address of their shards. All
    empty shards have the same address, so the optimizer would get one of them in place of each.
    """
    accelerator = getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None)
    if hasattr(accelerator, _METHOD):
        _guard(accelerator)


@functools.cache
def _guard(accelerator: type) -> None:
    prepare = getattr(accelerator, _METHOD)

    @functools.wraps(prepare)
    def prepare_apart(self: Any, *objects: Any) -> Any:
        models = [each for each in objects if isinstance(each, nn.Module)]
        if not any(isinstance(p, ShardedDTensor) for each in models for p in each.parameters()):
            return prepare(self, *objects)
        others = iter(prepare(self, *(each for each in objects if not isinstance(each, nn.Module))))
        prepared = iter(prepare(self, *models))
        return [next(prepared if isinstance(each, nn.Module) else others) for each in objects]

    setattr(accelerator, _METHOD, prepare_apart)
