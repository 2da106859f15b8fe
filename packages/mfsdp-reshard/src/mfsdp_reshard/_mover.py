"""Carries out one rank's schedule."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist

from . import _torch_compat as compat
from ._aliasing import same_view
from ._holdings import Holdings
from ._line import Line
from ._planner.boxes import Box, extents, volume
from ._planner.schedule import WAVE, WINDOW, Keep, Message, Origin, Round, Schedule, Segment


@dataclass
class _Wave:
    """Rounds that are posted together.

    The transport owns the operations' tensors until `works` have been waited for, once.
    """

    phase: int
    operations: list[dist.P2POp] = field(default_factory=list)
    to_unpack: list[tuple[Message, torch.Tensor]] = field(default_factory=list)
    works: list[Any] = field(default_factory=list)
    nbytes: int = 0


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
        # Round n has row n % WINDOW, which is free once the wave before the last is unpacked.
        rows = min(WINDOW, len(schedule.rounds))
        self._send_slots = _allocate(rows, schedule.send_slot_bytes, device)
        self._receive_slots = _allocate(rows, schedule.receive_slot_bytes, device)
        self._failure: Exception | None = None

    @torch.inference_mode()
    def run(self, line: Line, advance: Callable[[int], None]) -> None:
        """`advance` is told each number of bytes kept, sent or received."""
        group = line.gloo if self._device.type == "cpu" else line.group
        waves, keeps, kept = self._waves(), self._schedule.keeps, 0
        flying = _Wave(phase=0)
        with line.guard():
            for number, (phase, rounds) in enumerate(waves, 1):
                if flying.phase < phase:
                    # This phase passes on what the last one writes to the destination.
                    self._land(flying)
                    self._finish(flying, advance)
                    flying = _Wave(phase)
                landed, flying = flying, self._prepare(phase, rounds, group)
                self._land(landed)
                flying.works = dist.batch_isend_irecv(flying.operations)
                # Unpacking, local copies and packing fill the time that a wave is on the wire.
                self._finish(landed, advance)
                due = len(keeps) * number // len(waves)
                self._attempt(self._keep, keeps[kept:due], advance)
                kept = due
            self._attempt(self._keep, keeps[kept:], advance)
            self._land(flying)
            self._finish(flying, advance)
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

    def _waves(self) -> list[tuple[int, list[tuple[int, Round]]]]:
        """Phases and numbered rounds.

        Each call into gloo while it is busy stalls both threads, so we post several rounds at once
        when it is idle. NCCL needs each batch to match its peers' batches, so it gets one.
        """
        size, waves = WAVE if self._device.type == "cpu" else 1, []
        for phase, group in groupby(enumerate(self._schedule.rounds), lambda each: each[1].phase):
            rounds = list(group)
            waves += [(phase, rounds[at : at + size]) for at in range(0, len(rounds), size)]
        return waves

    def _prepare(
        self, phase: int, rounds: list[tuple[int, Round]], group: dist.ProcessGroup
    ) -> _Wave:
        wave, sends, receives = _Wave(phase), [], []
        for number, current in rounds:
            if message := current.send:
                if (buffer := self._attempt(self._in_place, message)) is None:
                    buffer = self._send_slots[number % WINDOW, : message.nbytes]
                    self._attempt(self._pack, message, buffer)
                sends.append(dist.P2POp(dist.isend, buffer, group=group, group_peer=message.peer))
                wave.nbytes += message.payload_bytes
            if message := current.receive:
                if (buffer := self._attempt(self._in_place, message)) is None:
                    buffer = self._receive_slots[number % WINDOW, : message.nbytes]
                    wave.to_unpack.append((message, buffer))
                receives.append(
                    dist.P2POp(dist.irecv, buffer, group=group, group_peer=message.peer)
                )
                wave.nbytes += message.payload_bytes
        wave.operations = sends + receives
        return wave

    def _land(self, wave: _Wave) -> None:
        for work in wave.works:
            work.wait()

    def _finish(self, wave: _Wave, advance: Callable[[int], None]) -> None:
        for message, buffer in wave.to_unpack:
            self._attempt(self._unpack, message, buffer)
        if wave.nbytes:
            self._attempt(advance, wave.nbytes)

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
            if self._destination.may_be_source:
                pairs = [pair for pair in zip(new, old, strict=True) if not same_view(*pair)]
                new, old = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
            if new:
                compat.copy_each(new, old)
            advance(keep.nbytes)

    def _views(self, origin: Origin, box: Box) -> list[torch.Tensor]:
        return (self._source if origin.in_source else self._destination).views(origin, box)


def _allocate(rows: int, nbytes: int, device: torch.device) -> torch.Tensor:
    return torch.empty(rows, nbytes, dtype=torch.uint8, device=device)


def _staged(segment: Segment, buffer: torch.Tensor) -> tuple[torch.Tensor, ...]:
    stop = segment.offset + volume(segment.box) * segment.dtype.itemsize
    return buffer[segment.offset : stop].view(segment.dtype).view(extents(segment.box)).unbind()
