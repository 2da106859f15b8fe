"""Limits how many units' reductions are in flight, since each holds a slot."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from .._state.gradient import Gradient


class Reductions:
    def __init__(self, finish: Callable[[Gradient], None]) -> None:
        self._finish = finish
        self._in_flight: deque[list[Gradient]] = deque()  # by unit, oldest first
        self._in_second_stage: deque[Gradient] = deque()  # those of one unit more
        self.were_discarded = False

    def add(self, gradients: list[Gradient], limit: int) -> None:
        """Call before reducing `gradients`. Finishes older reductions to stay within `limit`."""
        while len(self._in_flight) >= limit:
            self._retire_oldest()
        self._in_flight.append(gradients)

    def finish(self) -> None:
        while self._in_flight:
            self._retire_oldest()
        self._finish_second_stages()

    def discard(self) -> None:
        self.were_discarded = bool(self._in_flight or self._in_second_stage)
        self._in_flight.clear()
        self._in_second_stage.clear()

    def _retire_oldest(self) -> None:
        if self._in_second_stage:
            self._finish_second_stages()
        for gradient in self._in_flight[0]:
            if gradient.has_second_stage:
                self._in_second_stage.append(gradient)
                gradient.finish_first_stage()
            else:
                self._finish(gradient)
        self._in_flight.popleft()

    def _finish_second_stages(self) -> None:
        while self._in_second_stage:
            self._finish(self._in_second_stage[0])
            self._in_second_stage.popleft()
