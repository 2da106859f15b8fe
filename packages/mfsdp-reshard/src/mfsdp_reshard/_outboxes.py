"""Lets the ranks of one host read each other's CPU messages where they were packed.

A rank's *outbox* is its staging memory for sending, which its neighbours map. A transfer that
repeats keeps it between calls, because touching new pages costs more than the copies do.
"""

import contextlib
import platform
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Protocol

from mfsdp_comm import host_memory

_HEADER_BYTES = 256


class Voter(Protocol):
    """Runs an action on every rank, and raises on all if it raises on any."""

    def vote(self, stage: str, action: Callable[[], Any]) -> Any: ...

    def poll(self, stage: str, action: Callable[[], tuple[Any, Any]]) -> tuple[Any, list[Any]]: ...


class Outbox:
    """A slot belongs to its message's receiver for as long as `unread[slot]` is set."""

    def __init__(self, ticket: str) -> None:
        memory = host_memory.accept(ticket)
        self.ticket = ticket
        self.unread, self.messages = memory[:_HEADER_BYTES].numpy(), memory[_HEADER_BYTES:]


class Outboxes:
    def __init__(self) -> None:
        # A plain store hands a slot back, and only x86 keeps that behind the earlier reads.
        self._are_possible = (sys.platform, platform.machine()) == ("linux", "x86_64")
        self._offer = contextlib.ExitStack()
        self._own: Outbox | None = None
        self._mapped: dict[str, Outbox] = {}  # The neighbours', by ticket.
        self._settled: object = None  # What the ranks last mapped them for.

    def reserve(self, nbytes: int, most: int) -> Outbox | None:
        """This rank's outbox, of `nbytes` to `most` bytes, if it can have one."""
        if self._own is not None and not nbytes <= len(self._own.messages) <= most:
            self._drop_own()
        if self._own is None and self._are_possible:
            try:
                ticket = self._offer.enter_context(host_memory.offer(_HEADER_BYTES + nbytes))
                self._own = Outbox(ticket)
            except OSError as error:
                self._give_up(str(error))
        return self._own

    def connect(
        self, voter: Voter, plan: str, tickets: Sequence[str | None], neighbours: Collection[int]
    ) -> dict[int, Outbox]:
        """The neighbours' outboxes by rank; none at all if any rank cannot map one. Collective."""
        if not any(tickets):
            return {}
        if self._settled != (plan, tickets):
            self._settled = None
            wanted = [tickets[rank] for rank in neighbours]
            _, faults = voter.poll("mapping staging memory", lambda: (None, self._map(wanted)))
            if fault := next(filter(None, faults), None):
                # In a vote, because a rank may treat warnings as errors.
                voter.vote("turning to gloo", partial(self._give_up, fault))
                return {}
            self._settled = plan, tickets
        return {rank: self._mapped[str(tickets[rank])] for rank in neighbours}

    def close(self) -> None:
        self._drop_own()
        self._mapped, self._settled = {}, None

    def _give_up(self, fault: str) -> None:
        self.close()
        if not self._are_possible:
            return
        self._are_possible = False
        warnings.warn(
            f"Ranks on one node cannot map each other's memory ({fault}), so they send over "
            "gloo, which is slower. They need one host, user and process namespace.",
            stacklevel=1,
        )

    def _drop_own(self) -> None:
        self._own = None
        self._offer.close()

    def _map(self, tickets: list[str | None]) -> str | None:
        """Returns why that failed, if it did."""
        known, self._mapped = self._mapped, {}
        for ticket in tickets:
            if ticket is None:
                return "one could not create it"
            try:
                self._mapped[ticket] = known.get(ticket) or Outbox(ticket)
            except OSError as error:
                return str(error)
        return None
