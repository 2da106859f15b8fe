"""What the framework adapters share."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata
from types import ModuleType
from typing import Any

import torch

from .. import _compat as compat
from .._tensor import ShardedDTensor, Sharding, make_dtensor, shard_like


def require_release(distribution: str, oldest: str, newest: str | None = None) -> None:
    """Refuse a release before `oldest`, and warn of one after `newest`, the last one tested.

    Both are minor releases, such as "4.57". `newest` defaults to `oldest`.
    """
    newest = newest or oldest
    needed = f"{distribution} {oldest} or later"
    cure = f"Run `pip install '{distribution}>={oldest}'`."
    try:
        version = metadata.version(distribution)
    except metadata.PackageNotFoundError:
        raise ImportError(f"This adapter needs {needed}. {cure}") from None
    if _minor_release(version) < _minor_release(oldest):
        raise ImportError(f"mfsdp supports {needed}, not {version}. {cure}")
    if _minor_release(version) > _minor_release(newest):
        warnings.warn(
            f"mfsdp's adapter is tested with {distribution} up to {newest}, not {version}. If it "
            f"misbehaves, upgrade mfsdp-fsdp2 or run `pip install '{distribution}=={newest}.*'`.",
            stacklevel=2,
        )


def _minor_release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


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
    even = Sharding(tensor.device_mesh, tensor.shape)
    # As in FSDP2, a later mesh dimension cuts first, which makes the earlier one a strided shard.
    cuts = ((mesh_dim, cut.dim) for cut in tensor._sharding.cuts for mesh_dim in cut.mesh_dims)
    for mesh_dim, dim in sorted(cuts, reverse=True):
        even = even.evenly_cut(mesh_dim, dim)
    return make_dtensor(compat.local_tensor(shard_like(tensor, even)), even, stock=True)
