"""The parent's side of one engine's ranks: starting them, and sending them requests.

Every engine gets fresh processes for every workload, so none inherits another's heap. On a CPU
they are forked from a server that has already imported torch, which makes that cheap. Under
torchrun each process is the parent of one rank of every team, and parents share their answers.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from mfsdp_comm.bench_support import Cluster, Raised, RankDied, Returned, Workers
from mfsdp_comm.bench_support import Job as Place

from .. import _compat as compat
from .rank import Job, Rank

Answer = TypeVar("Answer")

_SECONDS_AFTER_FAILURE = 1.0


class RankError(RuntimeError):
    """A rank raised or died. `trace` is its traceback, if it left one."""

    def __init__(self, message: str, trace: str = "") -> None:
        super().__init__(message)
        self.trace = trace


class Team:
    """The ranks of one job. Between requests they sleep, and take no time from other teams."""

    def __init__(self, job: Job, cluster: Cluster, workers: Workers[Rank]) -> None:
        self.job = job
        self.cluster = cluster
        self.pids = workers.pids
        self._workers = workers

    def ask(self, request: Callable[[Rank], Answer]) -> list[Answer]:
        """Run `request` on every rank, and return the answers by rank."""
        outcomes = self._workers.call(request, seconds_after_failure=_SECONDS_AFTER_FAILURE)
        team = f"{self.job.engine.name} on {self.job.workload.name}"
        first = self.cluster.job.rank if self.cluster.job else 0
        # A death is reported before the errors that it causes in peers.
        for rank, outcome in enumerate(outcomes, first):
            if isinstance(outcome, RankDied):
                raise RankError(f"Rank {rank} of {team} died with status {outcome.exit_code}.")
        for rank, outcome in enumerate(outcomes, first):
            if isinstance(outcome, Raised):
                error = f"{type(outcome.error).__name__}: {outcome.error}"
                raise RankError(f"Rank {rank} of {team} raised {error}", outcome.traceback)
        return self.cluster.gather([each.value for each in outcomes if isinstance(each, Returned)])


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
    group_name = f"team {cluster.unique_name()}"
    # Optimizers import the compiler on first use, which takes as long as importing torch.
    preload = [Rank.__module__, compat.COMPILER_MODULE]
    # A child cannot use a GPU if anything that a fork server imported has looked for one.
    forks = cluster.device_type == "cpu"
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            Rank(job, place, group_name, has_fake_peers=cluster.is_fake)
            for place in _places(cluster, Path(folder))
        ]
        with Workers(ranks, "forkserver" if forks else "spawn", preload) as workers:
            team = Team(job, cluster, workers)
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
