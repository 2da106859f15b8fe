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

    __slots__ = ("_join", "_subject", "_transition", "_waits")

    def __init__(
        self,
        transition: Transition[Any],
        join: Callable[[], None] | None,
        subject: str,
        waits: Waits,
    ) -> None:
        self._transition, self._join = transition, join
        self._subject, self._waits = subject, waits

    def wait_readable(self) -> Any:
        return self._await(self._transition.wait_readable)

    def wait(self) -> Any:
        return self._await(self._transition.wait)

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


def _in_turn(first: Callable[[], None], second: Callable[[], Any]) -> Any:
    first()
    return second()
