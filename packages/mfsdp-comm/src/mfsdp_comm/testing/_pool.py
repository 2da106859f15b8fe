"""Real ranks for tests, started once and reused: importing torch costs seconds."""

import atexit
import contextlib
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

from mfsdp_comm.testing._rank import Raised, Returned, Surroundings, serve

T = TypeVar("T")

_PRELOADED = [
    "torch",
    "torch._dynamo",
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


@dataclass(frozen=True)
class RankDied:
    """Stands for the result of a rank whose process ended. A negative code is a signal."""

    exit_code: int | None


_Outcome = Returned | Raised | RankDied


@dataclass(frozen=True)
class _Rank:
    process: BaseProcess
    pipe: Connection
    stack_file: Path

    def receive(self) -> _Outcome:
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll():
                outcome: _Outcome = pickle.loads(self.pipe.recv_bytes())
                return outcome
        self.process.join(5)
        return RankDied(self.process.exitcode)

    def stack(self) -> str:
        assert self.process.pid is not None
        with contextlib.suppress(OSError):
            os.kill(self.process.pid, signal.SIGUSR1)
            time.sleep(0.2)
            return self.stack_file.read_text()
        return ""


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
        self._ranks: list[_Rank] = []
        self._folder: Path | None = None

    def run(
        self, fn: Callable[..., T], /, *args: Any, timeout: float | None = None, **kwargs: Any
    ) -> list[T]:
        """Call the module-level function `fn` on every rank and return its results by rank.

        Ranks see the caller's `sys.path`, environment and working directory.
        """
        try:
            outcomes = self._call(fn, args, kwargs, timeout, stop_on_failure=True)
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
            outcomes = self._call(fn, args, kwargs, timeout, stop_on_failure=False)
            if None in outcomes:
                raise self._failure(outcomes)
        finally:
            self.close()
        return [_unwrap(outcome) for outcome in outcomes]

    def close(self) -> None:
        """End the ranks. Using the pool again starts new ones."""
        for rank in self._ranks:
            rank.process.kill()
        for rank in self._ranks:
            rank.process.join()
            rank.process.close()
            rank.pipe.close()
        self._ranks = []
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None

    def __enter__(self) -> "RankPool":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_modules_to_preload())
        self._folder = Path(tempfile.mkdtemp(prefix="mfsdp-ranks-"))
        for rank in range(self.world_size):
            ours, theirs = context.Pipe()
            stack_file = self._folder / f"stack-{rank}"
            process = context.Process(
                target=serve,
                args=(theirs, rank, self.world_size, self._group_timeout, stack_file),
                daemon=True,
            )
            process.start()
            theirs.close()
            self._ranks.append(_Rank(process, ours, stack_file))
        outcomes = self._collect(_SECONDS_TO_START, stop_on_failure=True)
        if not all(isinstance(outcome, Returned) for outcome in outcomes):
            raise self._failure(outcomes)

    def _call(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        timeout: float | None,
        *,
        stop_on_failure: bool,
    ) -> list[_Outcome | None]:
        # The call is pickled apart: a rank can import `fn` only once it has our `sys.path`.
        request = pickle.dumps((Surroundings.current(), pickle.dumps((fn, args, kwargs))))
        if not self._ranks:
            self._start()
        for rank in self._ranks:
            with contextlib.suppress(OSError):  # A dead rank is reported with the outcomes.
                rank.pipe.send_bytes(request)
        seconds = self._timeout if timeout is None else timeout
        return self._collect(seconds, stop_on_failure=stop_on_failure)

    def _collect(self, seconds: float, *, stop_on_failure: bool) -> list[_Outcome | None]:
        """Each rank's outcome, or None for those still running when time is up."""
        outcomes: list[_Outcome | None] = [None] * self.world_size
        deadline = time.monotonic() + seconds
        running = dict(enumerate(self._ranks))
        while running and time.monotonic() < deadline:
            # A rank's forked children keep its pipe open, so its death has to be polled for.
            wait([rank.pipe for rank in running.values()], timeout=0.1)
            for index, rank in list(running.items()):
                if rank.pipe.poll() or not rank.process.is_alive():
                    outcomes[index] = running.pop(index).receive()
                    if stop_on_failure and not isinstance(outcomes[index], Returned):
                        deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_FAILURE)
        return outcomes

    def _failure(self, outcomes: list[_Outcome | None]) -> RankError:
        reports = []
        for index, outcome in enumerate(outcomes):
            if outcome is None:
                report = f"was still running at the time limit:\n{self._ranks[index].stack()}"
            elif isinstance(outcome, Raised):
                report = f"raised:\n{outcome.traceback}"
            elif isinstance(outcome, RankDied):
                report = f"died with exit code {outcome.exit_code}."
            else:
                report = "finished."
            reports.append(f"Rank {index} {report}")
        return RankError("\n".join(reports))


def _modules_to_preload() -> list[str]:
    """What the fork server imports once, so that ranks do not at every restart."""
    ours = [name for name in list(sys.modules) if name.startswith("mfsdp_") and "." not in name]
    return _PRELOADED + ours + ["pytest"] * ("pytest" in sys.modules)


def _unwrap(outcome: _Outcome | None) -> Any:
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
