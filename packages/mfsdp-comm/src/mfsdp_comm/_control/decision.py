"""A yes or no that is the same on every rank, wherever a fault lands.

A round of messages cannot give that: it may finish on some ranks and fail on others. So the
answer is one key in the group's store, and the first value written there stands.
"""

import contextlib
from collections.abc import Callable
from functools import partial

from mfsdp_comm import _compat as compat
from mfsdp_comm._control.time_limit import call_store

_ANSWER, _YES, _NO = "answer", "yes", "no"


class Decision:
    """Yes if all `size` ranks consent before any settles. With no `store`, this rank is alone.

    A call to the store fails if it gets no answer in `seconds`.
    """

    def __init__(self, store: compat.Store | None, size: int, seconds: float = 1800) -> None:
        self._store, self._size, self._seconds = store, size, seconds
        self._has_consented = False

    def consent(self) -> None:
        """Call at most once."""
        self._has_consented = True
        try:
            if self._store is not None:
                call_store(partial(self._add_consent, self._store), self._seconds)
        except RuntimeError:
            if not self.is_made():  # The store lives, so the peers would wait for this consent.
                raise

    def is_made(self) -> bool:
        return self._ask(lambda store: store.check([_ANSWER]), without_store=True)

    def settle(self) -> bool:
        """The answer, which becomes no if there is none yet. It waits for no rank."""
        return self._ask(
            lambda store: store.compare_set(_ANSWER, "", _NO).decode() == _YES,
            without_store=self._has_consented,
        )

    def _add_consent(self, store: compat.Store) -> None:
        if store.add("consents", 1) == self._size:
            store.compare_set(_ANSWER, "", _YES)

    def _ask(self, question: Callable[[compat.Store], bool], without_store: bool) -> bool:
        """A store that fails twice is gone: its rank may have had its yes, and exited."""
        if self._store is not None:
            for _ in range(2):
                with contextlib.suppress(RuntimeError):
                    return call_store(partial(question, self._store), self._seconds)
        return without_store
