"""What an operator's schema says about it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload as OpOverload
from torch.utils._python_dispatch import return_and_correct_aliasing as return_and_correct_aliasing

_C: Any = torch._C


def is_composite(op: OpOverload) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"))


@functools.cache
def written_arguments(op: OpOverload) -> frozenset[int | str]:
    """The positions and names of the arguments that `op` modifies."""
    return frozenset(
        key
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
        for key in (position, argument.name)
    )


def named_arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in op._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}
