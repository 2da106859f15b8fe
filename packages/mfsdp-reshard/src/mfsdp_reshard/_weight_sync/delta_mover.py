"""Carries out one rank's schedule with deltas. See Note [Deltas]."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from .._coordinator import Coordinator
from .._copier import Copier
from .._planner.schedule import Message, Round, Schedule
from .._waves import WaveRunner
from .deltas import WORD, Pieces

_COUNT = torch.int32


class History:
    """What a rank keeps from run to run: the last copy of each message that it sends."""

    def __init__(self, schedule: Schedule, device: torch.device) -> None:
        sends = [each.send for each in schedule.rounds if each.send]
        receives = [each.receive for each in schedule.rounds if each.receive]
        self.pieces = {id(message): Pieces(message) for message in (*sends, *receives)}
        self.sent = {id(each): _words(self.pieces[id(each)].words, device) for each in sends}


@dataclass
class _Parcel:
    """A message on its way. With no header, the payload is the whole of it."""

    message: Message
    header: torch.Tensor | None
    payload: torch.Tensor


@dataclass
class _Wave:
    outgoing: list[_Parcel] = field(default_factory=list)
    incoming: list[_Parcel] = field(default_factory=list)
    works: list[Any] = field(default_factory=list)


class DeltaMover(WaveRunner[_Wave]):
    """Sends each message as a header and a payload, or with `sends_everything` as it is.

    A rank waits for a wave's headers before it posts the wave. That cannot deadlock only if a
    message is in the same wave at both ends, so the schedule must be one for devices.
    """

    def __init__(
        self, schedule: Schedule, copier: Copier, history: History, sends_everything: bool
    ) -> None:
        super().__init__(schedule, copier)
        self._history, self._sends_everything = history, sends_everything
        longest = max((each.words for each in history.pieces.values()), default=0)
        self._scratch = _words(longest, copier.device)
        width = schedule.receive_slot_bytes // WORD.itemsize
        self._slots = [_words(width, copier.device) for _ in range(schedule.slots)]
        self.sent = self.received_within_node = self.received_across_nodes = 0

    def run(self, coordinator: Coordinator) -> None:
        self._headers_group = coordinator.cpu_group
        # Encoding waits for the device, so the host must never run ahead of a message.
        self._run_waves(coordinator, lead=0)

    def _keep_rest(self) -> None:
        self._attempt(self._copier.keep, self._schedule.keeps, lambda nbytes: None)

    def _prepare(self, rounds: list[Round]) -> _Wave:
        wave = _Wave()
        for _, send, receive in rounds:
            if send:
                wave.outgoing.append(self._attempt(self._encode, send) or self._stand_in(send))
            if receive:
                start = receive.start // WORD.itemsize
                room = self._slots[receive.slot][start : start + self._pieces(receive).words]
                wave.incoming.append(_Parcel(receive, self._new_header(receive), room))
        return wave

    def _encode(self, message: Message) -> _Parcel:
        last = self._history.sent[id(message)]
        if self._sends_everything:
            self._copier.pack(message, last.view(torch.uint8))
            return _Parcel(message, None, last)
        words = self._in_place(message)
        header, payload = self._pieces(message).encode(
            self._packed(message) if words is None else words, last
        )
        return _Parcel(message, torch.tensor(header, dtype=_COUNT, device="cpu"), payload)

    def _stand_in(self, message: Message) -> _Parcel:
        """What a rank sends after its own work has failed."""
        last, header = self._history.sent[id(message)], self._new_header(message)
        return _Parcel(message, header, last if header is None else last[:0])

    def _post(self, wave: _Wave) -> None:
        if not self._sends_everything:
            for work in self._exchange(wave, lambda parcel: parcel.header, self._headers_group):
                work.wait()
        for parcel in wave.incoming:
            if parcel.header is not None:
                length = self._pieces(parcel.message).payload_words(parcel.header.tolist())
                parcel.payload = parcel.payload[:length]
        wave.works = self._exchange(wave, lambda parcel: parcel.payload, self._group)

    def _exchange(self, wave: _Wave, part: Callable[[_Parcel], Any], group: Any) -> list[Any]:
        operations = []
        for call, parcels in ((dist.isend, wave.outgoing), (dist.irecv, wave.incoming)):
            for parcel in parcels:
                if len(tensor := part(parcel)):
                    peer, content = parcel.message.peer, tensor.view(torch.uint8)
                    operations.append(dist.P2POp(call, content, group=group, group_peer=peer))
                    self._count(call is dist.isend, peer, content.nbytes)
        return dist.batch_isend_irecv(operations) if operations else []

    def _count(self, is_sent: bool, peer: int, nbytes: int) -> None:
        if is_sent:
            self.sent += nbytes
        elif peer in self._schedule.neighbours:
            self.received_within_node += nbytes
        else:
            self.received_across_nodes += nbytes

    def _land(self, wave: _Wave) -> None:
        if self._waits is not None:
            peers = {parcel.message.peer for parcel in (*wave.outgoing, *wave.incoming)}
            self._waits.add(wave.works, peers)
            return
        for work in wave.works:
            work.wait()

    def _finish(self, wave: _Wave) -> None:
        for parcel in wave.incoming:
            if len(parcel.payload):
                self._attempt(self._apply, parcel)

    def _apply(self, parcel: _Parcel) -> None:
        message, words, pieces = parcel.message, parcel.payload, self._pieces(parcel.message)
        # A piece that is not whole is shorter, so a payload of full length is the message.
        if parcel.header is not None and len(words) < pieces.words:
            in_place = self._in_place(message)
            words = self._packed(message) if in_place is None else in_place
            pieces.apply(parcel.header.tolist(), parcel.payload, words)
            if in_place is not None:
                return
        self._copier.unpack(message, words.view(torch.uint8))

    def _in_place(self, message: Message) -> torch.Tensor | None:
        content = self._copier.in_place(message)
        if content is None or len(content) % 2 or content.storage_offset() % 2:
            return None
        return content.view(WORD)

    def _packed(self, message: Message) -> torch.Tensor:
        words = self._scratch[: self._pieces(message).words]
        if message.payload_bytes != words.nbytes:
            words.zero_()  # The gaps between tensors must never look changed.
        self._copier.pack(message, words.view(torch.uint8))
        return words

    def _new_header(self, message: Message) -> torch.Tensor | None:
        if self._sends_everything:
            return None
        return torch.zeros(len(self._pieces(message)), dtype=_COUNT, device="cpu")

    def _pieces(self, message: Message) -> Pieces:
        return self._history.pieces[id(message)]


def _words(count: int, device: torch.device) -> torch.Tensor:
    return torch.zeros(count, dtype=WORD, device=device)
