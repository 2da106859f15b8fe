"""One sequence of collectives over the control group's tree.

Ranks 0 and 1 are the roots, and each other's parent. In a *round*, every rank merges its
children's values with its own and sends that to its parent, and the total comes back the same
way. So a rank sends at most five messages, and two ranks need only one hop.
"""

import operator
import struct
import time
from collections.abc import Callable, Iterator

import torch.distributed as dist

from mfsdp_comm import _errors, _masks
from mfsdp_comm._backoff import Backoff
from mfsdp_comm._control.link import Link, Message
from mfsdp_comm._control.monitor import ANSWER_SECONDS, Departure, Monitor
from mfsdp_comm._errors import CommunicationError

_CHILDREN = 4
_KEY_BYTES = _masks.DIGEST_BYTES
_INLINE_BYTES = 3000  # Holds the mask of 20,000 parameters. The rest of a value follows apart.
_FRAME = struct.Struct(f"<{_KEY_BYTES}sQ{_INLINE_BYTES}s")  # Key, length and value.
_KEYS_DIFFER = bytes(_KEY_BYTES)
_RECORD = struct.Struct("<IQ")  # A rank and the length of its bytes.

_SPIN_SECONDS = 0.0005
_DELIVERY_SECONDS = 0.1
_SETTLE_SECONDS = 0.5  # After the first answer to a roll call, for the others to come in.
_ROLL_CALL_SECONDS = ANSWER_SECONDS + 1
_OUTSIDE_ROUNDS = 0  # The round number of a roll call about a wait for a collective's data.


def neighbours(rank: int, size: int) -> list[int]:
    """A rank's parent, then its children."""
    first_child = _CHILDREN * rank + 2
    parent = 1 - rank if rank < 2 else (rank - 2) // _CHILDREN
    return [parent, *range(first_child, min(first_child + _CHILDREN, size))]


def _hops(size: int) -> int:
    """The longest way of a value up the tree and down again."""
    return 1 if size <= 2 else 2 + _hops(neighbours(size - 1, size)[0] + 1)


class Channel:
    """Blocking collectives on bytes, for one thread at a time. After an error it stays broken.

    Channels share their control group's connections, and fail apart. `header` says in words what
    a call is for. Without a `monitor` the rank has no real peers, and all answer as it does.
    """

    def __init__(self, group: dist.ProcessGroup, monitor: Monitor | None, number: int) -> None:
        self.number = number
        self.rank = group.rank()
        self.global_ranks = tuple(dist.get_process_group_ranks(group))
        self._group, self._monitor = group, monitor
        self._links = (monitor.links or []) if monitor else []
        self._size = group.size()
        self._hops = _hops(self._size)
        self._frame_tag, self._rest_tag, self._ready_tag = range(3 * number + 1, 3 * number + 4)
        self._begun = self._finished = 0
        self._failure: str | None = None
        self._waiting = False
        self._linger_until = 0.0
        self._sends: list[tuple[Link, Message]] = []
        self._readies: list[tuple[Link, Message]] = []
        # By neighbour, the receive that is posted for its next frame, and that frame's round.
        self._frames: dict[int, tuple[Message, int]] = {}
        if monitor is not None:
            monitor.watch(number, self)

    @property
    def usable(self) -> bool:
        return self._failure is None

    @property
    def rounds(self) -> int:
        """How many this rank has finished. After a collective, the same on every rank."""
        return self._finished

    def exchange(self, payload: bytes, header: bytes) -> list[bytes]:
        """Every rank's payload, by rank. All must give the same header."""
        try:
            # Equal payloads, the usual case, need not travel.
            if self.reduce(b"", operator.add, _record(0, header) + payload, header) is not None:
                return [payload] * self._size
            return self.gather(payload, header)
        except BaseException as error:
            self._abort_round(error)
            raise

    def union(self, mask: int, digest: bytes, header: bytes) -> int | None:
        """The OR of the masks, or None if the digests differ. All must give the same header."""
        try:
            total = self.reduce(_masks.pack(mask, digest), _masks.merge, header, header)
            if total is None:
                self.gather(b"", header)  # As `exchange` does here. It raises the mismatch.
            assert total is not None
            return _masks.unpack(total)
        except BaseException as error:
            self._abort_round(error)
            raise

    # A caller of these two must `leave` if they raise.

    def gather(self, payload: bytes, header: bytes, *, compare: bool = True) -> list[bytes]:
        """Every rank's payload, by rank. With `compare`, all must give the same header."""
        own = _record(self.rank, header) + _record(self.rank, payload)
        records = self.reduce(own, operator.add, b"gather", header)
        assert records is not None, "every rank gathers after the same round"
        headers, payloads = dict.fromkeys(self.global_ranks, header), [payload] * self._size
        parts = _split_records(records)
        for (rank, their_header), (_, their_payload) in zip(parts, parts, strict=True):
            headers[self.global_ranks[rank]], payloads[rank] = their_header, their_payload
        if compare and len(set(headers.values())) > 1:
            raise _errors.mismatch(headers)
        return payloads

    def reduce(
        self, value: bytes, merge: Callable[[bytes, bytes], bytes], key: bytes, header: bytes
    ) -> bytes | None:
        """One round: all ranks' values merged, in any order; None if their keys differ."""
        if self._failure is not None:
            raise CommunicationError(self._failure)
        if not self._links:
            return value
        self._begun += 1
        self._raise_if_deserted(header)  # a frame from before the rank left may be waiting
        if not self._frames:
            self._frames = {link.peer: (self._expect_frame(link), 1) for link in self._links}
        key = _masks.digest_of(key)
        parent, *children = self._links
        for child in children:
            key, value = _merged(key, value, *self._receive(child, header), merge)
        self._send(parent, key, value)
        above = self._receive(parent, header)
        key, value = _merged(key, value, *above, merge) if self.rank < 2 else above
        for child in children:
            self._send(child, key, value)
        self._flush(header)
        self._finished += 1
        return None if key == _KEYS_DIFFER else value

    def leave(self, reason: str | None) -> None:
        """Tell the peers, once, that this rank aborted for `reason`, or closed if that is None."""
        if self._failure is not None:
            return
        self._failure = "The channel is closed." if reason is None else reason
        if self._monitor is not None:
            departure = Departure("closed", self.rank, self._finished, self._begun)
            if reason is not None:
                departure = departure._replace(how="aborted", reason=reason)
                self._linger_until = time.monotonic() + _DELIVERY_SECONDS
            self._monitor.announce(self.number, departure)

    def linger(self) -> None:
        """Call before the process may exit: a reason that is still on its way would be lost."""
        time.sleep(max(self._linger_until - time.monotonic(), 0))

    def was_aborted_before_last_round(self) -> bool:
        """Whether the rank that broke the channel had yet to begin the round that failed here."""
        return any(each.how == "aborted" and each.begun < self._begun for each in self._left()[:1])

    def raise_if_aborted(self, header: bytes) -> None:
        for departure in self._left():
            if departure.how == "aborted":
                raise self._error_for(departure, header)

    def raise_if_lost_or_aborted(self, header: bytes) -> None:
        """For a rank that has been waiting for something else. Call it a few times a second."""
        if self._monitor is not None:
            self._monitor.probe()
        for departure in self._left():
            if departure.how != "closed":
                raise self._error_for(departure, header)

    def set_waiting(self, waiting: bool) -> None:
        """Say whether this rank is waiting for a collective's data, for `explain` on its peers."""
        self._waiting = waiting

    def explain(self, error: Exception, header: bytes) -> CommunicationError:
        """Name the ranks behind a failed torch collective: one that left, else those not in it."""
        failure = f"torch.distributed failed in {_errors.readable(header)}"
        start, roll_call, silent = time.monotonic(), None, None
        while self._monitor is not None and silent is None:
            try:
                self.raise_if_lost_or_aborted(header)
            except CommunicationError as cause:
                return cause
            time.sleep(0.02)
            if time.monotonic() - start > _SETTLE_SECONDS:  # By now a death has been noticed.
                roll_call = roll_call or _RollCall(self._monitor, self.number, _OUTSIDE_ROUNDS)
                silent = roll_call.result()
        if silent:
            names = _errors.name_ranks(self.global_ranks[rank] for rank in silent)
            failure += f", with no word from {names}"
        return CommunicationError(f"{failure}: {error}")

    # The monitor's thread calls these two.

    def rounds_heard_from(self, peer: int) -> int:
        if not self._frames:
            return 0
        frame, round_number = self._frames[peer]
        return round_number if frame.arrived else round_number - 1

    def attends(self, round_number: int) -> bool:
        if round_number == _OUTSIDE_ROUNDS:
            return self._waiting or self._begun > self._finished or not self.usable
        return self._begun >= round_number

    def _abort_round(self, error: BaseException) -> None:
        if self._links:
            self.leave(_errors.describe(error))

    def _expect_frame(self, link: Link) -> Message:
        return link.receive(self._frame_tag, _FRAME.size)

    def _send(self, link: Link, key: bytes, value: bytes) -> None:
        if len(value) > _INLINE_BYTES:
            self._readies.append((link, link.receive(self._ready_tag, 0)))
            self._sends.append((link, link.send(self._rest_tag, value[_INLINE_BYTES:])))
        self._sends.append((link, link.send(self._frame_tag, _FRAME.pack(key, len(value), value))))

    def _receive(self, link: Link, header: bytes) -> tuple[bytes, bytes]:
        frame, round_number = self._frames[link.peer]
        self._wait_for(link, frame, header)
        self._frames[link.peer] = self._expect_frame(link), round_number + 1
        key, length, inline = _FRAME.unpack_from(frame.buffer)
        if length <= _INLINE_BYTES:
            return key, inline[:length]
        rest = link.receive(self._rest_tag, length - _INLINE_BYTES)
        self._sends.append((link, link.send(self._ready_tag, b"")))
        self._wait_for(link, rest, header)
        return key, inline + memoryview(rest.buffer)[:-1]

    def _flush(self, header: bytes) -> None:
        """Wait until our messages have left, so that this process may exit without losing them.

        Nothing interrupts a wait for a send, so first each receiver must be known to be ready.
        """
        while self._readies:
            self._wait_for(*self._readies.pop(), header)
        while self._sends:
            link, send = self._sends.pop()
            link.finish(send)

    def _wait_for(self, link: Link, message: Message, header: bytes) -> None:
        assert self._monitor is not None
        backoff, roll_call = Backoff(self._group, _SPIN_SECONDS, self._hops), None
        while not message.arrived:
            check_due = backoff.pause()
            self._monitor.wake_if_notified()
            self._raise_if_deserted(header)
            if not check_due:
                continue
            self._monitor.probe()
            if link.closed and not message.arrived:
                # It may have died halfway through a long value, which the monitor cannot see.
                lost = Departure("lost", link.peer, self._finished, self._finished)
                self._monitor.announce(self.number, lost)
            if timeout := backoff.expired_timeout():
                roll_call = roll_call or _RollCall(self._monitor, self.number, self._begun)
                if (absent := roll_call.result()) is not None:
                    ranks = [self.global_ranks[rank] for rank in absent or [link.peer]]
                    raise _errors.stalled(ranks, header, timeout)
        link.finish(message)

    def _raise_if_deserted(self, header: bytes) -> None:
        """Raise if a rank has left without finishing the present round."""
        for departure in self._left():
            if departure.finished < self._begun:
                raise self._error_for(departure, header)

    def _left(self) -> tuple[Departure, ...]:
        return self._monitor.departures.get(self.number, ()) if self._monitor else ()

    def _error_for(self, departure: Departure, header: bytes) -> CommunicationError:
        rank = self.global_ranks[departure.rank]
        if departure.how == "lost":
            return _errors.peer_gone([rank], header)
        reason = departure.reason if departure.how == "aborted" else None
        return _errors.peer_left(rank, reason, header)


class _RollCall:
    """Asks all ranks which of them are missing from a round."""

    def __init__(self, monitor: Monitor, channel: int, round_number: int) -> None:
        self._monitor, self._key = monitor, (channel, round_number)
        self._deadline = time.monotonic() + _ROLL_CALL_SECONDS
        monitor.call_roll(channel, round_number)

    def result(self) -> list[int] | None:
        """The absent ranks, or None while answers may still come."""
        now, absent = time.monotonic(), self._monitor.absent.get(self._key, [])
        if absent:
            self._deadline = min(self._deadline, now + _SETTLE_SECONDS)
        return absent if now >= self._deadline else None


def _merged(
    key: bytes, value: bytes, other_key: bytes, other: bytes, merge: Callable[[bytes, bytes], bytes]
) -> tuple[bytes, bytes]:
    if key != other_key or key == _KEYS_DIFFER:
        return _KEYS_DIFFER, b""
    return key, merge(value, other)


def _record(rank: int, content: bytes) -> bytes:
    return _RECORD.pack(rank, len(content)) + content


def _split_records(records: bytes) -> Iterator[tuple[int, bytes]]:
    end = 0
    while end < len(records):
        rank, length = _RECORD.unpack_from(records, end)
        end += _RECORD.size + length
        yield rank, records[end - length : end]
