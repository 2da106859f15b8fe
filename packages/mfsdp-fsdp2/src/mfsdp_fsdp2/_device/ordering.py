"""Orders the current stream after another. On a CPU there are no streams, and this does nothing."""

from __future__ import annotations

import torch


def current_stream(device: torch.device) -> torch.Stream | None:
    return None if device.type == "cpu" else torch.accelerator.current_stream(device)


def wait_stream(earlier: torch.Stream | None) -> bool:
    """Order the current stream after all that `earlier` holds. Returns whether they differ."""
    if earlier is None or earlier == (current := torch.accelerator.current_stream(earlier.device)):
        return False
    if is_capturing(earlier.device):
        with earlier:
            # A capture may not wait for work from before it, and starts only once that is done.
            if not is_capturing(earlier.device):
                return True
    current.wait_stream(earlier)
    return True


def is_capturing(device: torch.device) -> bool:
    """Whether the current stream's work goes into a CUDA graph."""
    if device.type == "cpu":
        return False
    ask = getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())


class LastStream:
    """The stream that last used some memory. With one compute stream, this never adds a wait."""

    __slots__ = ("_device", "_stream")

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, current_stream(device)

    def hand_over(self) -> torch.Stream | None:
        """Make it the current stream's turn. Returns that stream, if it is another than before."""
        if self._stream is None or not wait_stream(self._stream):
            return None
        self._stream = current_stream(self._device)
        return self._stream
