"""The only place where the engine looks at the call stack.

PyTorch runs no forward hook after a KeyboardInterrupt, and torch's `register_fsdp_forward_method`
runs none after any exception. So a forward that was cut short looks just like one that is still
running, as in a signal handler or another thread. Only the stack tells them apart. The
same goes for an optimizer's step.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from types import FrameType

import torch
from mfsdp_comm.thread_support import innermost_frames
from torch.optim import optimizer

from .dynamo import DYNAMO_WRAPPERS

_OUR_HOOKS = ("mfsdp_fsdp2._runtime", "mfsdp_fsdp2._device", __name__)
_BETWEEN_CALLER_AND_ENGINE = (*_OUR_HOOKS, *DYNAMO_WRAPPERS)
# Where `backward()` and `grad()` hand over to autograd's engine.
_BACKWARD = torch.autograd.graph._engine_run_backward.__name__


def caller() -> FrameType | None:
    """The frame that called our hook; None on a thread of autograd's own, outside any Python."""
    for frame in _stack(threading.get_ident()):
        if not frame.f_globals.get("__name__", "").startswith(_BETWEEN_CALLER_AND_ENGINE):
            return frame
    return None


def is_running(frame: FrameType | None, thread: int) -> bool:
    current = _innermost(thread)
    while current is not None and current is not frame:
        current = current.f_back
    return current is not None


def backward_depth(thread: int) -> int:
    """How many calls of `backward()` or `grad()` `thread` is inside."""
    return sum(frame.f_code.co_name == _BACKWARD for frame in _stack(thread))


def is_any_thread_in_backward() -> bool:
    return any(map(backward_depth, innermost_frames()))


def in_optimizer_step() -> bool:
    """Whether the caller runs inside the wrapper that calls an optimizer's step hooks."""
    return any(
        "wrapper" in frame.f_code.co_name and frame.f_code.co_filename == optimizer.__file__
        for frame in _stack(threading.get_ident())
    )


def _innermost(thread: int) -> FrameType | None:
    if thread == threading.get_ident():
        return sys._getframe(1)
    return innermost_frames().get(thread)


def _stack(thread: int) -> Iterator[FrameType]:
    frame = sys._getframe(1) if thread == threading.get_ident() else _innermost(thread)
    while frame is not None:
        yield frame
        frame = frame.f_back
