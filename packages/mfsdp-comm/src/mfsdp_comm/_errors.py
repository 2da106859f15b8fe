"""The errors that backends raise, and their wording."""

from collections.abc import Iterable, Mapping

_RANKS_SPELLED_OUT = 8


class CommunicationError(RuntimeError):
    """Ranks disagree, or a peer has failed. The backend that raised it stays broken."""


class PeerLeftError(CommunicationError):
    """A peer closed or aborted the backend, or its process is gone."""


class SelectionError(CommunicationError, ValueError):
    """The backend that was asked for cannot be opened on every rank."""


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 1' or 'rank 0, rank 2': each is spelled out so that a search of the logs finds it."""
    names = [f"rank {rank}" for rank in ranks]
    others = len(names) - _RANKS_SPELLED_OUT
    return ", ".join(names[:_RANKS_SPELLED_OUT]) + (f" and {others} more" if others > 0 else "")


def list_by_rank(statements: Mapping[int, str]) -> str:
    """One indented line for each distinct statement, led by the global ranks that made it."""
    ranks_of: dict[str, list[int]] = {}
    for rank, statement in statements.items():
        ranks_of.setdefault(statement, []).append(rank)
    return "".join(f"\n  {name_ranks(ranks)}: {text}" for text, ranks in ranks_of.items())


def mismatch(headers: Mapping[int, bytes]) -> CommunicationError:
    doing = list_by_rank({rank: readable(header) for rank, header in headers.items()})
    return CommunicationError(
        f"Ranks disagree on what to do next:{doing}\nEvery rank must run the same operations in "
        "the same order. Look for a rank that skips or reorders modules, or runs an extra step."
    )


def stalled(ranks: Iterable[int], header: bytes, seconds: float) -> CommunicationError:
    return CommunicationError(
        f"Waited {seconds:g} s, the process group's timeout, for {name_ranks(ranks)} in "
        f"{readable(header)}. Find where it is stuck, or raise `timeout` in init_process_group."
    )


def peer_gone(ranks: Iterable[int], header: bytes) -> PeerLeftError:
    return PeerLeftError(
        f"Lost {name_ranks(ranks)}, which exited or was killed, in {readable(header)}. "
        "See its own output for the cause, and check that all ranks run as many steps."
    )


def peer_left(rank: int, reason: str | None, header: bytes) -> PeerLeftError:
    """The error for a peer that aborted with `reason`, or closed the backend if that is None."""
    if reason is None:
        return PeerLeftError(
            f"Cannot finish {readable(header)}: rank {rank} closed the backend or exited. "
            "Every rank must run the same operations before closing."
        )
    return PeerLeftError(f"Cannot finish {readable(header)}: rank {rank} aborted: {reason}")


def describe(error: BaseException) -> str:
    """The reason to give peers for aborting because of `error`."""
    ours = isinstance(error, CommunicationError)
    return str(error) if ours else f"{type(error).__name__}: {error}"


def readable(text: bytes) -> str:
    return text.decode(errors="replace").rstrip()  # Truncation may have cut a character.
