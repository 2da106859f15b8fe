"""Carries out one rank's schedule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from ._coordinator import Coordinator
from ._copier import Copier
from ._outboxes import Outbox
from ._planner.schedule import Message, Round, Schedule
from ._waves import WaveRunner

_WAVES_AHEAD_OF_DEVICE = 4


@dataclass
class _Wave:
    """Rounds that are posted together.

    The transport owns the operations' tensors until `works` have been waited for, once.
    """

    operations: list[dist.P2POp] = field(default_factory=list)
    to_unpack: list[tuple[Message, torch.Tensor]] = field(default_factory=list)
    to_fetch: dict[int, Message] = field(default_factory=dict)
    """Messages in neighbours' outboxes, by the operation that receives their place."""
    works: list[Any] = field(default_factory=list)
    nbytes: int = 0


class Mover(WaveRunner[_Wave]):
    """Making one allocates all the memory that `run` needs.

    To a neighbour that maps its outbox, a rank sends just the message's place there.
    """

    def __init__(self, schedule: Schedule, copier: Copier, outbox: Outbox | None) -> None:
        super().__init__(schedule, copier)
        self._outbox = outbox
        device = self._device = copier.device
        # A message's slot is free once the wave before the last is unpacked.
        rows, width = schedule.slots, schedule.send_slot_bytes
        if outbox is None:
            self._send_slots = _allocate(rows, width, device)
        else:
            self._send_slots = outbox.messages[: rows * width].view(rows, width)
        self._receive_slots = _allocate(rows, schedule.receive_slot_bytes, device)
        self._readers: dict[int, int] = {}  # The neighbour that each row was last packed for.
        self._kept = self._prepared = 0
        self._rounds = len(schedule.rounds)

    @torch.inference_mode()
    def run(
        self,
        coordinator: Coordinator,
        outboxes: Mapping[int, Outbox],
        advance: Callable[[int], None],
    ) -> None:
        """`advance` is told each number of bytes kept, sent or received."""
        self._coordinator, self._outboxes = coordinator, outboxes
        self._advance = advance
        self._run_waves(coordinator, 0 if self._copier.blocks_host else _WAVES_AHEAD_OF_DEVICE)
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)  # The vote must see the device's errors.

    def _prepare(self, rounds: list[Round]) -> _Wave:
        wave = _Wave()
        for _, send, receive in rounds:
            if send:
                self._add(wave, dist.isend, send, self._outgoing(send))
            if receive:
                self._add(wave, dist.irecv, receive, self._incoming(receive, wave))
            # What stays usually lies beside what was just packed, so it is still in the cache.
            self._prepared += 1
            self._keep_until(len(self._schedule.keeps) * self._prepared // self._rounds)
        return wave

    def _add(self, wave: _Wave, call: Any, message: Message, buffer: torch.Tensor) -> None:
        wave.operations.append(dist.P2POp(call, buffer, group=self._group, group_peer=message.peer))
        wave.nbytes += message.payload_bytes

    def _outgoing(self, message: Message) -> torch.Tensor:
        is_near, row = message.peer in self._outboxes, message.slot
        buffer: torch.Tensor | None = (
            None if is_near else self._attempt(self._copier.in_place, message)
        )
        if buffer is None:
            self._take_back(row)
            buffer = _place_of(message, self._send_slots)
            self._attempt(self._copier.pack, message, buffer)
        if not is_near:
            return buffer
        assert self._outbox is not None
        self._outbox.unread[row], self._readers[row] = True, message.peer
        return torch.tensor([row, row * self._schedule.send_slot_bytes], device="cpu")

    def _take_back(self, row: int) -> None:
        if (outbox := self._outbox) is not None and row in self._readers:
            self._coordinator.wait_for([self._readers.pop(row)], lambda: not outbox.unread[row])

    def _incoming(self, message: Message, wave: _Wave) -> torch.Tensor:
        if message.peer in self._outboxes:
            wave.to_fetch[len(wave.operations)] = message
            return torch.empty(2, dtype=torch.int64, device="cpu")
        buffer: torch.Tensor | None = self._attempt(self._copier.in_place, message)
        if buffer is None:
            buffer = _place_of(message, self._receive_slots)
            wave.to_unpack.append((message, buffer))
        return buffer

    def _post(self, wave: _Wave) -> None:
        wave.works = dist.batch_isend_irecv(wave.operations)

    def _land(self, wave: _Wave) -> None:
        """In the order of rounds: holding a slot until a later round could deadlock."""
        if self._waits is not None:
            self._waits.add(wave.works, {each.group_peer for each in wave.operations})
            return
        for position, work in enumerate(wave.works):
            work.wait()
            if message := wave.to_fetch.get(position):
                outbox = self._outboxes[message.peer]
                row, offset = wave.operations[position].tensor.tolist()
                self._attempt(self._copier.unpack, message, outbox.messages[offset:])
                outbox.unread[row] = False

    def _finish(self, wave: _Wave) -> None:
        for message, buffer in wave.to_unpack:
            self._attempt(self._copier.unpack, message, buffer)
        if wave.nbytes:
            self._attempt(self._advance, wave.nbytes)

    def _keep_rest(self) -> None:
        self._keep_until(len(self._schedule.keeps))

    def _keep_until(self, stop: int) -> None:
        self._attempt(self._copier.keep, self._schedule.keeps[self._kept : stop], self._advance)
        self._kept = stop


def _place_of(message: Message, slots: torch.Tensor) -> torch.Tensor:
    return slots[message.slot, message.start : message.start + message.nbytes]


def _allocate(rows: int, nbytes: int, device: torch.device) -> torch.Tensor:
    return torch.empty(rows, nbytes, dtype=torch.uint8, device=device)
