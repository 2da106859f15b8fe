"""Notices a rank that has gone silent. A host that loses power closes no connections."""

import contextlib
import threading
from collections.abc import Callable

from mfsdp_comm import CommunicationError

from .. import _compat as compat
from .._errors import name_ranks

SILENCE_SECONDS = 10.0
BEAT_SECONDS = 0.5


class Heartbeat:
    """Each rank counts up in the store. Rank 0 reads all counts, and says who has stopped.

    `store` must be a connection of its own. `interrupt` is called from a thread, again and again
    while a rank is silent, to end waits that nothing else can.
    """

    def __init__(
        self, store: compat.Store, rank: int, size: int, interrupt: Callable[[], None]
    ) -> None:
        self._rank, self._size, self._interrupt = rank, size, interrupt
        self._verdict, self._unanswered = "", 0
        self._stopped = threading.Event()
        # Two threads, because a call to a store whose host is gone does not return.
        self._threads = [
            threading.Thread(target=target, args=args, name="mfsdp-heartbeat", daemon=True)
            for target, args in ((self._beat, [store]), (self._watch, []))
        ]
        for thread in self._threads:
            thread.start()

    def check(self) -> None:
        if silent := self._silent():
            raise CommunicationError(f"No word from {silent} for {SILENCE_SECONDS:g} s.")

    def stop(self) -> None:
        self._stopped.set()
        for thread in set(self._threads) - {threading.current_thread()}:
            thread.join(BEAT_SECONDS)

    def _silent(self) -> str:
        is_store_silent = self._unanswered * BEAT_SECONDS > SILENCE_SECONDS
        return self._verdict or ("rank 0" if is_store_silent else "")

    def _beat(self, store: compat.Store) -> None:
        keys = [f"beats/{rank}" for rank in range(self._size)]
        # Counted in beats, not by the clock, so that a pause of this process blames no other.
        counts, missed = [b""] * self._size, [0] * self._size
        with contextlib.suppress(RuntimeError):  # The store is gone, so the silence goes on.
            for key in keys if self._rank == 0 else ():
                store.add(key, 0)
            while not self._stopped.is_set() and not store.check(["ended"]):
                store.add(keys[self._rank], 1)
                if self._rank == 0:
                    before, counts = counts, store.multi_get(keys)
                    pairs = zip(missed, before, counts, strict=True)
                    missed = [n + 1 if old == new else 0 for n, old, new in pairs]
                    limit = SILENCE_SECONDS / BEAT_SECONDS
                    store.set("silent", name_ranks(r for r, n in enumerate(missed) if n > limit))
                if store.check(["silent"]):
                    self._verdict = store.get("silent").decode()
                self._unanswered = 0
                self._stopped.wait(BEAT_SECONDS)
            if self._rank == 0:
                store.set("ended", "yes")

    def _watch(self) -> None:
        while not self._stopped.wait(BEAT_SECONDS):
            self._unanswered += 1
            if self._silent():
                self._interrupt()
