"""The `quantize` option of `fully_shard`."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass

import torch
from mfsdp_comm import BlockFormat


@dataclass(frozen=True)
class Quantize:
    """Gather matrices, and stacks of them, in a block format. Shards keep their precision.

    Args:
        format: `MXFP8()`, `MXFP8("columns")` or `BlockFP8()`.
        exclude: Names or shell patterns, within the sharded module, of weights to leave alone.
        hook: Called once for each weight as `hook(values, scales, compute_dtype)`, instead of
            dequantizing. It returns a tensor subclass that holds the two without copying them,
            and which the module then sees as its parameter.
    """

    format: BlockFormat
    _: KW_ONLY
    exclude: Collection[str] = ()
    hook: Callable[[torch.Tensor, torch.Tensor, torch.dtype], torch.Tensor] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.format, BlockFormat):
            raise ValueError(f"The format must be MXFP8() or BlockFP8(), not {self.format!r}.")
        if isinstance(self.exclude, str):
            raise ValueError(f"exclude takes several names: pass [{self.exclude!r}].")
