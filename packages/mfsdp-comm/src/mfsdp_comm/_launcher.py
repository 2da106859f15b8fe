"""Starts the processes of tests, benchmarks and checks, calls functions in them, and ends them."""

import contextlib
import math
import multiprocessing
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Generic, Literal, NoReturn, TypeVar

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_SECONDS_TO_DIE = 10.0

State = TypeVar("State")
StartMethod = Literal["fork", "forkserver", "spawn"]


@dataclass(frozen=True)
class Returned:
    value: Any


@dataclass(frozen=True)
class Raised:
    error: BaseException
    traceback: str


@dataclass(frozen=True)
class RankDied:
    """Stands for the result of a rank whose process ended. A negative code is a signal."""

    exit_code: int | None


Outcome = Returned | Raised | RankDied


class Workers(Generic[State]):
    """One process for each of `states`, which sleeps between calls and ends with its parent.

    A fork server imports the modules in `preload` once, so that its processes need not.
    """

    def __init__(
        self, states: Sequence[State], method: StartMethod, preload: Sequence[str] = ()
    ) -> None:
        context: Any = multiprocessing.get_context(method)
        if method == "forkserver":
            context.set_forkserver_preload(list(preload))
        self._workers: list[_Worker] = []
        try:
            for state in states:
                ours, theirs = context.Pipe()
                with theirs:
                    process = context.Process(target=_serve, args=(state, theirs), daemon=True)
                    process.start()
                self._workers.append(_Worker(process, ours))
        except BaseException:
            self.close()
            raise

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers if worker.process.pid]

    def call(
        self,
        function: Callable[[State], object],
        *,
        seconds: float = math.inf,
        seconds_after_failure: float = math.inf,
        then_exit: bool = False,
    ) -> list[Outcome | None]:
        """Call `function` on each worker's state. None stands for one that ran out of time.

        Once a worker has failed its peers probably wait for it, so they get less time. With
        `then_exit` a worker ends as soon as it has answered, which its peers can notice.
        """
        request = pickle.dumps((pickle.dumps(function), then_exit))
        for worker in self._workers:
            with contextlib.suppress(OSError):  # A dead worker is reported with the outcomes.
                worker.pipe.send_bytes(request)
        outcomes: list[Outcome | None] = [None] * len(self._workers)
        running, deadline = dict(enumerate(self._workers)), time.monotonic() + seconds
        while running and time.monotonic() < deadline:
            # A worker's forked children keep its pipe open, so its death has to be polled for.
            wait([worker.pipe for worker in running.values()], timeout=0.1)
            for index, worker in list(running.items()):
                if worker.pipe.poll() or not worker.process.is_alive():
                    outcomes[index] = running.pop(index).receive()
                    if not isinstance(outcomes[index], Returned):
                        deadline = min(deadline, time.monotonic() + seconds_after_failure)
        return outcomes

    def close(self) -> None:
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.join(_SECONDS_TO_DIE)  # One that is stuck in a driver never ends.
            if not worker.process.is_alive():
                worker.process.close()
            worker.pipe.close()

    def __enter__(self) -> "Workers[State]":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@dataclass(frozen=True)
class _Worker:
    process: BaseProcess
    pipe: Connection

    def receive(self) -> Outcome:
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll():
                outcome: Outcome = pickle.loads(self.pipe.recv_bytes())
                return outcome
        self.process.join(_SECONDS_TO_DIE)
        return RankDied(self.process.exitcode)


def exit_at_once(status: int) -> NoReturn:
    """Skips the interpreter's clean-up, which waits for ever on a collective that failed."""
    _flush()
    os._exit(status)


def _serve(state: object, pipe: Connection) -> NoReturn:
    # A daemon may not have children, and ranks start data loaders and probes.
    multiprocessing.current_process().daemon = False
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    is_last = False
    with contextlib.suppress(EOFError, ConnectionError):
        while not is_last:
            function, is_last = pickle.loads(pipe.recv_bytes())
            pipe.send_bytes(_outcome(function, state))
    exit_at_once(0)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _outcome(function: bytes, state: object) -> bytes:
    # Plain pickle copies tensors; the pipe's own pickler would put them in shared memory.
    try:
        return pickle.dumps(Returned(pickle.loads(function)(state)))
    except BaseException as error:
        return pickle.dumps(Raised(_portable(error), traceback.format_exc()))
    finally:
        _flush()


def _portable(error: BaseException) -> BaseException:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
