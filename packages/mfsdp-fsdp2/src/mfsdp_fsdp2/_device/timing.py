"""Where the time goes: names in `torch.profiler` traces, and the total spent waiting."""

from __future__ import annotations

import random
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.profiler import record_function

from .. import _compat as compat
from .ordering import is_capturing

_Result = TypeVar("_Result")
_FIRST_WAITS = 256
_ONE_IN = 16


def traced(phase: str, subject: str, work: Callable[..., _Result], *arguments: Any) -> _Result:
    """Run `work`. While a profiler records, it appears as "mfsdp::PHASE SUBJECT"."""
    if not compat.is_profiling():
        return work(*arguments)
    with record_function(f"mfsdp::{phase} {subject}"):
        return work(*arguments)


class HostWaits:
    """Adds up how long the host was held up."""

    def __init__(self) -> None:
        self._seconds = 0.0

    def time(self, wait: Callable[[], _Result]) -> _Result:
        started = time.perf_counter()
        result = wait()
        self._seconds += time.perf_counter() - started
        return result

    def seconds(self) -> float:
        return self._seconds


class DeviceWaits:
    """Adds up how long the current stream stood still, which only the device's own clock knows.

    Timing a wait takes two events. So beyond the first few, and until someone has read the total,
    a sample stands for them all.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._seconds = 0.0
        self._unread: deque[tuple[Any, Any, int]] = deque()
        self._count, self._was_read = 0, False
        self._random = random.Random(0)  # a fixed stride could hit the same unit in every step

    def time(self, wait: Callable[[], _Result]) -> _Result:
        self._count += 1
        weight = 1 if self._was_read or self._count <= _FIRST_WAITS else _ONE_IN
        # A graph's events have no times.
        if self._random.random() * weight >= 1 or is_capturing(self._device):
            return wait()
        while self._unread and self._unread[0][1].query():
            self._read_oldest()
        before = self._mark()
        result = wait()
        self._unread.append((before, self._mark(), weight))
        return result

    def seconds(self) -> float:
        """Blocks until the device has passed every wait."""
        self._was_read = True
        while self._unread:
            self._unread[0][1].synchronize()
            self._read_oldest()
        return self._seconds

    def _mark(self) -> Any:
        return self._module.current_stream().record_event(self._module.Event(enable_timing=True))

    def _read_oldest(self) -> None:
        before, after, weight = self._unread.popleft()
        self._seconds += weight * before.elapsed_time(after) / 1000


Waits = HostWaits | DeviceWaits


def waits_for(device: torch.device) -> Waits:
    return HostWaits() if device.type == "cpu" else DeviceWaits(device)
