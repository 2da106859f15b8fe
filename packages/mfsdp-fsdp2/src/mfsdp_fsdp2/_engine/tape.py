"""The calls of one outermost forward, in order, for backward to play in reverse."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from .unit import Unit

_clock = itertools.count()


@dataclass(eq=False)
class Call:
    unit: Unit
    is_first: bool  # of this unit on the tape, so the last to add to its gradients
    exit: int | None = None  # on the tape; None if no gradient can pass through the call


class Tape:
    """Each call appears twice, on entry and on exit.

    Collectives follow the tape rather than the autograd graph, so ranks agree on their order
    even if their graphs differ.
    """

    def __init__(self) -> None:
        self.events: list[Call] = []
        self.began = self.ended = next(_clock)
        self._units: set[Unit] = set()

    def record_entry(self, unit: Unit) -> Call:
        call = Call(unit, is_first=unit not in self._units)
        self._units.add(unit)
        self.events.append(call)
        return call

    def record_exit(self, call: Call) -> int:
        call.exit = len(self.events)
        self.events.append(call)
        self.ended = next(_clock)
        return call.exit

    def exit_before(self, position: int) -> Call | None:
        """The call that backward will open after the one at `position`."""
        for earlier in reversed(range(position)):
            if self.events[earlier].exit == earlier:
                return self.events[earlier]
        return None
