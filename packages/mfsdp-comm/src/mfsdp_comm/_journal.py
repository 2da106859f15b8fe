"""A record of operations that were issued without asking peers, to be compared later."""

import hashlib
import json
from collections import deque
from collections.abc import Mapping

from mfsdp_comm import _errors

_DIGEST_BYTES = 16
_ENTRIES_KEPT = 8192


class Journal:
    """The headers since the last comparison: a digest of them all, and the latest in full."""

    def __init__(self) -> None:
        self._digest = hashlib.blake2b(digest_size=_DIGEST_BYTES)
        self._headers: deque[bytes] = deque(maxlen=_ENTRIES_KEPT)
        self._length = 0

    def record(self, header: bytes) -> None:
        self._digest.update(header + b"\0")
        self._headers.append(header)
        self._length += 1

    def digest(self) -> bytes:
        return self._digest.digest()

    def dump(self) -> bytes:
        """The kept headers by position, for `first_difference`."""
        numbered = enumerate(self._headers, start=self._length - len(self._headers))
        return json.dumps([(index, _errors.readable(text)) for index, text in numbered]).encode()


def first_difference(dumps: Mapping[int, bytes]) -> _errors.CommunicationError:
    """The error for journals, by global rank, whose digests differ."""
    journals = {rank: dict(json.loads(dump)) for rank, dump in dumps.items()}
    for index in sorted(set.intersection(*(set(journal) for journal in journals.values()))):
        headers = {rank: journal[index].encode() for rank, journal in journals.items()}
        if len(set(headers.values())) > 1:
            return _errors.mismatch(headers)
    lengths = {rank: f"{max(journal) + 1} operations" for rank, journal in journals.items()}
    return _errors.CommunicationError(
        f"Ranks ran different operations, more than {_ENTRIES_KEPT} operations ago. Since they "
        f"last agreed:{_errors.list_by_rank(lengths)}\nCall exchange() more often to see which."
    )
