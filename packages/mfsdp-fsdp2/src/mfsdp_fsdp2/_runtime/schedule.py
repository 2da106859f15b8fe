"""The order in which units run: recorded in forward, for backward and for the next forward."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence

from .._state.unit import Unit, living

_clock = itertools.count()  # orders tapes, also those of different runtimes


class Call:
    """One run of a unit's forward, with gradients enabled."""

    __slots__ = ("__weakref__", "exit", "is_first", "unit")

    def __init__(self, unit: Unit, is_first: bool) -> None:
        self.unit = unit
        self.is_first = is_first  # of this unit on the tape, so the last to add to its gradients
        self.exit: int | None = None  # on the tape; None if no gradient can pass through the call

    def mark_exit(self, position: int) -> None:
        self.exit = position


class Tape:
    """The calls of one outermost forward, each on entry and on exit, for backward to reverse.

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
        position = len(self.events)
        self.events.append(call)
        call.mark_exit(position)
        self.ended = next(_clock)
        return position

    def exit_before(self, position: int) -> Call | None:
        """The call that backward will open after the one at `position`."""
        for earlier in reversed(range(position)):
            if self.events[earlier].exit == earlier:
                return self.events[earlier]
        return None


class Prediction:
    """Follows a forward along the order of the last one, to tell which unit to prefetch."""

    def __init__(self, expected: list[Unit]) -> None:
        self._expected, self._position = expected, 0
        self.actual: list[Unit] = []

    def advance(self, unit: Unit, count: int) -> list[Unit]:
        """Note that `unit` runs. Returns up to `count` units that followed it last time."""
        self.actual.append(unit)
        try:
            self._position = self._expected.index(unit, self._position) + 1
        except ValueError:
            return []
        return self._expected[self._position : self._position + count]


class Schedule:
    """A model's last order of units, for each unit at which a forward has begun."""

    def __init__(self) -> None:
        self._orders: weakref.WeakKeyDictionary[Unit, list[weakref.ref[Unit]]]
        self._orders = weakref.WeakKeyDictionary()

    def predict(self, first: Unit) -> Prediction:
        return Prediction(living(self._orders.get(first, [])))

    def record(self, order: Sequence[Unit]) -> None:
        if order:
            self._orders[order[0]] = list(map(weakref.ref, order))
