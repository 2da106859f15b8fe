"""How a rank waits for something that it has to poll."""

import contextvars
import os
import time
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from mfsdp_comm._compat import timeout_seconds

_LONGEST_SLEEP = 0.005
_CHECK_INTERVAL = 0.25

_T = TypeVar("_T")
_checks: contextvars.ContextVar[tuple[Callable[[], None], ...]] = contextvars.ContextVar("checks")


def call_with_check(check: Callable[[], None], action: Callable[[], _T]) -> _T:
    """Run `action`. While it waits for a peer, call `check` a few times a second; it may raise."""
    context = contextvars.copy_context()
    context.run(_checks.set, (*_checks.get(()), check))
    return context.run(action)


class Backoff:
    """One wait: spin briefly, then sleep, since there may be more ranks than cores.

    `hops` is the number of ranks in a row that must wake up to pass the awaited message on.
    """

    __slots__ = ("_group", "_hops", "_next_check", "_spin_seconds", "_start", "waited")

    def __init__(self, group: dist.ProcessGroup, spin_seconds: float, hops: int = 1) -> None:
        self._group = group
        self._spin_seconds = spin_seconds
        self._hops = hops
        self._start = time.monotonic()
        self._next_check = _CHECK_INTERVAL
        self.waited = 0.0

    def pause(self) -> bool:
        """Give way for a moment. True every so often, when costly checks on peers are due."""
        self.waited = time.monotonic() - self._start
        if self.waited < self._spin_seconds:
            os.sched_yield()
            return False
        # Oversleeping then costs a fixed small share of the wait.
        time.sleep(min(self.waited / (32 * self._hops), _LONGEST_SLEEP))
        if self.waited < self._next_check:
            return False
        self._next_check = self.waited + _CHECK_INTERVAL
        for check in _checks.get(()):
            check()
        return True

    def expired_timeout(self) -> float | None:
        """The process group's timeout in seconds, if the wait has outlasted it."""
        timeout = timeout_seconds(self._group)
        return timeout if self.waited >= timeout else None
