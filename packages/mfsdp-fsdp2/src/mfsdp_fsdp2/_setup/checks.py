"""Refusals that both `fully_shard` and the first forward make."""

from __future__ import annotations

import torch

from .. import _compat as compat


def check_gradient_dtype(name: str, tensor: torch.Tensor) -> None:
    if compat.FOLLOWS_GRAD_DTYPE and tensor.grad_dtype not in (None, tensor.dtype):
        raise ValueError(
            f"Parameter {name!r} has grad_dtype={tensor.grad_dtype}, but mfsdp keeps a gradient in "
            f"its parameter's dtype, {tensor.dtype}. Give the parameter the dtype that its "
            "gradient should have, and set MixedPrecisionPolicy.param_dtype to compute in another."
        )


def tied_across_units(name: str, other: str) -> str:
    return (
        f"Parameter {name!r} is tied to {other}, which another fully_shard call manages. One call "
        "must own both: pass the two modules as a list, or leave both to their common parent."
    )
