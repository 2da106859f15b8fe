"""How two jobs find each other, at a store that the trainer's first rank serves.

Each job's first rank speaks for it. A server takes the next *ticket*, and counts up under it while
it waits, which shows that it is still alive. The trainer answers the newest ticket, and the server
confirms. Every key of that meeting starts with the ticket, so no meeting sees another's. All
values are JSON.
"""

import contextlib
import json
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

import torch.distributed as dist
from mfsdp_comm import CommunicationError
from mfsdp_comm.control import call_store

from .. import _compat as compat
from .._errors import LayoutError, ReshardError
from .bridge import Terms
from .heartbeat import SILENCE_SECONDS

T = TypeVar("T")

_PROTOCOL = 1
_STORE_ERRORS = (dist.DistError, CommunicationError)
POLL_SECONDS = 0.05
_SIGN_OF_LIFE_SECONDS = 2.0


class Address:
    def __init__(self, text: Any) -> None:
        host = port = None
        with contextlib.suppress(ValueError):
            parts = urlsplit(f"//{text}")
            if isinstance(text, str) and parts.netloc == text and "@" not in text:
                host, port = parts.hostname, parts.port
        if not host or not port:
            raise LayoutError(
                f'address must be "HOST:PORT", on the host of the trainer\'s first rank, not '
                f"{text!r}."
            )
        self.host, self.port, self.text = host, port, text

    def serve(self) -> compat.Store:
        """Left to itself, torch's store would listen on every interface."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
            listener = socket.create_server((self.host, self.port), family=min(found)[0])
        except OSError as error:
            raise LayoutError(
                f"The trainer's first rank cannot listen at {self.text}: {error}. Give an "
                "address of its host, with a free port."
            ) from error
        return self._store(is_master=True, master_listen_fd=listener.detach())

    def connect(self) -> compat.Store:
        return _in_time(self._store)

    def is_open(self) -> bool:
        """Asking first spares the log the store's warnings at each attempt to connect."""
        with contextlib.suppress(OSError):
            socket.create_connection((self.host, self.port), _SIGN_OF_LIFE_SECONDS).close()
            return True
        return False

    def _store(self, **options: Any) -> compat.Store:
        timeout = timedelta(seconds=SILENCE_SECONDS)
        return compat.TCPStore(
            self.host, self.port, timeout=timeout, wait_for_workers=False, **options
        )


def offer(size: int, transport: str | None) -> dict[str, Any]:
    """What a job says of itself."""
    return {"protocol": _PROTOCOL, "size": size, "transport": transport}


class Host:
    """The trainer's first rank."""

    def __init__(self, address: Address) -> None:
        self._store = address.serve()
        self._answered = 0
        self._last_sign: tuple[int, int] | None = None  # Of a server that seems to have died.

    def is_awaited(self, terms: Terms | None) -> bool:
        """Whether there is a server to send to."""
        return terms is not None or self._waiting_ticket() is not None

    def try_to_meet(self, own: dict[str, Any]) -> Terms | None:
        if (ticket := self._waiting_ticket()) is None:
            return None
        self._answered, store = ticket, self._store
        store.set(f"{ticket}/trainer", json.dumps(own))
        _soon(lambda: store.check([f"{ticket}/outcome"]))
        if not _is_confirmed(store, ticket, "too late"):
            return None
        return _terms(ticket, own, json.loads(store.get(f"{ticket}/server")))

    def announce_run(self, terms: Terms) -> None:
        self._store.add(f"{terms.ticket}/runs", 1)

    def forget(self) -> None:
        """The store outlives a meeting, for the next server to find."""

    def _waiting_ticket(self) -> int | None:
        if (ticket := self._store.add("tickets", 0)) == self._answered:
            return None
        sign = ticket, self._store.add(f"{ticket}/waiting", 0)
        if sign == self._last_sign:
            return None
        if _soon(lambda: self._store.add(f"{ticket}/waiting", 0) > sign[1]):
            return ticket
        self._last_sign = sign
        return None


class Guest:
    """The server's first rank. It limits its calls to the store in time, as torch does not."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._store: compat.Store | None = None
        self._ticket = self._runs = 0

    def is_awaited(self, terms: Terms | None) -> bool:
        """Whether the trainer has begun a run, or there is news of it that `run` would bring."""
        if terms is None or self._store is None:
            return self._address.is_open()
        try:
            return _in_time(self._store.add, f"{terms.ticket}/runs", 0) > self._runs
        except _STORE_ERRORS:
            return True

    def try_to_meet(self, own: dict[str, Any]) -> Terms | None:
        try:
            return self._ask(own)
        except _STORE_ERRORS:  # The trainer has gone, and another may come.
            self.forget()
            return None

    def announce_run(self, terms: Terms) -> None:
        self._runs += 1

    def forget(self) -> None:
        self._store, self._runs = None, 0

    def _ask(self, own: dict[str, Any]) -> Terms | None:
        if self._store is None:
            if not self._address.is_open():
                return None
            self._store = self._address.connect()
            self._ticket = _in_time(self._store.add, "tickets", 1)
            _in_time(self._store.set, f"{self._ticket}/server", json.dumps(own))
        store, ticket = self._store, self._ticket
        _in_time(store.add, f"{ticket}/waiting", 1)
        is_overtaken = _in_time(store.add, "tickets", 0) > ticket
        if _in_time(store.check, [f"{ticket}/trainer"]):
            if _in_time(_is_confirmed, store, ticket, "confirmed"):
                return _terms(ticket, json.loads(_in_time(store.get, f"{ticket}/trainer")), own)
            self.forget()
        elif is_overtaken:
            raise ReshardError(
                f"Another server has come to {self._address.text}. Give each server job a "
                "WeightSync and an address of its own."
            )
        return None


def _in_time(call: Callable[..., T], *arguments: Any) -> T:
    return call_store(partial(call, *arguments), SILENCE_SECONDS)


def _is_confirmed(store: compat.Store, ticket: int, word: str) -> bool:
    """The first word stands, so both jobs reach the same answer."""
    return bool(store.compare_set(f"{ticket}/outcome", "", word) == b"confirmed")


def _terms(ticket: int, trainer: dict[str, Any], server: dict[str, Any]) -> Terms:
    if trainer["protocol"] != server["protocol"]:
        raise LayoutError(
            f"The trainer speaks version {trainer['protocol']} of weight sync, and the server "
            f"version {server['protocol']}. Install the same mfsdp-reshard in both jobs."
        )
    transport = trainer["transport"] if trainer["transport"] == server["transport"] else None
    return Terms(ticket, trainer["size"], server["size"], transport)


def _soon(has_happened: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _SIGN_OF_LIFE_SECONDS
    while not (happened := has_happened()) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS / 5)
    return happened
