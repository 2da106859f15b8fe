"""Chooses how each operation runs on sharded tensors. Handlers register with `handles`.

There are four tiers. Elementwise operations run on the local rows. Reductions over the whole
tensor add one small collective. Views are taken lazily. Everything else gathers its operands,
which is right for any operation but slow, so it warns.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .. import _compat as compat

Handler = Callable[[compat.OpOverload, tuple[Any, ...], dict[str, Any]], Any]
_HandlerT = TypeVar("_HandlerT", bound=Handler)


class Kind(enum.Enum):
    """What an operation counts as, unless a handler has registered for its name."""

    COLLECTIVE = enum.auto()
    COMPOSITE = enum.auto()
    IN_PLACE_VIEW = enum.auto()
    VIEW = enum.auto()
    RANDOM = enum.auto()
    OPTIMIZER_KERNEL = enum.auto()
    POINTWISE = enum.auto()
    OTHER = enum.auto()


_handlers: dict[str | Kind, Handler] = {}
_OPTIMIZER_KERNELS = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad")


def handles(*operations: str | Kind) -> Callable[[_HandlerT], _HandlerT]:
    """Register a handler for kinds of operation, or for ATen's operations by name."""

    def register(handler: _HandlerT) -> _HandlerT:
        _handlers.update(dict.fromkeys(operations, handler))
        return handler

    return register


def run(op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    compat.honor_math_bits()
    return _handler(op)(op, args, kwargs)


@functools.cache
def _handler(op: compat.OpOverload) -> Handler:
    name = op.overloadpacket.__name__
    return _handlers[name if op.namespace == "aten" and name in _handlers else _kind(op, name)]


def _kind(op: compat.OpOverload, name: str) -> Kind:
    if op.namespace == "c10d":
        return Kind.COLLECTIVE
    if op.namespace != "aten":
        # torch.compile turns `add_(x, alpha=tensor)` into a fused multiply-add.
        return Kind.POINTWISE if op.name() == "prims::fma" else Kind.OTHER
    if compat.is_composite(op):
        return Kind.COMPOSITE
    if torch.Tag.inplace_view in op.tags:
        return Kind.IN_PLACE_VIEW
    if op.is_view:
        return Kind.VIEW
    if torch.Tag.nondeterministic_seeded in op.tags:
        return Kind.RANDOM
    if name.startswith(_OPTIMIZER_KERNELS):
        # The forms with out=, or with several lists of results, are only for compilers.
        is_usual = not compat.takes_out(op) and (name.endswith("_") or "_fused" not in name)
        return Kind.OPTIMIZER_KERNEL if is_usual else Kind.OTHER
    return Kind.POINTWISE if _is_pointwise(name) else Kind.OTHER


def _is_pointwise(name: str) -> bool:
    """PyTorch tags only some overloads of an operation, and not always the in-place ones."""
    packet = getattr(torch.ops.aten, name.removesuffix("_"), None)
    if packet is None or name in ("equal", "max", "min"):  # tagged, yet these also reduce
        return False
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())


# These need nothing from a sharded tensor but its metadata. Only inference mode leaves composite
# operations to us.
handles(Kind.COMPOSITE)(lambda op, args, kwargs: op.decompose(*args, **kwargs))
handles("detach_")(lambda op, args, kwargs: args[0])
handles("is_same_size")(lambda op, args, kwargs: args[0].shape == args[1].shape)
handles("_has_compatible_shallow_copy_type")(
    lambda op, args, kwargs: type(args[0]) is type(args[1])
)
