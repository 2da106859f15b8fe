"""A state that may change only in listed ways."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import TypeVar

_State = TypeVar("_State", bound=enum.Enum)


def checked(
    allowed: Mapping[_State, tuple[_State, ...]], old: _State, new: _State, subject: str
) -> _State:
    """`new`, if it may follow `old`."""
    if new not in allowed[old]:
        raise RuntimeError(
            f"mfsdp cannot take {subject} from {old.name} to {new.name}. Call reset_iter_state() "
            "on the root module to go on, and report this."
        )
    return new
