"""Keeps signal handlers from running between two arbitrary lines."""

import inspect
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from ._errors import InterruptError

# Ctrl-C that has waited so long lets the next one through, so that a hung job can be stopped.
_PATIENCE_SECONDS = 5.0


class HeldSignals:
    """From `hold` to `release`, Python's handlers run only in `deliver`."""

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._waiting: dict[int, float] = {}  # by signal, since when
        self._raised: list[BaseException] = []
        self._is_released = False

    def hold(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return  # Handlers run on no other.
        for number in signal.valid_signals():
            if callable(handler := signal.getsignal(number)):
                self._handlers[number] = handler
                signal.signal(number, self._receive)

    def deliver(self) -> None:
        """Run the handlers of the signals so far. What one raises is kept for `release`."""
        while self._waiting and not self._raised:
            try:
                self._run_next_handler()
            except BaseException as error:
                self._raised.append(error)
                raise InterruptError(f"{type(error).__name__}: {error}") from None

    def release(self) -> None:
        """Put the handlers back, and raise what they have raised or raise now."""
        try:
            for number, handler in self._handlers.items():
                if signal.getsignal(number) == self._receive:  # or a handler has replaced itself
                    signal.signal(number, handler)
        finally:
            # A handler that is back may raise before the others are.
            self._is_released = True
            self._run_remaining_handlers()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        waited = time.monotonic() - self._waiting.get(number, float("inf"))
        if self._is_released or (number == signal.SIGINT and waited > _PATIENCE_SECONDS):
            self._waiting.pop(number, None)
            self._handlers[number](number, frame)
        else:
            self._waiting.setdefault(number, time.monotonic())

    def _run_next_handler(self) -> None:
        number = list(self._waiting)[0]  # noqa: RUF015 (a signal may resize it under an iterator)
        del self._waiting[number]
        self._handlers[number](number, inspect.currentframe())

    def _run_remaining_handlers(self) -> None:
        try:
            if self._raised:
                raise self._raised.pop()
            if self._waiting:
                self._run_next_handler()
        finally:
            if self._waiting:
                self._run_remaining_handlers()
