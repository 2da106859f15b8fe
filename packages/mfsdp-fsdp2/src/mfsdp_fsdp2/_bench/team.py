"""The parent's side of one engine's ranks: starting them, and sending them requests.

Every engine gets fresh processes for every workload, so none inherits another's heap. On a CPU
they are forked from a server that has already imported torch, which makes that cheap. Under
torchrun each process is the parent of one rank of every team, and parents share their answers.
"""

import multiprocessing
import tempfile
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.context import ForkServerContext, SpawnContext
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

from mfsdp_comm._tools.bench.cluster import Cluster
from mfsdp_comm._tools.job import Job as Place

from .rank import Failure, Job, Rank, serve

Answer = TypeVar("Answer")


class RankError(RuntimeError):
    """A rank raised or died. `trace` is its traceback, if it left one."""

    def __init__(self, message: str, trace: str = "") -> None:
        super().__init__(message)
        self.trace = trace


class Team:
    """The ranks of one job. Between requests they sleep, and take no time from other teams."""

    def __init__(
        self,
        job: Job,
        cluster: Cluster,
        processes: dict[int, BaseProcess],
        pipes: dict[int, Connection],
    ) -> None:
        self.job = job
        self.cluster = cluster
        self.pids = [process.pid for process in processes.values() if process.pid]
        self._processes = processes
        self._pipes = pipes

    def ask(self, request: Callable[[Rank], Answer]) -> list[Answer]:
        """Run `request` on every rank, and return the answers by rank."""
        for pipe in self._pipes.values():
            with suppress(ConnectionError):  # Receiving will report the dead rank.
                pipe.send(request)
        answers: dict[int, Answer] = {}
        while waiting := [pipe for rank, pipe in self._pipes.items() if rank not in answers]:
            answers |= self._receive(wait(waiting))
        return self.cluster.gather([answers[rank] for rank in sorted(answers)])

    def _receive(self, ready: Container[object]) -> dict[int, Any]:
        """Read the ready pipes. A death is reported before the errors that it causes in peers."""
        team = f"{self.job.engine.name} on {self.job.workload.name}"
        answers = {}
        for rank, pipe in self._pipes.items():
            try:
                if pipe in ready:
                    answers[rank] = pipe.recv()
            except (EOFError, ConnectionError):
                process = self._processes[rank]
                process.join()
                message = f"Rank {rank} of {team} died with status {process.exitcode}."
                raise RankError(message) from None
        for rank, answer in answers.items():
            if isinstance(answer, Failure):
                raise RankError(f"Rank {rank} of {team} raised {answer.message}", answer.trace)
        return answers


def run_teams(
    jobs: list[Job], cluster: Cluster, drive: Callable[[list[Team]], list[Answer]]
) -> list[Answer]:
    """Start a team for each job, and collect `drive`'s result for each.

    On a CPU all are alive together, so that they can take turns and a noisy machine slows all
    alike. An accelerator's memory belongs to one team at a time.
    """
    results = []
    for together in [jobs] if cluster.device_type == "cpu" else [[job] for job in jobs]:
        with ExitStack() as cleanup:
            results += drive([cleanup.enter_context(_start(job, cluster)) for job in together])
    return results


def require_room(jobs: list[Job], cluster: Cluster, cure: str, optimizer_states: int = 2) -> None:
    """Refuse jobs that `run_teams` could not hold in memory."""
    sizes = [
        job.workload.estimate_bytes(cluster.size if job.engine.shards else 1, optimizer_states)
        for job in jobs
    ]
    if cluster.device_type == "cpu":
        cluster.require_room(jobs[0].workload.name, sum(sizes), f"Use --device cuda. {cure}")
    else:
        cluster.require_room(jobs[0].workload.name, max(sizes), cure)


@contextmanager
def _start(job: Job, cluster: Cluster) -> Iterator[Team]:
    context: ForkServerContext | SpawnContext
    if cluster.device_type == "cpu":
        context = multiprocessing.get_context("forkserver")
        # Optimizers import the compiler on first use, which takes as long as importing torch.
        context.set_forkserver_preload([serve.__module__, "torch._dynamo"])
    else:  # A child cannot use a GPU if anything that the server imported has looked for one.
        context = multiprocessing.get_context("spawn")
    processes: dict[int, BaseProcess] = {}
    pipes: dict[int, Connection] = {}
    group_name = f"team {cluster.unique_name()}"
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        for place in _places(cluster, folder):
            rank = Rank(job, place, group_name, has_fake_peers=cluster.is_fake)
            ours, theirs = context.Pipe()
            pipes[place.rank] = cleanup.enter_context(ours)
            with theirs:
                process = processes[place.rank] = context.Process(target=serve, args=(rank, theirs))
                process.start()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
        team = Team(job, cluster, processes, pipes)
        team.ask(Rank.start)
        yield team


def _places(cluster: Cluster, folder: Path) -> list[Place]:
    """The ranks that this process starts."""
    if cluster.job is not None:
        return [cluster.job]
    return [
        Place(rank, cluster.size, rank, "this host", cluster.device_type, folder / "store")
        for rank in range(1 if cluster.is_fake else cluster.size)
    ]
