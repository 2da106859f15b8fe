"""The errors of resharding, and their wording."""

from collections.abc import Iterable, Mapping

_SPELLED_OUT = 6
_MAX_REASON_CHARACTERS = 2000


class ReshardError(RuntimeError):
    """A rank failed. Every rank raises this, and the source is as it was."""


class LayoutError(ReshardError, ValueError):
    """The request was refused, on every rank, before anything moved."""


class InterruptError(ReshardError):
    """Stands for what a signal handler has raised, until the ranks have been told."""


def reason_for(error: BaseException) -> str:
    """What other ranks are told of `error`."""
    is_worded = isinstance(error, LayoutError | InterruptError)
    text = str(error) if is_worded else f"{type(error).__name__}: {error}"
    return text[:_MAX_REASON_CHARACTERS].encode(errors="backslashreplace").decode()


def some(items: Iterable[str]) -> str:
    listed = list(items)
    others = len(listed) - _SPELLED_OUT
    return ", ".join(listed[:_SPELLED_OUT]) + (f" and {others} more" if others > 0 else "")


def name_ranks(ranks: Iterable[int]) -> str:
    return some(f"rank {rank}" for rank in ranks)


def by_rank(statements: Mapping[int, object]) -> str:
    """One indented line for each distinct statement, led by the ranks that made it."""
    ranks_of: dict[str, list[int]] = {}
    for rank, statement in statements.items():
        ranks_of.setdefault(str(statement), []).append(rank)
    lines = [f"\n  {name_ranks(ranks)}: {text}" for text, ranks in ranks_of.items()]
    return "".join(lines[:_SPELLED_OUT]) + "\n  ..." * (len(lines) > _SPELLED_OUT)
