"""Real ranks for tests, started once and reused: importing torch costs seconds."""

import atexit
import contextlib
import math
import os
import pickle
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from mfsdp_comm._compat import COMPILER_MODULE
from mfsdp_comm._launcher import Outcome, Raised, RankDied, Returned, Workers
from mfsdp_comm.testing._rank import Surroundings, call, join_group, stack_file

T = TypeVar("T")

_PRELOADED = [
    "torch",
    COMPILER_MODULE,
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "mfsdp_comm.testing",
]
# Once a rank has failed, its peers are probably waiting for it and will never report.
_SECONDS_AFTER_FAILURE = 3.0
_SECONDS_TO_START = 120.0


class RankError(RuntimeError):
    """A rank raised, died or ran out of time. The message has every rank's traceback."""


class RankPool:
    """`world_size` one-thread processes that share a default gloo group on the loopback device.

    `timeout` limits each run and `group_timeout` is the process group's, both in seconds.
    Ranks start on first use, and again after any failure.
    """

    def __init__(
        self, world_size: int, *, timeout: float = 60, group_timeout: float | None = None
    ) -> None:
        if world_size < 1:
            raise ValueError(f"A pool needs at least one rank, not {world_size}.")
        self.world_size = world_size
        self._timeout = timeout
        self._group_timeout = group_timeout
        self._workers: Workers[int] | None = None
        self._folder: Path | None = None

    def run(
        self, fn: Callable[..., T], /, *args: Any, timeout: float | None = None, **kwargs: Any
    ) -> list[T]:
        """Call the module-level function `fn` on every rank and return its results by rank.

        Ranks see the caller's `sys.path`, environment and working directory.
        """
        try:
            outcomes = self._call(fn, args, kwargs, timeout, _SECONDS_AFTER_FAILURE)
            results = [outcome.value for outcome in outcomes if isinstance(outcome, Returned)]
            if len(results) < self.world_size:
                raise self._failure(outcomes)
        except BaseException:
            self.close()
            raise
        return results

    def run_each(
        self, fn: Callable[..., T], /, *args: Any, timeout: float | None = None, **kwargs: Any
    ) -> list[T | BaseException | RankDied]:
        """Like `run`, but return each rank's result, exception or `RankDied`, then restart.

        A rank that has finished stays alive until all have, so its exit cannot rescue a peer.
        """
        try:
            outcomes = self._call(fn, args, kwargs, timeout, math.inf)
            if None in outcomes:
                raise self._failure(outcomes)
        finally:
            self.close()
        return [_unwrap(outcome) for outcome in outcomes]

    def close(self) -> None:
        """End the ranks. Using the pool again starts new ones."""
        if self._workers is not None:
            self._workers.close()
            self._workers = None
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None

    def __enter__(self) -> "RankPool":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="mfsdp-ranks-"))
        self._workers = Workers(range(self.world_size), "forkserver", _modules_to_preload())
        outcomes = self._workers.call(
            partial(join_group, self._folder, self.world_size, self._group_timeout),
            seconds=_SECONDS_TO_START,
            seconds_after_failure=_SECONDS_AFTER_FAILURE,
        )
        if not all(isinstance(outcome, Returned) for outcome in outcomes):
            raise self._failure(outcomes)

    def _call(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        timeout: float | None,
        seconds_after_failure: float,
    ) -> list[Outcome | None]:
        request = partial(call, Surroundings.current(), pickle.dumps((fn, args, kwargs)))
        if self._workers is None:
            self._start()
        assert self._workers is not None
        seconds = self._timeout if timeout is None else timeout
        return self._workers.call(
            request, seconds=seconds, seconds_after_failure=seconds_after_failure
        )

    def _stack(self, rank: int) -> str:
        assert self._workers is not None and self._folder is not None
        with contextlib.suppress(OSError):
            os.kill(self._workers.pids[rank], signal.SIGUSR1)
            time.sleep(0.2)
            return _distinct_stacks(stack_file(self._folder, rank).read_text())
        return ""

    def _failure(self, outcomes: list[Outcome | None]) -> RankError:
        reports = []
        # Ranks that are still running come last, since they are usually waiting for the cause.
        for index, outcome in sorted(enumerate(outcomes), key=lambda pair: pair[1] is None):
            if outcome is None:
                report = f"was still running at the time limit:\n{self._stack(index)}"
            elif isinstance(outcome, Raised):
                report = f"raised:\n{outcome.traceback}"
            elif isinstance(outcome, RankDied):
                report = f"died with exit code {outcome.exit_code}."
            else:
                report = "finished."
            reports.append(f"Rank {index} {report}")
        return RankError("\n".join(reports))


def _distinct_stacks(dump: str) -> str:
    """The main thread's first, and one for all the idle threads that wait in the same place."""
    threads = reversed(dump.strip().split("\n\n"))
    return "\n\n".join({each.partition("\n")[2]: each for each in threads}.values())


def _modules_to_preload() -> list[str]:
    """What the fork server imports once, so that ranks do not at every restart."""
    ours = [name for name in list(sys.modules) if name.startswith("mfsdp_") and "." not in name]
    return _PRELOADED + ours + ["pytest"] * ("pytest" in sys.modules)


def _unwrap(outcome: Outcome | None) -> Any:
    if isinstance(outcome, Returned):
        return outcome.value
    return outcome.error if isinstance(outcome, Raised) else outcome


_pools: dict[int, RankPool] = {}


def ranks(world_size: int) -> RankPool:
    """This process's pool of `world_size` ranks, reused between calls and closed at exit."""
    if world_size not in _pools:
        _pools[world_size] = RankPool(world_size)
        atexit.register(_pools[world_size].close)
    return _pools[world_size]
