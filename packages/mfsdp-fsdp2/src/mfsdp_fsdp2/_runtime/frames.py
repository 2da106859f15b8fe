"""The only place where the engine looks at the call stack.

PyTorch runs no forward hook after a KeyboardInterrupt, and torch's `register_fsdp_forward_method`
runs none after any exception. So a forward that was cut short looks just like one that is still
running, as in a signal handler or another thread. Only the stack tells them apart.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from types import FrameType

from .. import _compat as compat

_BETWEEN_CALLER_AND_ENGINE = (__package__ or "", "mfsdp_fsdp2._device", *compat.DYNAMO_WRAPPERS)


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


def is_in_backward(thread: int) -> bool:
    """Whether `thread` is inside a call of `backward()` or `grad()`."""
    return any(map(compat.is_backward_frame, _stack(thread)))


def is_any_thread_in_backward() -> bool:
    return any(map(is_in_backward, sys._current_frames()))


def _innermost(thread: int) -> FrameType | None:
    if thread == threading.get_ident():
        return sys._getframe(1)
    return sys._current_frames().get(thread)


def _stack(thread: int) -> Iterator[FrameType]:
    frame = sys._getframe(1) if thread == threading.get_ident() else _innermost(thread)
    while frame is not None:
        yield frame
        frame = frame.f_back
