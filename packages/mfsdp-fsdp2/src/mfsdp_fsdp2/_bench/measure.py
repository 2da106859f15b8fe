"""Runs the engines on one workload, taking turns so that a noisy machine slows all alike."""

import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

from tqdm import tqdm

from . import memory
from .engines import Engine
from .rank import Job, Rank
from .team import Team, start_team

SECONDS_PER_WORKLOAD = 60
FEWEST_STEPS = 2


@dataclass
class Measurement:
    engine: Engine
    backend: str | None = None
    peak_bytes: int | None = None  # Over all ranks, less start-up.
    seconds: list[float] = field(default_factory=list)  # The slowest rank's, per timed step.
    losses: list[float] = field(default_factory=list)  # The mean over ranks, for every step.


def measure(jobs: list[Job], steps: int | None) -> list[Measurement]:
    """Run jobs that share a workload. The first step creates optimizer state, and is not timed."""
    with ExitStack() as cleanup:
        teams = [cleanup.enter_context(start_team(job)) for job in jobs]
        # Teams share pages with one another, so start-up memory settles only once all are up.
        recorders = [Recorder(team) for team in teams]
        for recorder in recorders:
            recorder.build()
            recorder.step(timed=False)
        rounds = range(steps) if steps else rounds_within(SECONDS_PER_WORKLOAD)
        for _ in tqdm(rounds, jobs[0].workload.name, unit="round", leave=False, disable=None):
            for recorder in recorders:
                recorder.step(timed=True)
    return [recorder.measurement for recorder in recorders]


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
        if memory.IS_MEASURABLE and team.job.engine.trains:
            memory.take_peak_bytes(team.pids)  # Forget the peak of starting.
            self._start_up_bytes = memory.take_peak_bytes(team.pids)

    def build(self) -> None:
        self.measurement.backend = self._team.ask(Rank.build)[0]
        self._weigh()

    def step(self, *, timed: bool) -> None:
        steps = self._team.ask(Rank.step)
        self._weigh()
        if timed:
            self.measurement.seconds.append(max(step.seconds for step in steps))
        if self.measurement.engine.trains or not self.measurement.losses:
            self.measurement.losses.append(statistics.fmean(step.loss for step in steps))

    def _weigh(self) -> None:
        if self._start_up_bytes is not None:
            peak = memory.take_peak_bytes(self._team.pids) - self._start_up_bytes
            self.measurement.peak_bytes = max(peak, self.measurement.peak_bytes or 0)
