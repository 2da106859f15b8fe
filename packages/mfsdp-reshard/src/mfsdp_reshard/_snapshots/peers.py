"""Who keeps whose copies, and the gloo connections that carry them in the background."""

import atexit
import contextlib
import json
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from mfsdp_comm.control import GroupChannel

from .._coordinator import Coordinator
from .._errors import by_rank
from .votes import SnapshotError, explain

T = TypeVar("T")

_VOTE_TAG, _DATA_TAG, _UNANSWERED_TAG = 1, 2, 3
_MESSAGE_BYTES = 1 << 30
_SECONDS_AT_EXIT = 20


class Copy(NamedTuple):
    part: str
    sender: int
    receiver: int


class Nodes:
    """The nodes form a ring, and a rank's *partners* are on the next `copies - 1` of them."""

    def __init__(self, names: Sequence[str], copies: int) -> None:
        self.names = names
        members: dict[str, list[int]] = {}
        for rank, name in enumerate(names):
            members.setdefault(name, []).append(rank)
        ring = list(members.values())
        self.copies = min(copies, len(ring))
        self.partners: dict[int, list[int]] = {}
        for at, ranks in enumerate(ring):
            following = [ring[(at + step) % len(ring)] for step in range(1, self.copies)]
            for place, rank in enumerate(ranks):
                self.partners[rank] = [each[place % len(each)] for each in following]

    def missing_copies(self, holders: Mapping[str, Sequence[int]]) -> list[Copy]:
        """What brings each part to `copies` nodes. A part's first holder sends it."""
        copies = []
        for part, ranks in holders.items():
            nodes = {self.names[rank] for rank in ranks}
            free = [rank for rank in self.partners[ranks[0]] if self.names[rank] not in nodes]
            wanted = max(0, self.copies - len(nodes))
            copies += [Copy(part, ranks[0], rank) for rank in free[:wanted]]
        return copies


class Peers:
    """Connections to a rank's partners, and a binary tree for votes.

    The job's groups will not do: their operations must come in the same order on every rank.
    """

    def __init__(self, coordinator: Coordinator, nodes: Nodes) -> None:
        rank = self.rank = coordinator.rank
        self._global_ranks = coordinator.global_ranks
        self._parent = [(rank - 1) // 2] if rank else []
        self._children = [each for each in (2 * rank + 1, 2 * rank + 2) if each < len(nodes.names)]
        senders = [each for each, partners in nodes.partners.items() if rank in partners]
        self._peers = {*self._parent, *self._children, *nodes.partners[rank], *senders}
        self._gloo: Any = None
        self.is_closed = True
        self.failure: str | None = None
        """Of the last work in the background, until a call raises it."""
        self._thread: threading.Thread | None = None
        self._folder: Path | None = None
        # An interrupted `Thread.join` can leave a running thread marked as ended.
        self._idle = threading.Event()
        _all.add(self)

    def connect(self, coordinator: Coordinator) -> None:
        """Collective. Also replaces connections that have failed."""
        self.close()
        if self._peers:
            self._gloo = GroupChannel(coordinator.group).connect(self._peers, "snapshots")
        self.is_closed = False

    def run_in_background(self, folder: Path, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            finally:
                self._idle.set()

        self._idle.clear()
        thread = threading.Thread(target=run, name="mfsdp-snapshots", daemon=True)
        thread.start()
        self._thread, self._folder = thread, folder

    def poll(self, action: Callable[[], tuple[T, Any]]) -> tuple[T, list[Any]]:
        """As `votes.poll`, on these connections."""
        result: Any = None
        try:
            result, shared = action()
            ballots: list[Any] = [[self.rank, None, shared]]
        except Exception as error:
            ballots = [[self.rank, explain(error), None]]
        for child in self._children:
            ballots += self._receive(child)
        for parent in self._parent:
            self._send(parent, ballots)
            ballots = self._receive(parent)
        for child in self._children:
            self._send(child, ballots)
        if reasons := {self._global_ranks[r]: why for r, why, _ in ballots if why is not None}:
            raise SnapshotError(by_rank(dict(sorted(reasons.items()))))
        return result, [shared for _, _, shared in sorted(ballots)]

    def vote(self, action: Callable[[], T]) -> T:
        return self.poll(lambda: (action(), None))[0]

    def move(
        self, copies: Sequence[Copy], tensors: Mapping[str, torch.Tensor], tag: int = _DATA_TAG
    ) -> None:
        """Send or receive each part of `tensors`, as `copies` say."""
        works = []  # They outlive `close`: gloo spins for ever on data for a dropped buffer.
        try:
            for part, sender, receiver in copies:
                if self.rank in (sender, receiver):
                    post = self._gloo.send if self.rank == sender else self._gloo.recv
                    peer = receiver if self.rank == sender else sender
                    for message in tensors[part].split(_MESSAGE_BYTES):
                        works.append(post([message], peer, tag))
            for work in works:
                work.wait()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Makes every wait on these connections raise, here and at the peers."""
        was_closed, self.is_closed = self.is_closed, True
        # Gloo has no abort, but a wait that times out closes all of the connections.
        for peer in () if was_closed else self._peers:
            with contextlib.suppress(RuntimeError):
                unanswered = self._gloo.recv([torch.empty(1, device="cpu")], peer, _UNANSWERED_TAG)
                unanswered.wait(timedelta(milliseconds=1))

    def _send(self, peer: int, value: Any) -> None:
        content = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        tensors = {"length": torch.tensor([len(content)], device="cpu"), "content": content}
        self.move([Copy(name, self.rank, peer) for name in tensors], tensors, _VOTE_TAG)

    def _receive(self, peer: int) -> Any:
        length = torch.empty(1, dtype=torch.int64, device="cpu")
        self.move([Copy("", peer, self.rank)], {"": length}, _VOTE_TAG)
        content = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        self.move([Copy("", peer, self.rank)], {"": content}, _VOTE_TAG)
        return json.loads(content.numpy().tobytes())


_all: "weakref.WeakSet[Peers]" = weakref.WeakSet()
# A forked child must never destroy its copy of a gloo group: that joins threads it does not have.
_inherited: list[Peers] = []


def wait_for_saves(folder: Path) -> None:
    """Those of any `Snapshots` of this process."""
    for each in list(_all):
        if each._folder == folder:
            each._idle.wait()


def _disown_all() -> None:
    _inherited.extend(_all)
    _all.clear()


@atexit.register
def _finish_all() -> None:
    """Lets the last save end, but does not wait long for a peer that will never answer."""
    for each in list(_all):
        if each._thread is not None:
            if not each._idle.wait(_SECONDS_AT_EXIT):
                each.close()
            each._thread.join(_SECONDS_AT_EXIT)
            if each.failure is not None:
                warnings.warn(each.failure, stacklevel=1)


os.register_at_fork(after_in_child=_disown_all)
