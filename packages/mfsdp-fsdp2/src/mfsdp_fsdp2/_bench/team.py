"""The parent's side of one engine's ranks: starting them, and sending them requests.

Every engine gets fresh processes for every workload, so none inherits another's heap. They are
forked from a server that has already imported torch, which makes that cheap.
"""

import multiprocessing
import tempfile
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

from .rank import Failure, Job, Rank, serve

Answer = TypeVar("Answer")


class RankError(RuntimeError):
    """A rank raised or died. `trace` is its traceback, if it left one."""

    def __init__(self, message: str, trace: str = "") -> None:
        super().__init__(message)
        self.trace = trace


class Team:
    """The ranks of one job. Between requests they sleep, and take no time from other teams."""

    def __init__(self, job: Job, processes: list[BaseProcess], pipes: list[Connection]) -> None:
        self.job = job
        self.pids = [process.pid for process in processes if process.pid]
        self._processes = processes
        self._pipes = pipes

    def ask(self, request: Callable[[Rank], Answer]) -> list[Answer]:
        """Run `request` on every rank, and return the answers by rank."""
        for pipe in self._pipes:
            with suppress(ConnectionError):  # Receiving will report the dead rank.
                pipe.send(request)
        answers: dict[int, Answer] = {}
        while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in answers]:
            answers |= self._receive(wait(waiting))
        return [answers[rank] for rank in sorted(answers)]

    def _receive(self, ready: Container[object]) -> dict[int, Any]:
        """Read the ready pipes. A death is reported before the errors that it causes in peers."""
        team = f"{self.job.engine.name} on {self.job.workload.name}"
        answers = {}
        for rank, (pipe, process) in enumerate(zip(self._pipes, self._processes, strict=True)):
            try:
                if pipe in ready:
                    answers[rank] = pipe.recv()
            except (EOFError, ConnectionError):
                process.join()
                message = f"Rank {rank} of {team} died with status {process.exitcode}."
                raise RankError(message) from None
        for rank, answer in answers.items():
            if isinstance(answer, Failure):
                raise RankError(f"Rank {rank} of {team} raised {answer.message}", answer.trace)
        return answers


@contextmanager
def start_team(job: Job) -> Iterator[Team]:
    context = multiprocessing.get_context("forkserver")
    # Optimizers import the compiler on first use, which takes as long as importing torch.
    context.set_forkserver_preload([serve.__module__, "torch._dynamo"])
    processes: list[BaseProcess] = []
    pipes: list[Connection] = []
    with ExitStack() as cleanup:
        store_path = str(Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "store"))
        for rank in range(job.ranks):
            ours, theirs = context.Pipe()
            pipes.append(cleanup.enter_context(ours))
            with theirs:
                process = context.Process(target=serve, args=(Rank(job, rank, store_path), theirs))
                process.start()
            processes.append(process)
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
        team = Team(job, processes, pipes)
        team.ask(Rank.start)
        yield team
