"""Keys that no earlier attempt of the job has used, in a store that may hold such attempts' keys.

torchrun's agents can keep one store through all restarts, and nothing in a worker's environment
tells the attempts apart: TORCHELASTIC_RESTART_COUNT counts only its own agent's failures. So the
first rank opens a new *generation*, and closes it once all others have joined. A rank joins the
latest generation, if that is open, and trusts it only on seeing it closed afterwards. One from an
earlier attempt is either closed already, or has nobody left to close it.
"""

import time
from collections.abc import Callable, Sequence

from mfsdp_comm import _compat as compat
from mfsdp_comm._errors import CommunicationError, name_ranks

_LONGEST_SLEEP = 0.1


def fresh_store(
    store: compat.Store, rank: int, global_ranks: Sequence[int], seconds: float
) -> compat.Store:
    """An empty part of `store`, the same for all `global_ranks`. Collective.

    `rank` is this process's index in `global_ranks`, and `seconds` limits the wait for the others.
    """
    generations = _Generations(compat.PrefixStore("mfsdp", store), rank, len(global_ranks))
    poll(
        generations.lead if rank == 0 else generations.follow,
        lambda: [global_ranks[each] for each in generations.absent()],
        seconds,
    )
    return compat.PrefixStore(f"mfsdp/{generations.joined}/keys", store)


def poll(is_done: Callable[[], bool], absent: Callable[[], list[int]], seconds: float) -> None:
    """Polls, because a blocking call holds the store's one connection against other threads."""
    start = time.monotonic()
    while not is_done():
        waited = time.monotonic() - start
        time.sleep(min(waited / 8, _LONGEST_SLEEP))
        if waited > seconds and (ranks := absent()):
            raise CommunicationError(
                f"Timed out after {seconds:g} s waiting for {name_ranks(ranks)}."
            )


class _Generations:
    """`lead` and `follow` each make one try, and tell whether all ranks have met."""

    def __init__(self, store: compat.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._followers = store, rank, range(1, size)
        self.joined = store.add("latest", 1) if rank == 0 else None

    def lead(self) -> bool:
        if not self._store.check([f"{self.joined}/{rank}" for rank in self._followers]):
            return False
        self._store.set(f"{self.joined}/closed", "yes")
        return True

    def follow(self) -> bool:
        if self.joined is not None and self._is_closed(self.joined):
            return True
        latest = self._store.add("latest", 0)
        if latest != self.joined and not self._is_closed(latest):
            self._store.set(f"{latest}/{self._rank}", "here")
            self.joined = latest
        return False

    def absent(self) -> list[int]:
        if self.joined is None:
            return [0]
        ranks = [r for r in self._followers if not self._store.check([f"{self.joined}/{r}"])]
        # Generation 0 is the one before any was opened.
        awaits_first = self._rank != 0 and (self.joined == 0 or not ranks)
        return [0, *ranks] if awaits_first else ranks

    def _is_closed(self, generation: int) -> bool:
        return self._store.check([f"{generation}/closed"])
