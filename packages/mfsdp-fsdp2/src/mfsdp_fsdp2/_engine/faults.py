"""Turns disagreements between ranks into errors that name them."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

from mfsdp_comm import CommunicationError

from .mesh import DataParallel
from .unit import Unit

Facts = list[tuple[str, str]]  # (subject, what this rank has)


class spreading_faults:
    """A fault on one axis of a mesh would leave the ranks that wait on the other axis hanging."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, CommunicationError):
            for mesh in (self._unit.mesh, *(group.mesh for group in self._unit.groups)):
                for axis in mesh.axes:
                    axis.abort(str(error))


def agree(mesh: DataParallel, facts: Facts, occasion: str, cure: str) -> None:
    """Raise on every rank unless all have the same facts, in the same order. Collective."""
    digest = hashlib.blake2b(json.dumps(facts).encode(), digest_size=16).hexdigest()
    if len(mesh.exchange(digest, occasion)) > 1:
        raise ValueError(f"{first_difference(mesh.exchange(facts, occasion))} {cure}")


def raise_together(mesh: DataParallel, error: Exception | None, occasion: str) -> None:
    """Raise on every rank if any has an error. Collective."""
    report = error and [isinstance(error, ValueError), str(error)]
    reports = [answer for answer in mesh.exchange(report, occasion) if answer[0]]
    if not reports:
        return
    (is_value_error, message), ranks = reports[0]
    if error is not None and len(ranks) == mesh.size:
        raise error
    kind = ValueError if is_value_error else RuntimeError
    raise kind(f"On {name_ranks(ranks)}: {message}") from error


def first_difference(answers: Sequence[tuple[Any, list[int]]]) -> str:
    (ours, our_ranks), (theirs, their_ranks) = answers[:2]
    first, second = name_ranks(our_ranks), name_ranks(their_ranks)
    for one, other in itertools.zip_longest(ours, theirs, fillvalue=["nothing", ""]):
        if one[0] != other[0]:
            return f"Ranks disagree: {first} has {one[0]} where {second} has {other[0]}."
        if one[1] != other[1]:
            return f"Ranks disagree on {one[0]}: {first} has {one[1]}, {second} has {other[1]}."
    raise AssertionError("The answers are equal.")


def name_ranks(ranks: Sequence[int]) -> str:
    others = f" (like {len(ranks) - 1} more)" if len(ranks) > 1 else ""
    return f"rank {ranks[0]}{others}"
