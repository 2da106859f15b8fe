"""Carries out one rank's schedule."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from . import _torch_compat as compat
from ._aliasing import same_view
from ._holdings import Holdings
from ._line import Line
from ._planner.boxes import Box, extents, volume
from ._planner.schedule import WINDOW, Keep, Message, Origin, Round, Schedule, Segment


class _Flight(NamedTuple):
    """A posted round. The transport owns `buffers` until `works` have been waited for, once."""

    round: Round
    works: list[Any]
    buffers: list[torch.Tensor]
    to_unpack: torch.Tensor | None


class Mover:
    """Making one allocates all the memory that `run` needs.

    A rank whose own work fails goes on sending and receiving messages of the right sizes, so that
    no peer is left waiting, and raises at the end.
    """

    def __init__(
        self, schedule: Schedule, source: Holdings, destination: Holdings, device: torch.device
    ) -> None:
        self._schedule, self._source, self._destination = schedule, source, destination
        self._device = device
        # Round n has row n % WINDOW, which is free once round n - WINDOW has landed.
        rows = min(WINDOW, len(schedule.rounds))
        self._send_slots = _allocate(rows, schedule.send_slot_bytes, device)
        self._receive_slots = _allocate(rows, schedule.receive_slot_bytes, device)
        self._flights: deque[_Flight] = deque()
        self._failure: Exception | None = None

    @torch.inference_mode()
    def run(self, line: Line, advance: Callable[[int], None]) -> None:
        """`advance` is told each number of bytes kept, sent or received."""
        group = line.gloo if self._device.type == "cpu" else line.group
        rounds, keeps, kept = self._schedule.rounds, self._schedule.keeps, 0
        with line.guard():
            for number, current in enumerate(rounds):
                # A later phase passes on what earlier ones have written to the destination.
                while self._flights and (
                    len(self._flights) == WINDOW or self._flights[0].round.phase < current.phase
                ):
                    self._land(advance)
                self._post(current, number % WINDOW, group)
                # Local copies fill the time that messages spend on the wire.
                due = len(keeps) * (number + 1) // len(rounds)
                self._attempt(self._keep, keeps[kept:due], advance)
                kept = due
            self._attempt(self._keep, keeps[kept:], advance)
            while self._flights:
                self._land(advance)
        if self._failure is not None:
            try:
                raise self._failure
            finally:
                self._failure = None  # Its traceback holds this object.
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)  # The vote must see the device's errors.

    def _attempt(self, work: Callable[..., Any], *arguments: Any) -> Any:
        if self._failure is None:
            try:
                return work(*arguments)
            except Exception as error:
                self._failure = error
        return None

    def _post(self, current: Round, row: int, group: dist.ProcessGroup) -> None:
        operations, to_unpack = [], None
        if message := current.receive:
            buffer = self._attempt(self._in_place, message)
            if buffer is None:
                buffer = to_unpack = self._receive_slots[row, : message.nbytes]
            operations.append(dist.P2POp(dist.irecv, buffer, group=group, group_peer=message.peer))
        if message := current.send:
            buffer = self._attempt(self._in_place, message)
            if buffer is None:
                buffer = self._send_slots[row, : message.nbytes]
                self._attempt(self._pack, message, buffer)
            operations.append(dist.P2POp(dist.isend, buffer, group=group, group_peer=message.peer))
        works = dist.batch_isend_irecv(operations)
        self._flights.append(_Flight(current, works, [op.tensor for op in operations], to_unpack))

    def _land(self, advance: Callable[[int], None]) -> None:
        flight = self._flights[0]
        for work in flight.works:
            work.wait()
        self._flights.popleft()
        _, sent, received = flight.round
        if flight.to_unpack is not None:
            self._attempt(self._unpack, received, flight.to_unpack)
        self._attempt(advance, sum(each.payload_bytes for each in (sent, received) if each))

    def _in_place(self, message: Message) -> torch.Tensor | None:
        """The message's bytes within a tensor, if they lie there just as they travel."""
        segment = message.segments[0]
        if len(message.segments) > 1 or extents(segment.box)[0] > 1:
            return None
        (view,) = self._views(segment.origin, segment.box)
        as_sent = view.dtype == segment.dtype and not (view.is_conj() or view.is_neg())
        if as_sent and view.device == self._device and view.is_contiguous():
            return view.as_strided([view.numel()], [1]).view(torch.uint8)
        return None

    def _pack(self, message: Message, buffer: torch.Tensor) -> None:
        for segment in message.segments:
            compat.copy_each(_staged(segment, buffer), self._views(segment.origin, segment.box))

    def _unpack(self, message: Message, buffer: torch.Tensor) -> None:
        for segment in message.segments:
            compat.copy_each(self._views(segment.origin, segment.box), _staged(segment, buffer))

    def _keep(self, keeps: list[Keep], advance: Callable[[int], None]) -> None:
        for keep in keeps:
            new, old = self._views(keep.destination, keep.box), self._views(keep.source, keep.box)
            if pairs := [pair for pair in zip(new, old, strict=True) if not same_view(*pair)]:
                compat.copy_each([pair[0] for pair in pairs], [pair[1] for pair in pairs])
            advance(keep.nbytes)

    def _views(self, origin: Origin, box: Box) -> list[torch.Tensor]:
        return (self._source if origin.in_source else self._destination).views(origin, box)


def _allocate(rows: int, nbytes: int, device: torch.device) -> torch.Tensor:
    return torch.empty(rows, nbytes, dtype=torch.uint8, device=device)


def _staged(segment: Segment, buffer: torch.Tensor) -> tuple[torch.Tensor, ...]:
    stop = segment.offset + volume(segment.box) * segment.dtype.itemsize
    return buffer[segment.offset : stop].view(segment.dtype).view(extents(segment.box)).unbind()
