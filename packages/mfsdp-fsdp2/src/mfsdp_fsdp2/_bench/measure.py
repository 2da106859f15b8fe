"""Runs the engines on one workload."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from mfsdp_comm.bench_support import Cluster, meters
from tqdm import tqdm

from . import memory
from .engines import Engine
from .rank import Job, Rank, combine
from .team import Team, run_teams

SECONDS_PER_WORKLOAD = 60
FEWEST_STEPS = 2
STEPS_ON_AN_ACCELERATOR = 10


@dataclass(frozen=True)
class Measurement:
    engine: Engine
    backend: str | None = None
    peak_bytes: int | None = None  # On a CPU: over all ranks, less start-up.
    seconds: list[float] = field(default_factory=list)  # The slowest rank's, per timed step.
    losses: list[float] = field(default_factory=list)  # The mean over ranks, for every step.
    device_memory: meters.DeviceMemory | None = None  # The fullest rank's, over the timed steps.


def measure(jobs: list[Job], cluster: Cluster, steps: int | None) -> list[Measurement]:
    """Run jobs that share a workload."""
    if cluster.device_type != "cpu":
        steps = steps or STEPS_ON_AN_ACCELERATOR
    return run_teams(jobs, cluster, partial(take_turns, cluster, steps))


def take_turns(cluster: Cluster, steps: int | None, teams: list[Team]) -> list[Measurement]:
    # Teams share pages with one another, so start-up memory settles only once all are up.
    recorders = [Recorder(team) for team in teams]
    for recorder in recorders:
        recorder.build()
        recorder.warm_up()
    rounds = range(steps) if steps else agreed(rounds_within(SECONDS_PER_WORKLOAD), cluster)
    name, silent = teams[0].job.workload.name, None if cluster.is_first else True
    for _ in tqdm(rounds, name, unit="round", leave=False, disable=silent):
        for recorder in recorders:
            recorder.step(timed=True)
    return [recorder.measurement for recorder in recorders]


def agreed(rounds: Iterator[int], cluster: Cluster) -> Iterator[None]:
    """Under torchrun each process has its own clock. All stop when the first runs out."""
    while all(cluster.gather([next(rounds, None) is not None])):
        yield


def rounds_within(seconds: float) -> Iterator[int]:
    """Count while time remains, so that a fast machine takes more samples than a slow one."""
    deadline = time.monotonic() + seconds
    done = 0
    while done < FEWEST_STEPS or time.monotonic() < deadline:
        yield done
        done += 1


class Recorder:
    """Drives one team, and fills in its measurement."""

    def __init__(self, team: Team) -> None:
        self.measurement = Measurement(team.job.engine)
        self._team = team
        self._start_up_bytes: int | None = None
        self._on_cpu = team.cluster.device_type == "cpu"
        if self._on_cpu and memory.IS_MEASURABLE and team.job.engine.trains:
            self._take_peak_bytes()  # Forget the peak of starting.
            self._start_up_bytes = self._take_peak_bytes()

    def build(self) -> None:
        self.measurement = replace(self.measurement, backend=self._team.ask(Rank.build)[0])
        self._weigh()

    def warm_up(self) -> None:
        self.step(timed=False)  # It creates the optimizer's state.
        if not self._on_cpu:
            # The first step of full length picks kernels, and fills the allocator's cache.
            self._team.ask(Rank.forget_memory)
            self.step(timed=False)

    def step(self, *, timed: bool) -> None:
        step = combine(self._team.ask(Rank.step))
        self._weigh()
        measurement = self.measurement
        if timed:
            measurement.seconds.append(step.seconds)
            fullest = meters.highest([measurement.device_memory, step.memory])
            self.measurement = replace(measurement, device_memory=fullest)
        if measurement.engine.trains or not measurement.losses:
            measurement.losses.append(step.loss)

    def _weigh(self) -> None:
        if self._start_up_bytes is not None:
            peak = self._take_peak_bytes() - self._start_up_bytes
            peak = max(peak, self.measurement.peak_bytes or 0)
            self.measurement = replace(self.measurement, peak_bytes=peak)

    def _take_peak_bytes(self) -> int:
        return sum(self._team.cluster.gather([memory.take_peak_bytes(self._team.pids)]))
