"""`finalize_backward`: reduces, outside any backward, what earlier ones left unreduced."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from .. import _compat as compat
from .faults import spreading_faults
from .gradients import Gradients
from .unit import Unit


class Finalization(compat.GradientReductionHandle):
    """Reductions that have been started. Reading a gradient also waits for them."""

    def __init__(self) -> None:
        self._reducing: deque[tuple[Unit, list[Gradients]]] = deque()
        self._is_discarded = False

    def start(self, unit: Unit, complete: Callable[[], None]) -> None:
        if due := [each for each in unit.gradients() if each.is_due]:
            self._make_room(unit.settings.max_reductions - 1)
            self._reducing.append((unit, due))
            for gradients in due:
                gradients.start_finalizing(complete)

    def discard(self) -> None:
        self._is_discarded = bool(self._reducing)
        self._reducing.clear()

    def wait(self) -> None:
        if self._is_discarded:
            raise RuntimeError(
                "reset_iter_state() discarded the gradients that this handle was reducing. "
                "Wait before the reset, or drop the handle and run the backward again."
            )
        with compat.NoGradGuard():
            self._make_room(0)

    def _make_room(self, in_flight: int) -> None:
        while len(self._reducing) > in_flight:
            unit, all_gradients = self._reducing.popleft()
            with spreading_faults(unit):
                for gradients in all_gradients:
                    gradients.finish_finalizing()
