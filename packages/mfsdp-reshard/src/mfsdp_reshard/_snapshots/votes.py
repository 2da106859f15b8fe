"""How the ranks' main threads share results and errors."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from .._coordinator import Coordinator
from .._errors import ReshardError, by_rank, reason_for

T = TypeVar("T")


class SnapshotError(ReshardError):
    """A snapshot could not be saved or restored. Every rank raises this."""


def explain(error: BaseException) -> str:
    return str(error) if isinstance(error, SnapshotError) else reason_for(error)


def poll(
    coordinator: Coordinator, stage: str, action: Callable[[], tuple[T, Any]]
) -> tuple[T, list[Any]]:
    """Run `action`, which returns a result to keep and a JSON value to share, on every rank."""

    def attempt() -> tuple[Any, Any]:
        try:
            result, shared = action()
        except Exception as error:
            return error, [explain(error), None]
        return result, [None, shared]

    result, answers = coordinator.poll(stage, attempt)
    ballots = zip(coordinator.global_ranks, answers, strict=True)
    if reasons := {rank: reason for rank, (reason, _) in ballots if reason is not None}:
        try:
            cause = result if isinstance(result, Exception) else None
            raise SnapshotError(f"Failed while {stage}.{by_rank(reasons)}") from cause
        finally:
            del result, cause  # The traceback holds this frame, and the action's tensors.
    return result, [shared for _, shared in answers]


def vote(coordinator: Coordinator, stage: str, action: Callable[[], T]) -> T:
    return poll(coordinator, stage, lambda: (action(), None))[0]


def share(coordinator: Coordinator, stage: str, items: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Every rank's JSON `items`. A long value that many ranks have travels only once."""
    digests = {
        key: hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
        for key, value in items.items()
    }
    _, offers = poll(coordinator, stage, lambda: (None, digests))
    earlier = {digest for offer in offers[: coordinator.rank] for digest in offer.values()}
    own = {digest: items[key] for key, digest in digests.items() if digest not in earlier}
    _, answers = poll(coordinator, stage, lambda: (None, own))
    values = {digest: value for answer in answers for digest, value in answer.items()}
    return [{key: values[digest] for key, digest in offer.items()} for offer in offers]


def require_same(coordinator: Coordinator, subject: str, values: Sequence[Any]) -> None:
    if any(value != values[0] for value in values):
        given = by_rank(dict(zip(coordinator.global_ranks, values, strict=True)))
        raise SnapshotError(f"Ranks disagree on {subject}:{given}\nPass the same on every rank.")
