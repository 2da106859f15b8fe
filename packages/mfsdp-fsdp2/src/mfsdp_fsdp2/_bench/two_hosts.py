"""Runs the engines with one rank on each of two hosts, over a link that is slow for them."""

import statistics
from dataclasses import dataclass, replace
from functools import partial

from mfsdp_comm.bench_support import Cluster, cable

from .engines import FLOOR
from .measure import Measurement, take_turns
from .rank import Job, Rank, combine
from .team import Team, run_teams
from .workloads import Workload

_CALIBRATION_STEPS = 5


@dataclass(frozen=True)
class Link:
    step_bytes: int  # What a step's gathers and reductions send each way.
    bytes_per_second: float | None  # None if there is no limit.

    def describe(self, floor_ms: float | None) -> str:
        """With the share that it came to, since a machine's speed drifts after the rate is set."""
        rate, sent = self.bytes_per_second, f"{self.step_bytes / 1e6:,.1f} MB each way"
        speed = "an unlimited link" if rate is None else f"a link of {rate / 1e6:,.1f} MB/s"
        text = f"two hosts on {speed}; a sharded step sends {sent}"
        if rate is None or floor_ms is None:
            return text
        return f"{text}, in {1000 * self.step_bytes / rate / floor_ms:.0%} of the floor's step"


def measure_on_two_hosts(
    jobs: list[Job], share: float, steps: int | None
) -> tuple[Link, list[Measurement]]:
    """On a link where a step's collectives take `share` of the floor's step; unlimited at 0."""
    # The hosts share their memory, where `auto` would choose shm and bypass the link.
    jobs = [
        replace(job, backend="torch" if job.engine.takes_backend else None, is_on_cable=True)
        for job in jobs
    ]
    return cable.call_with_hosts(partial(_measure, jobs, share, steps), "--two-hosts")


def _measure(jobs: list[Job], share: float, steps: int | None) -> tuple[Link, list[Measurement]]:
    cluster = Cluster("cpu", ranks=2)
    link = Link(step_bytes(jobs[0].workload), None)
    if share:
        [seconds] = run_teams([replace(jobs[0], engine=FLOOR)], cluster, _time_floor)
        rate = link.step_bytes / (share * seconds)
        cable.limit(rate)
        link = replace(link, bytes_per_second=rate)
    return link, run_teams(jobs, cluster, lambda teams: take_turns(cluster, steps, teams))


def step_bytes(workload: Workload) -> int:
    """Blocks are gathered twice and the root once. A collective sends half of its buffer."""
    gathered = (2 if workload.bf16 else 4) * (workload.root_numel + 2 * workload.blocks_numel)
    return (gathered + 4 * (workload.root_numel + workload.blocks_numel)) // 2


def _time_floor(teams: list[Team]) -> list[float]:
    [team] = teams
    team.ask(Rank.build)
    _, *steps = (combine(team.ask(Rank.step)) for _ in range(1 + _CALIBRATION_STEPS))
    return [statistics.median(step.seconds for step in steps)]
