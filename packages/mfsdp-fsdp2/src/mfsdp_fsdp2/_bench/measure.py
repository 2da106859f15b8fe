"""Runs the engines on one workload, taking turns so that a noisy machine slows all alike."""

import statistics
from contextlib import ExitStack
from dataclasses import dataclass, field

from tqdm import tqdm

from .engines import Engine
from .rank import Job, Rank
from .team import CAN_WEIGH, Team, start_team

# The first step creates optimizer state, and DDP rebuilds its buckets in the second.
WARM_UP_STEPS = 2


@dataclass
class Measurement:
    engine: Engine
    backend: str | None
    peak_bytes: int | None = None  # Over all ranks, less start-up.
    seconds: list[float] = field(default_factory=list)  # The slowest rank's, per timed step.
    losses: list[float] = field(default_factory=list)  # The mean over ranks, for every step.


def measure(jobs: list[Job], timed_steps: int) -> list[Measurement]:
    """Time each job's steps, and weigh its ranks during untimed steps before and after them."""
    # The last step is weighed because a heap can keep growing long after the warm-up.
    schedule = [False] * WARM_UP_STEPS + [True] * timed_steps + [False]
    with ExitStack() as cleanup:
        teams = [cleanup.enter_context(start_team(job)) for job in jobs]
        # Teams share pages with one another, so each one's share settles only now.
        start_up_bytes = [team.resident_bytes() for team in teams]
        measurements = [build(team) for team in teams]
        for timed in tqdm(schedule, jobs[0].workload.name, unit="round", leave=False, disable=None):
            for team, measurement in zip(teams, measurements, strict=True):
                take_step(team, measurement, timed)
    for team, measurement, start_up in zip(teams, measurements, start_up_bytes, strict=True):
        if is_weighed(team):
            measurement.peak_bytes = team.peak_bytes - start_up
    return measurements


def build(team: Team) -> Measurement:
    backend, *_ = team.ask(Rank.build, weigh=is_weighed(team))
    return Measurement(team.job.engine, backend)


def take_step(team: Team, measurement: Measurement, timed: bool) -> None:
    steps = team.ask(Rank.step, weigh=is_weighed(team) and not timed)
    if timed:
        measurement.seconds.append(max(step.seconds for step in steps))
    if team.job.engine.trains or not measurement.losses:
        measurement.losses.append(statistics.fmean(step.loss for step in steps))


def is_weighed(team: Team) -> bool:
    return CAN_WEIGH and team.job.engine.trains
