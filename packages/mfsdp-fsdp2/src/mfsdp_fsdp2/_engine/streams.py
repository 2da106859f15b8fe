"""The one place that knows about device streams and events."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from mfsdp_comm import Transition


class InFlight:
    """Work on a side stream that ends in a collective. Waiting orders the current stream."""

    def __init__(self, transition: Transition[Any], join: Callable[[], None]) -> None:
        self._transition = transition
        self._join = join

    def wait_readable(self) -> Any:
        self._join()
        return self._transition.wait_readable()

    def wait(self) -> Any:
        self._join()
        return self._transition.wait()


class Streams:
    """A device's side streams, one to gather and one to reduce. The CPU has none."""

    def __init__(self, device_module: Any | None) -> None:
        self._module = device_module
        self._sides: dict[str, Any] = {}

    def launch(self, side: str, work: Callable[[], Transition[Any]]) -> InFlight:
        """Run `work` on a side stream, after all that the current stream holds so far.

        That one rule orders a gather after the optimizer step, and after the computation that
        last read its slot. It costs no overlap, because a prefetch is launched before the
        computation that hides it.
        """
        module = self._module
        if module is None:
            return InFlight(work(), _nothing)
        if side not in self._sides:
            self._sides[side] = module.Stream(priority=-1)
        stream = self._sides[side]
        stream.wait_stream(module.current_stream())
        with module.stream(stream):
            transition = work()
            done = stream.record_event()
        return InFlight(transition, lambda: module.current_stream().wait_event(done))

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


def _nothing() -> None:
    pass
