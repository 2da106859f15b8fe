"""Makes every view of a released storage raise, where its kernels would read address zero."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from .functions import intercept

_C: Any = torch._C
RELEASED = (
    "This gathered weight was read after mfsdp released it. It is valid only while its module "
    "runs: clone() it there to keep it, or read the module's parameter again. If this is a "
    "backward, the loss uses a tensor from inside a unit but not the unit's output. Return that "
    "tensor from the unit's forward, or give the unit reshard_after_forward=False."
)
# Every build has the flags, but before 2.14 only GPU builds may have calls that set them.
_set_message = getattr(_C, "_set_storage_data_ptr_access_error_msg", None)
_clear_message = getattr(_C, "_clear_storage_data_ptr_access_error_msg", None)
_Flags = ctypes.c_bool * 3  # any check, throw on a write, throw on any access
_STORAGE_BYTES = 64  # the part of a c10::StorageImpl in which they lie
# Memory profilers ask every storage for these, and FSDP2's freed ones answer zero.
_LOOKS_EMPTY = dict.fromkeys(("data_ptr", "nbytes", "size"), lambda: 0)
_TORCHS_MESSAGE = "Cannot access data pointer of Storage that is invalid"


def forbid_access(storage: torch.UntypedStorage) -> None:
    vars(storage).update(_LOOKS_EMPTY)
    if _set_message is not None:
        _set_message(storage._cdata, RELEASED)
    else:
        _Flags.from_address(storage._cdata + _flags_offset())[:] = [True, False, True]


def allow_access(storage: torch.UntypedStorage) -> None:
    for name in _LOOKS_EMPTY:
        vars(storage).pop(name, None)
    if _clear_message is not None:
        _clear_message(storage._cdata)
    else:
        _Flags.from_address(storage._cdata + _flags_offset())[:] = [False, False, False]


@functools.cache
def _flags_offset() -> int:
    """Found by looking at which bytes change when torch sets the first two."""
    probe = torch.empty(1, device="cpu")
    address = probe.untyped_storage()._cdata
    before = ctypes.string_at(address, _STORAGE_BYTES)
    _C._set_throw_on_mutable_data_ptr(probe)
    after = ctypes.string_at(address, _STORAGE_BYTES)
    changed = [offset for offset in range(_STORAGE_BYTES) if before[offset] != after[offset]]
    if len(changed) != 2 or changed[1] != changed[0] + 1:
        raise RuntimeError(
            f"mfsdp cannot guard released weights in this build of torch {torch.__version__}. "
            "Install torch 2.14 or later."
        )
    return changed[0]


def _explain_in_backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except RuntimeError as error:
        if _TORCHS_MESSAGE not in str(error):
            raise
        raise RuntimeError(RELEASED) from error


if _set_message is None:  # the flags alone carry no message
    intercept(torch.autograd.graph._engine_run_backward, _explain_in_backward)
