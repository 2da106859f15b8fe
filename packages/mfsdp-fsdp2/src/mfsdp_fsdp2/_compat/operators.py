"""What an operator's schema says about it, and the dispatcher's state while it runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload as OpOverload
from torch.utils._python_dispatch import return_and_correct_aliasing as return_and_correct_aliasing

_C: Any = torch._C
_library = torch.library.Library("aten", "IMPL")
_set_excluded = _C._dispatch_tls_set_dispatch_key_excluded
_CONJUGATE, _NEGATIVE, _ZERO = (
    getattr(_C.DispatchKey, name) for name in ("Conjugate", "Negative", "ZeroTensor")
)
# ATen's batch norms, and rrelu in some releases, write to these although their schemas say not.
_UNDECLARED_WRITES = frozenset({"running_mean", "running_var", "noise"})


def is_composite(op: OpOverload) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"))


@functools.cache
def written_arguments(op: OpOverload) -> frozenset[int | str]:
    """The positions and names of the arguments that `op` modifies."""
    return frozenset(
        key
        for position, argument in enumerate(op._schema.arguments)
        if argument.name in _UNDECLARED_WRITES
        or (argument.alias_info is not None and argument.alias_info.is_write)
        for key in (position, argument.name)
    )


@functools.cache
def takes_out(op: OpOverload) -> bool:
    return any(argument.is_out for argument in op._schema.arguments)


def honor_math_bits() -> None:
    """Have kernels heed the conjugate, negative and zero bits, until `__torch_dispatch__` returns.

    Torch turns that off there, even for a kernel's own temporaries.
    """
    _set_excluded(_CONJUGATE, False)
    _set_excluded(_NEGATIVE, False)
    _set_excluded(_ZERO, False)


def before_autograd(op: OpOverload, kernel: Callable[..., Any]) -> None:
    """Call `kernel(op, ...)` for tensor subclasses before torch decomposes a composite `op`."""
    _library.impl(op, functools.partial(kernel, op), "PythonTLSSnapshot")


def tracking_views() -> Any:
    """A context within `__torch_dispatch__` in which a view shares its base's version counter."""
    return _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False)


def named_arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in op._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}
