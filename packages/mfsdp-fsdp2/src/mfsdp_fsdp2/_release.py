"""Gives back the memory that a model holds between steps, beyond its shards."""

from __future__ import annotations

import torch
from torch import nn

from ._runtime.hooks import idle_units
from ._runtime.runtime import locate


def release_memory(model: nn.Module) -> None:
    """Free gathered weights, buffers and cleared gradients. The next step takes them again.

    Call it on every rank, between steps. Gradients that have not been cleared keep their values,
    and buffers that a backend has registered keep their addresses. On a GPU it also empties
    torch's cache, so that another process can have the memory.
    """
    units = idle_units(model, "release_memory", whole=True)
    for runtime, root in dict.fromkeys(map(locate, units)):
        runtime.run(root, root.release_memory)
    for kind in {unit.mesh.device.type for unit in units} - {"cpu"}:
        torch.get_device_module(kind).empty_cache()
