"""Limits how many units' reductions are in flight, since each holds a slot."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from .._state.gradient import Gradient


class Reductions:
    def __init__(self, finish: Callable[[Gradient], None]) -> None:
        self._finish = finish
        self._in_flight: deque[list[Gradient]] = deque()  # by unit, oldest first
        self.were_discarded = False

    def add(self, gradients: list[Gradient], limit: int) -> None:
        """Call before reducing `gradients`. Finishes older reductions to stay within `limit`."""
        self.finish(leaving=limit - 1)
        self._in_flight.append(gradients)

    def finish(self, leaving: int = 0) -> None:
        while len(self._in_flight) > leaving:
            for gradient in self._in_flight[0]:
                self._finish(gradient)
            self._in_flight.popleft()

    def discard(self) -> None:
        self.were_discarded = bool(self._in_flight)
        self._in_flight.clear()
