"""The work object that torch does not give for a collective on the current stream."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch


class StreamWork:
    """Make it just after the collective. Like NCCL's, it holds the buffers until the first wait."""

    def __init__(self, current_stream: Callable[[], Any], buffers: Sequence[torch.Tensor]) -> None:
        stream = current_stream()
        self._current_stream = current_stream
        self._end = stream.record_event()
        # If it is dropped unwaited, the allocator must not hand the memory out before the end.
        self._hold = weakref.finalize(self, _record_stream, buffers, stream)
        self._hold.atexit = False

    def wait(self) -> None:
        self._current_stream().wait_event(self._end)
        self._hold.detach()


def _record_stream(buffers: Sequence[torch.Tensor], stream: Any) -> None:
    for buffer in buffers:
        buffer.record_stream(stream)
