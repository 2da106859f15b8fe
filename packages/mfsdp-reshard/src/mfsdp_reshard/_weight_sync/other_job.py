"""The job at the far end of an address, as the ranks of this job reach it."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from .. import _compat as compat
from .._coordinator import Coordinator
from .._errors import LayoutError, ReshardError, reason_for
from .bridge import Bridge, Terms
from .heartbeat import BEAT_SECONDS
from .meeting import POLL_SECONDS, Address, Guest, Host, offer

T = TypeVar("T")


class OtherJob:
    """`home` is the coordinator of this job's ranks. Each method that takes it is collective."""

    def __init__(
        self, home: Coordinator, address: Address, is_trainer: bool, timeout: timedelta
    ) -> None:
        self._address, self._is_trainer, self._timeout = address, is_trainer, timeout
        self._bridge: Bridge | None = None
        self._other = "server" if is_trainer else "trainer"
        role = Host if is_trainer else Guest
        self._speaker: Host | Guest | None = home.vote(
            "opening the address", lambda: role(address) if home.rank == 0 else None
        )

    def is_ready(self, home: Coordinator) -> bool:
        terms = self._bridge.terms if self._bridge else None
        _, answers = home.poll(
            "looking for the other job",
            lambda: (None, self._speaker is not None and self._speaker.is_awaited(terms)),
        )
        return bool(answers[0])

    def together(self, home: Coordinator, action: Callable[[Coordinator], T], is_run: bool) -> T:
        """Call `action` on both jobs' ranks. All of this job's ranks raise, or none does."""
        try:
            if self._bridge is None:
                self._meet(home)
            bridge = self._bridge
            assert bridge is not None
            if is_run and self._speaker is not None:
                self._speaker.announce_run(bridge.terms)
            return self._agree(home, lambda: bridge.run(action))
        except BaseException:
            self.disconnect()
            raise

    def disconnect(self) -> None:
        bridge, self._bridge = self._bridge, None
        if self._speaker is not None:
            self._speaker.forget()
        if bridge is not None:
            bridge.close()

    def close(self) -> None:
        has_clients = self._bridge is not None and isinstance(self._speaker, Host)
        self.disconnect()
        if has_clients:  # Torch logs a stack trace for a heartbeat that finds the store gone.
            time.sleep(1.5 * BEAT_SECONDS)
        self._speaker = None

    def _meet(self, home: Coordinator) -> None:
        own = offer(len(home.global_ranks), compat.joinable_transport(home.group))
        timeout = self._timeout
        deadline = time.monotonic() + timeout.total_seconds()

        def attempt() -> tuple[None, Any]:
            terms = self._speaker.try_to_meet(own) if self._speaker else None
            return None, [terms, time.monotonic() > deadline]

        # In short turns, so that the other ranks do not run into their own group's timeout.
        while not (answer := home.poll("meeting the other job", attempt)[1][0])[0]:
            if answer[1]:
                raise ReshardError(
                    f"No {self._other} came to {self._address.text} in "
                    f"{timeout.total_seconds():g} s. Start it with this address, or raise timeout."
                )
            time.sleep(POLL_SECONDS)
        terms = Terms(*answer[0])
        rank = home.rank + (0 if self._is_trainer else terms.trainers)

        def connect() -> None:
            self._bridge = Bridge(self._address.connect, terms, rank, timeout)

        home.vote("connecting to the other job", connect)

    def _agree(self, home: Coordinator, action: Callable[[], T]) -> T:
        assert self._bridge is not None
        terms, failure = self._bridge.terms, None
        result: Any = None
        try:
            result = action()
        except Exception as error:
            failure = error
            self.disconnect()  # Ranks that still wait for this one then raise too.
        try:
            is_ours = isinstance(failure, ReshardError)
            own = failure and [
                isinstance(failure, LayoutError),
                str(failure) if is_ours else reason_for(failure),
            ]
            _, answers = home.poll("finishing a weight sync", lambda: (None, own))
            if faults := sorted(filter(None, answers), key=lambda fault: fault[0]):
                is_refusal, reason = faults[0]
                raise self._error(is_refusal, reason, terms) from failure
        finally:
            del failure  # Its traceback holds this frame, and the caller's tensors.
        kept: T = result
        return kept

    def _error(self, is_refusal: bool, reason: str, terms: Terms) -> ReshardError:
        if is_refusal:
            return LayoutError(f"{reason}\n{terms}")
        other = self._other
        return ReshardError(
            f"The weight sync with the {other} at {self._address.text} failed. This job can go "
            f"on. The next run waits for a {other} and sends everything, and ready() tells whether "
            f"one is there.\n{reason}\n{terms}"
        )
