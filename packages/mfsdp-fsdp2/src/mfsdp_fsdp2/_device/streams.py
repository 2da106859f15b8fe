"""Runs collectives on side streams, so that they overlap with computation."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from mfsdp_comm import Transition

from .ordering import wait_stream
from .timing import Waits, traced

# Starts collectives, and appends each to the list in the statement that starts it. An interruption
# then cannot lose track of one that may still write to a slot.
Issue = Callable[[list[Transition[Any]]], None]


class Streams:
    """A device's side streams, by name. The CPU has none."""

    def __init__(self, device: torch.device) -> None:
        self.module: Any = None if device.type == "cpu" else torch.get_device_module(device)
        self._sides: dict[str, Any] = {}

    def side(self, name: str) -> Any:
        if self.module is None:
            return torch.cpu.current_stream()
        if name not in self._sides:
            self._sides[name] = self.module.Stream(priority=-1)
        return self._sides[name]

    @property
    def sides(self) -> list[Any]:
        return list(self._sides.values())

    def run_on(self, stream: Any | None, work: Callable[[], None]) -> None:
        """Run `work` on a user's stream, in order with the current one."""
        if self.module is None or stream is None:
            return work()
        stream.wait_stream(self.module.current_stream())
        self.with_current(stream, work)
        self.module.current_stream().wait_stream(stream)

    def with_current(self, stream: Any, work: Callable[..., None], *arguments: Any) -> None:
        """Run `work` with `stream` as the current stream."""
        before = self.module.current_stream()
        try:
            with self.module.stream(stream):
                work(*arguments)
        except BaseException:
            self.module.set_stream(before)  # Ctrl-C can keep a `with` block from closing.
            raise

    def wait_event(self, event: Any) -> None:
        if self.module is not None:
            self.module.current_stream().wait_event(event)

    def wait_for_gathers_on_host(self) -> None:
        """Until they have read the host's memory."""
        for name in ("upload", "gather"):
            if name in self._sides:
                self._sides[name].synchronize()


class InFlight:
    """A gather or a reduction on its side stream. Waiting for it orders the current stream."""

    __slots__ = ("_done", "_side", "_streams", "_subject", "_transitions", "_waits", "is_over")

    def __init__(self, streams: Streams, side: str, subject: str, waits: Waits) -> None:
        self._streams, self._subject, self._waits = streams, subject, waits
        self._side = None if streams.module is None else streams.side(side)
        self._transitions: list[Transition[Any]] = []
        self._done: Any = None
        self.is_over = False

    @property
    def result(self) -> Any:
        """The buffer that the last collective fills."""
        return self._transitions[-1].result

    @property
    def streams(self) -> list[Any]:
        """Those that it may be running on."""
        return self._streams.sides

    def launch(
        self,
        issue: Issue,
        copy_in: Callable[[], None] | None = None,
        inline: bool = False,
        from_host: bool = False,
    ) -> None:
        """Run `copy_in` and `issue` on the side stream, after all that the current stream holds.

        That one rule orders a gather after the optimizer step, and after the computation that
        last read its slot. It costs no overlap, because a prefetch is launched before the
        computation that hides it. With `inline` they run on the current stream instead, but
        still in turn with the side stream's work. A copy `from_host` is as slow as a collective,
        so it gets a stream of its own, and overlaps the collective before.
        """
        if self._side is None:
            if copy_in is not None:
                traced("copy in", self._subject, copy_in)
            # With no side stream, starting the work holds up computation too.
            traced("launch", self._subject, self._waits.time, partial(issue, self._transitions))
            return
        current = self._streams.module.current_stream()
        if inline:
            wait_stream(self._side)
            self._launch_on(current, issue, copy_in)
            self._side.wait_event(self._done)
            return
        if from_host and copy_in is not None:
            upload = self._streams.side("upload")
            upload.wait_stream(current)
            self._streams.with_current(upload, traced, "copy in", self._subject, copy_in)
            current, copy_in = upload, None
        self._side.wait_stream(current)
        self._streams.with_current(self._side, self._launch_on, self._side, issue, copy_in)

    def launch_after(self, earlier: InFlight, issue: Issue) -> None:
        """Run `issue` on the side stream, after all that `earlier` has waited for on its own."""
        assert self._side is not None
        self._side.wait_event(earlier._done)
        self._streams.with_current(self._side, self._launch_on, self._side, issue, None)

    def wait_readable(self) -> None:
        """Wait until the result may be read. Peers may still be reading the slot."""
        if self._side is None:
            traced("wait for", self._subject, self._waits.time, self._wait_readable)
        else:  # a second wait, in the next step, would be one that a CUDA graph cannot capture
            self.wait()

    def wait(self) -> None:
        """Wait until the slot may be written too."""
        traced("wait for", self._subject, self._waits.time, self._wait)
        self.is_over = True

    def _launch_on(self, stream: Any, issue: Issue, copy_in: Callable[[], None] | None) -> None:
        if copy_in is not None:
            traced("copy in", self._subject, copy_in)
        traced("launch", self._subject, issue, self._transitions)
        self._done = stream.record_event()

    def _wait_readable(self) -> None:
        for transition in self._transitions:
            transition.wait_readable()

    def _wait(self) -> None:
        if self._done is not None:
            self._streams.wait_event(self._done)
        elif self._side is not None:
            # The launch was interrupted, perhaps with a collective started and its handle lost.
            self._streams.module.synchronize()
        for transition in self._transitions:
            transition.wait()
