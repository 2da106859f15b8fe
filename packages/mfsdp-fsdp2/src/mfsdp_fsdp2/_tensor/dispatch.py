"""Chooses how each operation runs on sharded tensors.

There are four tiers. Elementwise operations run on the local rows. Reductions over the whole
tensor add one small collective. Views are taken lazily. Everything else gathers its operands,
which is right for any operation but slow, so it warns.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat as compat
from . import elementwise, gathering, reductions, views

Handler = Callable[[compat.OpOverload, tuple[Any, ...], dict[str, Any]], Any]

_BY_NAME: dict[str, Handler] = {
    **dict.fromkeys(("detach", "alias"), views.alias),
    **dict.fromkeys(("view", "_unsafe_view"), views.reshape),
    "detach_": lambda op, args, kwargs: args[0],
    "is_same_size": lambda op, args, kwargs: args[0].shape == args[1].shape,
    "_has_compatible_shallow_copy_type": lambda op, args, kwargs: type(args[0]) is type(args[1]),
    **dict.fromkeys(("is_pinned", "record_stream"), elementwise.on_local),
    **dict.fromkeys(
        ("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"), elementwise.new
    ),
    **dict.fromkeys(
        ("copy_", "_to_copy", "clone", "fill", "fill_", "zero", "zero_", "_pin_memory"),
        elementwise.single,
    ),
    **dict.fromkeys(("empty_like", "zeros_like", "ones_like", "full_like"), elementwise.single),
    **dict.fromkeys(reductions.WHOLE_TENSOR, reductions.whole_tensor),
    "_foreach_norm": reductions.foreach_norm,
    "_amp_foreach_non_finite_check_and_unscale_": reductions.unscale_gradients,
    **dict.fromkeys(("_foreach_max", "_foreach_powsum", "_foreach_mm"), gathering.gather),
}
_OPTIMIZER_KERNELS = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")


def run(op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _handler(op)(op, args, kwargs)


@functools.cache
def _handler(op: compat.OpOverload) -> Handler:
    name = op.overloadpacket.__name__
    if op.namespace == "c10d":
        return gathering.collective
    if op.namespace != "aten":
        return gathering.gather
    if name in _BY_NAME:
        return _BY_NAME[name]
    if compat.is_composite(op):  # only inference mode leaves these to us
        return lambda op, args, kwargs: op.decompose(*args, **kwargs)
    if torch.Tag.inplace_view in op.tags:
        return views.in_place
    if op.is_view:
        return views.lazy
    if torch.Tag.nondeterministic_seeded in op.tags:
        return gathering.draw
    if name.startswith(_OPTIMIZER_KERNELS):
        return elementwise.foreach
    if _is_pointwise(name):
        return elementwise.single
    return gathering.gather


def _is_pointwise(name: str) -> bool:
    """PyTorch tags only some overloads of an operation, and not always the in-place ones."""
    packet = getattr(torch.ops.aten, name.removesuffix("_"), None)
    if packet is None or name in ("equal", "max", "min"):  # tagged, yet these also reduce
        return False
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())
