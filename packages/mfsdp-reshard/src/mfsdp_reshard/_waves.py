"""The order in which a mover packs, posts, waits for and unpacks its waves."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ._coordinator import Coordinator
from ._copier import Copier
from ._device_waits import DeviceWaits
from ._planner.schedule import Round, Schedule

Wave = TypeVar("Wave")


class WaveRunner(ABC, Generic[Wave]):
    """Keeps one wave on the wire while it unpacks the last and packs the next.

    A rank whose own work fails goes on sending and receiving messages of the right sizes, so that
    no peer is left waiting, and raises at the end. Such work goes through `_attempt`.
    """

    def __init__(self, schedule: Schedule, copier: Copier) -> None:
        self._schedule, self._copier = schedule, copier
        self._failure: Exception | None = None

    def _run_waves(self, coordinator: Coordinator, lead: int) -> None:
        """`lead` is the number of waves by which the host may run ahead of a device."""
        device = self._copier.device
        self._group = coordinator.cpu_group if device.type == "cpu" else coordinator.group
        waits = None if device.type == "cpu" else DeviceWaits(coordinator, device, lead)
        self._waits, phase, flying = waits, 0, self._prepare([])
        with coordinator.abort_on_error(), waits.session() if waits else contextlib.nullcontext():
            for rounds in self._schedule.waves:
                if phase < rounds[0].phase:
                    # This phase passes on what the last one writes to the destination.
                    self._land(flying)
                    self._finish(flying)
                    phase, flying = rounds[0].phase, self._prepare([])
                landed, flying = flying, self._prepare(rounds)
                self._land(landed)
                self._post(flying)
                # Unpacking, local copies and packing fill the time that a wave is on the wire.
                self._finish(landed)
            self._keep_rest()
            self._land(flying)
            self._finish(flying)
        if self._failure is not None:
            try:
                raise self._failure
            finally:
                self._failure = None  # Its traceback holds this object.

    def _attempt(self, work: Callable[..., Any], *arguments: Any) -> Any:
        if self._failure is None:
            try:
                return work(*arguments)
            except Exception as error:
                self._failure = error
        return None

    @abstractmethod
    def _prepare(self, rounds: list[Round]) -> Wave:
        """Pack what these rounds send, and find room for what they receive."""

    @abstractmethod
    def _post(self, wave: Wave) -> None:
        """Hand its messages to the transport."""

    @abstractmethod
    def _land(self, wave: Wave) -> None:
        """Wait for its messages."""

    @abstractmethod
    def _finish(self, wave: Wave) -> None:
        """Write what it has brought to the destination."""

    @abstractmethod
    def _keep_rest(self) -> None:
        """Make the local copies that are still to be made."""
