"""A yes or no that is the same on every rank, wherever a fault lands.

A round of messages cannot give that: it may finish on some ranks and fail on others. So the
answer is one key in the group's store, and the first value written there stands.
"""

import contextlib

from mfsdp_comm import _compat as compat

_ANSWER, _YES, _NO = "answer", "yes", "no"


class Decision:
    """Yes if all `size` ranks consent before any settles. With no `store`, this rank is alone."""

    def __init__(self, store: compat.Store | None, size: int) -> None:
        self._store, self._size = store, size
        self._has_consented = False

    def consent(self) -> None:
        """Call at most once."""
        self._has_consented = True
        with contextlib.suppress(RuntimeError):
            if self._store is not None and self._store.add("consents", 1) == self._size:
                self._store.compare_set(_ANSWER, "", _YES)

    def is_made(self) -> bool:
        with contextlib.suppress(RuntimeError):
            return self._store is None or bool(self._store.check([_ANSWER]))
        return True

    def settle(self) -> bool:
        """The answer, which becomes no if there is none yet. It waits for no rank."""
        # The rank that serves the store may have had its yes, and exited.
        with contextlib.suppress(RuntimeError):
            if self._store is not None:
                return bool(self._store.compare_set(_ANSWER, "", _NO).decode() == _YES)
        return self._has_consented
