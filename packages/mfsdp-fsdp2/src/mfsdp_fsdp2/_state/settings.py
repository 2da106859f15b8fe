"""A unit's options, shared with its groups."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

from .. import _compat as compat
from .._device.mesh import DataParallel
from .quantize import Quantize
from .strategy import Strategy


@dataclass
class Settings:
    precision: MixedPrecisionPolicy
    offload: bool
    pin_memory: bool
    strategy: Strategy
    backend: Any  # as the user named it
    post_forward_size: int | None  # an integer reshard_after_forward
    quantize: Quantize | None
    max_lanes: int | None
    owner_cost: Callable[[str, tuple[int, ...]], float] | None
    memory_budget: int | None = None
    # What the root's memory_budget has bought for this unit.
    kept_by_budget: bool = False
    within_node: bool = False
    gather_in_backward: bool = True
    divide_factor: float | None = None
    zeros_for_unused: bool = False
    max_reductions: int = 1
    reduce_hook: Callable[[torch.Tensor], None] | None = None
    reduce_hook_stream: Any = None
    custom_gather: Any = None
    custom_reduce: Any = None
    custom_all_reduce: Any = None
    reduce_input_fn: Callable[..., Callable[[torch.Tensor], None]] | None = None
    separate_reductions: bool = False
    keep_storage: bool = False
    gather_in_current_stream: bool = False
    manual_finalization: bool = False
    # What param_dtype_override_fn chose in place of param_dtype, by the parameter's key.
    dtype_overrides: dict[str, torch.dtype] = field(default_factory=dict)

    def update(self, **options: Any) -> None:
        assert options.keys() <= vars(self).keys(), options
        vars(self).update(options)

    def check_mesh(self, shards: int) -> None:
        if (size := self.post_forward_size) is not None and size < shards and shards % size:
            raise ValueError(
                f"reshard_after_forward={size} does not divide a shard axis of {shards} ranks."
            )

    def node_ranks(self, mesh: DataParallel) -> int | None:
        """How many ranks would share the weights after forward `within_node`; None if none can."""
        if mesh.depth != 1 or self.post_forward_size is not None or self.custom_gather is not None:
            return None
        ranks = mesh.backend.ranks_per_node
        return ranks if 1 < ranks < mesh.backend.world_size else None

    def home(self, device: torch.device) -> torch.device:
        """Where the main weights and the sharded gradients live."""
        return torch.device("cpu") if self.offload else device

    def compute_dtype(self, key: str, dtype: torch.dtype) -> torch.dtype:
        chosen = self.dtype_overrides.get(key, self.precision.param_dtype)
        return (chosen or dtype) if dtype.is_floating_point else dtype

    def reduce_dtype(self, key: str, dtype: torch.dtype) -> torch.dtype:
        chosen = self.precision.reduce_dtype if dtype.is_floating_point else None
        return chosen or (dtype if compat.FOLLOWS_GRAD_DTYPE else self.compute_dtype(key, dtype))
