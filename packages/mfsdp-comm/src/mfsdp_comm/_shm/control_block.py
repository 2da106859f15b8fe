"""The control block: what each rank tells the others, in a part that only it writes.

A rank stores data first and then raises a counter; readers load them in the opposite order.
x86-64 keeps both orders without fences, which Python does not have.
"""

import struct
from os import sched_yield
from time import monotonic
from typing import NamedTuple

from mfsdp_comm._errors import readable
from mfsdp_comm._operation import MAX_HEADER_BYTES
from mfsdp_comm._shm.memory import Segment

# Positions of a rank's 8-byte words, a cache line apart.
ISSUED = 0  # Operations whose notes it has posted.
DONE = 8  # Operations for which it has finished reading its peers' memory.
PHASE = 16  # Barriers that it has reached inside operations.
STUCK = 24  # Set by its watcher thread while it sits in a torch.distributed collective.
_STATE = 32
ALARM = 40  # Only the first rank's is used: any rank that leaves sets it, so one load tells.

_CLOSED, _ABORTED = 1, 2
_REASON_AT, _REASON_BYTES = 1024, 3072

RING_SLOTS = 128
INLINE_BYTES = 512
_RING_AT, _SLOT_BYTES = 4096, 1024
_NOTE = struct.Struct("<qqq")  # Header length, segment, offset or payload length.
assert _NOTE.size + MAX_HEADER_BYTES + INLINE_BYTES <= _SLOT_BYTES

STAGE_BYTES = 1 << 20
_STAGES_AT = _RING_AT + RING_SLOTS * _SLOT_BYTES
CONTROL_BYTES = _STAGES_AT + 2 * STAGE_BYTES

NO_SEGMENT = -1
_SPIN_SECONDS = 0.0002


class Note(NamedTuple):
    """What a rank posts about an operation."""

    header: bytes
    segment: int
    position: int  # Of the buffer in its segment. For an exchange, the payload's length.
    inline: bytes


def pack_note(header: bytes, segment: int, position: int, inline: bytes = b"") -> bytes:
    return _NOTE.pack(len(header), segment, position) + header + inline


class ControlBlock:
    def __init__(self, segment: Segment, rank: int, world_size: int) -> None:
        self.rank = rank
        # Each rank starts with its neighbour, so that they do not all read one peer at once.
        self.peers = [(rank + step) % world_size for step in range(1, world_size)]
        self._segment = segment
        memory = segment.all_parts()
        self._parts = [
            memory[part * segment.stride : (part + 1) * segment.stride]
            for part in range(world_size)
        ]
        self.words = [part.cast("q") for part in self._parts]
        self.own_words = self.words[rank]
        self._peer_words = [self.words[peer] for peer in self.peers]
        slots = [
            [
                part[start : start + _SLOT_BYTES]
                for start in range(_RING_AT, _STAGES_AT, _SLOT_BYTES)
            ]
            for part in self._parts
        ]
        self._slots, self._own_slots = slots, slots[rank]
        self._peer_slots = [
            [slots[peer][slot] for peer in self.peers] for slot in range(RING_SLOTS)
        ]

    def reached(self, word: int, target: int) -> bool:
        """Whether every peer's counter is at `target` or beyond."""
        for words in self._peer_words:  # noqa: SIM110 (all() is three times as slow)
            if words[word] < target:
                return False
        return True

    def reached_soon(self, word: int, target: int) -> bool:
        """Like `reached`, after spinning for a moment: peers are often just behind."""
        for words in self._peer_words:
            if words[word] < target:
                deadline = monotonic() + _SPIN_SECONDS
                while words[word] < target:
                    if monotonic() > deadline:
                        return False
                    sched_yield()  # The peer may need this very core.
        return True

    def room_until(self) -> int:
        """The first operation whose slot in the ring some peer has yet to finish with."""
        done = self.own_words[ISSUED]
        return min((words[DONE] for words in self._peer_words), default=done) + RING_SLOTS

    def behind(self, word: int, target: int) -> list[int]:
        return sorted(peer for peer in self.peers if self.words[peer][word] < target)

    def post(self, index: int, note: bytes) -> None:
        """Post operation `index`. Peers must be done with the one that had its slot."""
        self._own_slots[index % RING_SLOTS][: len(note)] = note
        self.own_words[ISSUED] = index + 1

    def all_posted(self, index: int, note: bytes) -> bool:
        """Whether every peer's note for operation `index` starts with `note`."""
        for slot in self._peer_slots[index % RING_SLOTS]:
            if slot[: len(note)].tobytes() != note:
                return False
        return True

    def note(self, rank: int, index: int) -> Note:
        slot = self._slots[rank][index % RING_SLOTS].tobytes()
        length, segment, position = _NOTE.unpack_from(slot)
        end = _NOTE.size + length
        return Note(slot[_NOTE.size : end], segment, position, slot[end:])

    def stage(self, rank: int, phase: int) -> int:
        """The address at which `rank` stages data for barrier `phase`.

        Two areas take turns. A peer that has reached the barrier in between has finished
        reading the older one.
        """
        part = self._segment.base + rank * self._segment.stride
        return part + _STAGES_AT + phase % 2 * STAGE_BYTES

    def leave(self, reason: str | None) -> None:
        text = (reason or "").encode(errors="backslashreplace")[:_REASON_BYTES]
        self._parts[self.rank][_REASON_AT : _REASON_AT + len(text)] = text
        self.own_words[_STATE] = _CLOSED if reason is None else _ABORTED
        self.words[0][ALARM] = 1

    def departures(self) -> dict[int, str | None]:
        """The peers that have left, with the reason of each that aborted."""
        if not self.words[0][ALARM]:
            return {}
        states = {peer: self.words[peer][_STATE] for peer in sorted(self.peers)}
        return {
            peer: self._reason(peer) if state == _ABORTED else None
            for peer, state in states.items()
            if state
        }

    def _reason(self, peer: int) -> str:
        text = self._parts[peer][_REASON_AT : _REASON_AT + _REASON_BYTES]
        return readable(text.tobytes().rstrip(b"\0"))
