"""A state that may change only in listed ways."""

from __future__ import annotations

import enum
from typing import NoReturn


class FastEnum(enum.Enum):
    """Its members are looked up in every hook, and Enum's own hash is a Python call."""

    __hash__ = object.__hash__


def refuse_move(subject: str, old: enum.Enum, new: enum.Enum) -> NoReturn:
    raise RuntimeError(
        f"mfsdp cannot take {subject} from {old.name} to {new.name}. Call reset_iter_state() "
        "on the root module to go on, and report this."
    )
