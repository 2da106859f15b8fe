"""A thread on each rank that spreads the news of faults through the tree.

It passes news on even while its rank computes or is stuck, so that a fault is blamed on the rank
that has it and not on one in between. It sends nothing while all is well. Notices are:

    left       a rank has closed a channel, aborted it, or been lost
    probe      a rank has waited a while; passing this on is what reveals a closed connection
    roll call  a wait has timed out, so ranks that are not in it should say so
    absent     the answers to a roll call
    heard      just the acknowledgement that every notice carries
"""

import contextlib
import json
import queue
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

from mfsdp_comm._control.link import Link, Message

NOTICE_TAG = 0
PROBE_SECONDS = 0.2
#: A neighbour whose thread does not answer a roll call in this time is frozen.
ANSWER_SECONDS = 2.0

_TEXT_BYTES = 2048
# Notices heard from the receiver so far, the length of the JSON, the JSON, and a reason.
_NOTICE = struct.Struct(f"<QH{_TEXT_BYTES}s{_TEXT_BYTES}s")
_RECEIVES_POSTED = 8
_ABSENT_LISTED = 200  # So many fit into a notice.
# Each look for notices takes the GIL from the training thread, so an idle monitor looks seldom.
_IDLE_SECONDS, _BUSY_SECONDS = 0.25, 0.002
_HANDOVER_SECONDS = 0.5


class Departure(NamedTuple):
    """A rank takes no more part in a channel. Its first `finished` rounds can finish everywhere."""

    how: Literal["closed", "aborted", "lost"]
    rank: int
    finished: int
    begun: int
    reason: str = ""


class Watched(Protocol):
    """What the monitor's thread asks a channel."""

    def rounds_heard_from(self, peer: int) -> int: ...

    def attends(self, round_number: int) -> bool: ...


class _Neighbour:
    """The notices on one link. Other threads may only read `has_news`."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.sent = self.acknowledged = 0
        self._heard = self._heard_when_last_sent = 0
        self._sends: deque[Message] = deque()
        self._receives = deque(self._listen() for _ in range(_RECEIVES_POSTED))

    @property
    def has_news(self) -> bool:
        return self._receives[0].arrived

    def send(self, fields: list[Any], reason: str = "") -> None:
        text = json.dumps(fields).encode()
        notice = _NOTICE.pack(
            self._heard, len(text), text, reason.encode(errors="backslashreplace")
        )
        self._sends.append(self.link.send(NOTICE_TAG, notice))
        self.sent, self._heard_when_last_sent = self.sent + 1, self._heard

    def receive(self) -> tuple[list[Any], str] | None:
        if not self.has_news:
            return None
        message = self._receives.popleft()
        self.link.finish(message)
        self._receives.append(self._listen())
        self._heard += 1
        self.acknowledged, length, text, reason = _NOTICE.unpack_from(message.buffer)
        while len(self._sends) > self.sent - self.acknowledged:
            self.link.finish(self._sends.popleft())
        if self._heard - self._heard_when_last_sent >= _RECEIVES_POSTED:
            self.send(["heard"])
        return json.loads(text[:length]), reason.rstrip(b"\0").decode(errors="replace")

    def _listen(self) -> Message:
        return self.link.receive(NOTICE_TAG, _NOTICE.size)


class Monitor:
    """Other threads only read its fields and queue requests, which no interrupt can corrupt.

    For the same reason it is this thread that calls `connect`, which returns the tree's links.
    """

    def __init__(self, rank: int, connect: Callable[[], list[Link]]) -> None:
        self.links: list[Link] | None = None
        self.failure: Exception | None = None
        #: By channel, in the order heard, which puts a cause before its consequences.
        self.departures: dict[int, tuple[Departure, ...]] = {}
        #: By channel and round, the ranks that were missing at a roll call.
        self.absent: dict[tuple[int, int], list[int]] = {}
        self._rank = rank
        self._neighbours: list[_Neighbour] = []
        self._channels: weakref.WeakValueDictionary[int, Watched] = weakref.WeakValueDictionary()
        self._requests: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._unanswered: list[tuple[float, tuple[int, int], _Neighbour, int]] = []
        self._probed = self._busy_until = 0.0
        self._thread = threading.Thread(
            target=self._run, args=[connect], name="mfsdp-control", daemon=True
        )

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def stop(self) -> None:
        """Send what is queued, and close the links."""
        self._requests.put(None)
        if self.links is not None:  # Otherwise it may be waiting for ranks that never come.
            self._thread.join()

    def watch(self, number: int, channel: Watched) -> None:
        self._requests.put(lambda: self._channels.update({number: channel}))

    def announce(self, channel: int, departure: Departure) -> None:
        """Returns once the notice is with gloo, since the process may be about to exit."""
        sent = threading.Lock()
        sent.acquire()
        self._requests.put(lambda: self._depart(channel, departure))
        self._requests.put(sent.release)
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            sent.acquire(timeout=_HANDOVER_SECONDS)

    def wake_if_notified(self) -> None:
        """For a rank that is waiting: it should hear of a fault at once."""
        for neighbour in self._neighbours:
            if neighbour.has_news and self._requests.empty():
                self._requests.put(lambda: None)

    def probe(self) -> None:
        self._requests.put(self._probe)

    def call_roll(self, channel: int, round_number: int) -> None:
        self._requests.put(lambda: self._call_roll((channel, round_number)))

    def _run(self, connect: Callable[[], list[Link]]) -> None:
        try:
            links = connect()
        except Exception as error:
            self.failure = error
            return
        self._neighbours = [_Neighbour(link) for link in links]
        self.links = links
        while self._serve_request():
            for neighbour in self._neighbours:
                self._listen_to(neighbour)
            self._report_frozen()
        for link in links:
            link.close()

    def _serve_request(self) -> bool:
        """Wait a moment for a request, and carry it out. False if it is to stop."""
        busy = time.monotonic() < self._busy_until
        with contextlib.suppress(queue.Empty):
            request = self._requests.get(timeout=_BUSY_SECONDS if busy else _IDLE_SECONDS)
            if request is None:
                return False
            request()
        return True

    def _listen_to(self, source: _Neighbour) -> None:
        closed = source.link.closed  # Read first, so that its last words are heard before this.
        while notice := source.receive():
            (kind, *fields), reason = notice
            if kind == "left":
                self._depart(fields[0], Departure(*fields[1:])._replace(reason=reason), source)
            elif kind == "probe":
                self._probe(source)
            elif kind == "roll call":
                source.send(["heard"])
                self._call_roll(tuple(fields), source)
            elif kind == "absent":
                self._add_absent(tuple(fields[:2]), fields[2], source)
        for number, channel in list(self._channels.items()) if closed else ():
            rounds = channel.rounds_heard_from(source.link.peer)
            self._depart(number, Departure("lost", source.link.peer, rounds, rounds))

    def _spread(self, fields: list[Any], source: _Neighbour | None, reason: str = "") -> None:
        for neighbour in self._neighbours:
            if neighbour is not source and not neighbour.link.closed:
                neighbour.send(fields, reason)

    def _depart(self, channel: int, new: Departure, source: _Neighbour | None = None) -> None:
        """Only news is passed on, so that all ranks leaving costs each just a few messages."""
        known = self.departures.get(channel, ())
        covering = (new.how, "closed") if new.how == "lost" else (new.how,)
        if not any(old.how in covering and old.finished <= new.finished for old in known):
            self._spread(["left", channel, *new[:-1]], source, new.reason)
            self.departures[channel] = (*known, new)
            if new.how != "closed":
                self._busy_until = time.monotonic() + ANSWER_SECONDS

    def _probe(self, source: _Neighbour | None = None) -> None:
        if time.monotonic() - self._probed > PROBE_SECONDS:
            self._probed = time.monotonic()
            self._spread(["probe"], source)

    def _call_roll(self, key: tuple[int, int], source: _Neighbour | None = None) -> None:
        if key in self.absent:
            return
        self.absent[key] = []
        self._spread(["roll call", *key], source)
        deadline = self._busy_until = time.monotonic() + ANSWER_SECONDS
        asked = [each for each in self._neighbours if each is not source]
        self._unanswered += [(deadline, key, each, each.sent) for each in asked]
        channel = self._channels.get(key[0])
        if channel is None or not channel.attends(key[1]):
            self._add_absent(key, [self._rank])

    def _report_frozen(self) -> None:
        while self._unanswered and self._unanswered[0][0] < time.monotonic():
            _, key, neighbour, sent = self._unanswered.pop(0)
            if neighbour.acknowledged < sent and not neighbour.link.closed:
                self._add_absent(key, [neighbour.link.peer])

    def _add_absent(
        self, key: tuple[int, int], ranks: list[int], source: _Neighbour | None = None
    ) -> None:
        known = self.absent.get(key, [])
        if len(known) < _ABSENT_LISTED and (new := sorted(set(ranks) - set(known))):
            self.absent[key] = sorted(known + new)
            self._spread(["absent", *key, new], source)
