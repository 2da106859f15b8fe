"""How ranks agree on small values."""

import hashlib
import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from mfsdp_comm._backend import Backend

__all__ = ["Control", "first_difference", "name_ranks"]

_DIGEST_BYTES = 16


class Control:
    """The ranks that `backends` span, as the axes of a mesh. With none, this rank alone.

    Every method is collective, and is ordered with the backends' other operations. `tag` says in
    words what a call is for; ranks compare it, and errors quote it.
    """

    def __init__(self, *backends: Backend) -> None:
        self._backends = backends
        self.size = math.prod(backend.world_size for backend in backends)

    def gather(self, value: Any, tag: str) -> list[tuple[Any, list[int]]]:
        """Each distinct JSON value that ranks gave, with their global ranks, lowest first."""
        senders = {json.dumps(value): [dist.get_rank()]}
        for backend in self._backends:
            received, senders = backend.exchange(json.dumps(senders).encode(), tag=tag), {}
            for payload in received:
                for text, ranks in json.loads(payload).items():
                    senders.setdefault(text, []).extend(ranks)
        answers = [(json.loads(text), sorted(ranks)) for text, ranks in senders.items()]
        return sorted(answers, key=lambda answer: answer[1])

    def union(self, mask: int, tag: str, digest: int = 0) -> int | None:
        """The OR of all ranks' masks, or None on every rank if their digests differ."""
        answers = [answer for answer, _ in self.gather([hex(mask), hex(digest)], tag)]
        if len({theirs for _, theirs in answers}) > 1:
            return None
        for theirs, _ in answers:
            mask |= int(theirs, 16)
        return mask

    def agree(
        self,
        facts: Sequence[tuple[str, str]],
        tag: str,
        cure: str,
        kind: type[Exception] = ValueError,
    ) -> None:
        """Raise on every rank unless all have the same (subject, text) pairs, in the same order."""
        digest = hashlib.blake2b(json.dumps(facts).encode(), digest_size=_DIGEST_BYTES).digest()
        if self.union(0, tag, int.from_bytes(digest, "little")) is None:
            raise kind(f"{first_difference(self.gather(facts, tag))} {cure}")

    def raise_together(self, error: Exception | None, tag: str) -> None:
        """Raise on every rank if any has an error."""
        if not self.union(error is not None, tag):
            return
        report = None if error is None else [isinstance(error, ValueError), str(error)]
        (is_value_error, message), ranks = next(a for a in self.gather(report, tag) if a[0])
        if error is not None and len(ranks) == self.size:
            raise error
        kind = ValueError if is_value_error else RuntimeError
        raise kind(f"On {name_ranks(ranks)}: {message}") from error


def first_difference(answers: Sequence[tuple[Any, list[int]]]) -> str:
    """Where two lists of (subject, text) from `Control.gather` first differ, as a sentence."""
    (ours, our_ranks), (theirs, their_ranks) = answers[:2]
    first, second = name_ranks(our_ranks), name_ranks(their_ranks)
    for one, other in itertools.zip_longest(ours, theirs, fillvalue=["nothing", ""]):
        if one[0] != other[0]:
            return f"Ranks disagree: {first} has {one[0]} where {second} has {other[0]}."
        if one[1] != other[1]:
            return f"Ranks disagree on {one[0]}: {first} has {one[1]}, {second} has {other[1]}."
    raise AssertionError("The answers are equal.")


def name_ranks(ranks: Sequence[int]) -> str:
    """'rank 2', or 'rank 2 (like 3 more)' for ranks that gave the same answer."""
    others = f" (like {len(ranks) - 1} more)" if len(ranks) > 1 else ""
    return f"rank {ranks[0]}{others}"
