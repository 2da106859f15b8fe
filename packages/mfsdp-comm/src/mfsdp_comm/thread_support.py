"""A look at other threads' stacks that cannot freeze the process."""

import gc
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

__all__ = ["innermost_frames"]

_CALL = operator.methodcaller("__call__")


def innermost_frames() -> dict[int, FrameType]:
    """`sys._current_frames()`, with the garbage collector held off.

    Python 3.11 may collect while it holds the lock on its list of threads. Freeing a tensor then
    passes the GIL to another thread, and if that one needs the lock, both wait for ever.
    """
    resume = gc.enable if gc.isenabled() else gc.disable
    calls: list[Callable[[], Any]] = [gc.disable, sys._current_frames, resume]
    # Without bytecode between the calls, no other thread and no signal handler can come between.
    # The result holds this frame, so a variable for it would make a cycle that keeps every stack.
    return dict([*map(_CALL, calls)][1])
