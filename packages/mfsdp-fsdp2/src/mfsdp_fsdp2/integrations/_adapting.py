"""What the framework adapters share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata
from types import ModuleType
from typing import Any

import torch
from torch.distributed.tensor import Placement, Replicate, Shard

from .._tensor import ShardedDTensor


def require_release(distribution: str, *series: str) -> None:
    """Adapters lean on a framework's internals, which change from one minor release to the next."""
    supported = " or ".join(f"{each}.x" for each in series)
    cure = f"Run `pip install '{distribution}=={series[-1]}.*'`."
    try:
        version = metadata.version(distribution)
    except metadata.PackageNotFoundError:
        raise ImportError(f"This adapter needs {distribution} {supported}. {cure}") from None
    if ".".join(version.split(".")[:2]) not in series:
        raise ImportError(f"mfsdp supports {distribution} {supported}, not {version}. {cure}")


def refuse(who: str, cures: Mapping[tuple[str, str], object]) -> None:
    """Raise if any (option, cure) maps to a true value, naming every such option."""
    found = [f"{option} ({cure})" for (option, cure), in_use in cures.items() if in_use]
    if found:
        raise ValueError(f"{who} does not support {'; '.join(found)}.")


@contextlib.contextmanager
def sharding_with(namespace: ModuleType, fully_shard: Callable[..., Any]) -> Iterator[None]:
    """Point a framework module's `fully_shard` elsewhere while its sharding plan runs.

    Neither framework takes the function as an argument, and a copy of its plan would drift.
    """
    original = vars(namespace)["fully_shard"]
    vars(namespace)["fully_shard"] = fully_shard
    try:
        yield
    finally:
        vars(namespace)["fully_shard"] = original


def evenly_sharded(tensor: torch.Tensor) -> torch.Tensor:
    """Copies one of our tensors into stock FSDP2's even shards. Collective."""
    if not isinstance(tensor, ShardedDTensor):
        return tensor
    placements: list[Placement] = [Replicate()] * tensor.device_mesh.ndim
    for cut in tensor._sharding.cuts:
        for mesh_dim in cut.mesh_dims:
            placements[mesh_dim] = Shard(cut.dim)
    with torch.no_grad():
        return tensor.redistribute(placements=placements)
