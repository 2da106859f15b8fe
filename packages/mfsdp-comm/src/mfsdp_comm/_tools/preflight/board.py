"""How ranks compare notes: through the job's store, which works when collectives do not."""

import json
import time
from typing import Any

from mfsdp_comm._tools.job import Job

_POLL_SECONDS = 0.02
_SECONDS_TO_LEAVE = 5.0


class Board:
    def __init__(self, job: Job, seconds: float) -> None:
        self._job = job
        # A rank may take the whole time limit to find that it has nothing good to report.
        self._seconds = seconds + _SECONDS_TO_LEAVE
        self._store = job.connect("board", 2 * self._seconds)

    def share(self, topic: str, note: Any) -> dict[int, Any]:
        """The notes that arrived in time, by rank, as the first rank saw them."""
        self._store.set(f"{topic}/{self._job.rank}", json.dumps(note))
        if self._job.rank == 0:
            keys = self._keys(topic)
            self._wait(keys, self._seconds)
            arrived = [rank for rank, key in enumerate(keys) if self._store.check([key])]
            notes = [(rank, json.loads(self._store.get(keys[rank]))) for rank in arrived]
            self._store.set(topic, json.dumps(notes))
        return dict(json.loads(self._store.get(topic)))

    def leave(self) -> None:
        """When one rank fails, torchrun ends the others and the store. Let them print first."""
        self._store.set(f"printed/{self._job.rank}", "")
        self._wait(self._keys("printed"), _SECONDS_TO_LEAVE)
        self._store.set(f"left/{self._job.rank}", "")
        if self._job.rank == 0:  # It may be serving the store.
            self._wait(self._keys("left"), _SECONDS_TO_LEAVE)

    def _keys(self, topic: str) -> list[str]:
        return [f"{topic}/{rank}" for rank in range(self._job.world_size)]

    def _wait(self, keys: list[str], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._store.check(keys) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
