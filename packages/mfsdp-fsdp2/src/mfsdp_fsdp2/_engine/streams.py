"""The one place that orders work on device streams."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from mfsdp_comm import Transition

from .timing import DeviceWaits, HostWaits, Waits, traced


class InFlight:
    """Work on a side stream that ends in a collective. Waiting orders the current stream."""

    __slots__ = ("_join", "_subject", "_transition", "_waits", "is_over")

    def __init__(
        self,
        transition: Transition[Any],
        join: Callable[[], None] | None,
        subject: str,
        waits: Waits,
    ) -> None:
        self._transition, self._join = transition, join
        self._subject, self._waits = subject, waits
        self.is_over = False

    def wait_readable(self) -> Any:
        # On a device a second wait, in the next step, would be one that a graph cannot capture.
        if self._join is not None:
            return self._finish()
        return self._await(self._transition.wait_readable)

    def wait(self) -> Any:
        return self._finish()

    def _finish(self) -> Any:
        result = self._await(self._transition.wait)
        self.is_over = True
        return result

    def _await(self, wait: Callable[[], Any]) -> Any:
        if (join := self._join) is not None:
            wait = functools.partial(_in_turn, join, wait)
        return traced("wait for", self._subject, self._waits.time, wait)


class Streams:
    """A device's side streams, one to gather and one to reduce. The CPU has none."""

    def __init__(self, device_module: Any | None) -> None:
        self._module = device_module
        self._sides: dict[str, Any] = {}

    def new_waits(self) -> Waits:
        return HostWaits() if self._module is None else DeviceWaits(self._module)

    def launch(
        self,
        side: str,
        subject: str,
        waits: Waits,
        work: Callable[[], Transition[Any]],
        copy_in: Callable[[], None] | None = None,
        inline: bool = False,
    ) -> InFlight:
        """Run `copy_in` and `work` on a side stream, after all that the current stream holds.

        That one rule orders a gather after the optimizer step, and after the computation that
        last read its slot. It costs no overlap, because a prefetch is launched before the
        computation that hides it. With `inline` they run on the current stream instead, but
        still in turn with the side stream's work.
        """
        module = self._module
        if module is None:
            if copy_in is not None:
                traced("copy in", subject, copy_in)
            # With no side stream, starting the work holds up computation too.
            return InFlight(traced("launch", subject, waits.time, work), None, subject, waits)
        stream, other = self.side(side), module.current_stream()
        if inline:
            stream, other = other, stream
            follow(other)
        else:
            stream.wait_stream(other)
        with module.stream(stream):
            if copy_in is not None:
                traced("copy in", subject, copy_in)
            transition = traced("launch", subject, work)
            done = stream.record_event()
        if inline:
            other.wait_event(done)
        join = functools.partial(self.wait_event, done)
        return InFlight(transition, join, subject, waits)

    def side(self, name: str) -> Any:
        if self._module is None:
            return torch.cpu.current_stream()
        if name not in self._sides:
            self._sides[name] = self._module.Stream(priority=-1)
        return self._sides[name]

    def run_on(self, stream: Any | None, work: Callable[[], None]) -> None:
        """Run `work` on a user's stream, in order with the current one."""
        if self._module is None or stream is None:
            return work()
        stream.wait_stream(self._module.current_stream())
        with self._module.stream(stream):
            work()
        self._module.current_stream().wait_stream(stream)

    def wait_event(self, event: Any) -> None:
        if self._module is not None:
            self._module.current_stream().wait_event(event)

    def wait_for_gathers_on_host(self) -> None:
        if "gather" in self._sides:
            self._sides["gather"].synchronize()


@functools.cache
def streams_for(device: torch.device) -> Streams:
    return Streams(None if device.type == "cpu" else torch.get_device_module(device))


def current_stream(device: torch.device) -> torch.Stream | None:
    return None if device.type == "cpu" else torch.accelerator.current_stream(device)


def follow(earlier: torch.Stream | None) -> bool:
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
    ask = getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)
    return bool(ask())


class LastStream:
    """The stream that last used some memory. With one compute stream, this never adds a wait."""

    __slots__ = ("_device", "_stream")

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, current_stream(device)

    def hand_over(self) -> torch.Stream | None:
        """Make it the current stream's turn. Returns that stream, if it is another than before."""
        if not follow(self._stream):
            return None
        self._stream = current_stream(self._device)
        return self._stream


def _in_turn(first: Callable[[], None], second: Callable[[], Any]) -> Any:
    first()
    return second()
