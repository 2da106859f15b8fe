"""Runs the engines with one rank on each of two hosts, over a link that is slow for the workload.

A process that has threads cannot enter a user namespace, so a new one does the measuring.
"""

import pickle
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import click
from mfsdp_comm.bench_support import Cluster

from . import cable
from .engines import FLOOR
from .measure import Measurement, take_turns
from .rank import Job, Rank, combine
from .team import RankError, Team, run_teams
from .workloads import Workload

_CALIBRATION_STEPS = 5
_CURE = "--two-hosts needs Linux with user namespaces, iproute2 and the kernel's tbf queue."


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
    if missing := [tool for tool in cable.TOOLS if not shutil.which(tool)]:
        raise click.ClickException(f"Cannot find {', '.join(missing)}. {_CURE}")
    # The hosts share their memory, where `auto` would choose shm and bypass the link.
    jobs = [
        replace(job, backend="torch" if job.engine.takes_backend else None, is_on_cable=True)
        for job in jobs
    ]
    with tempfile.TemporaryDirectory() as folder:
        request, answer = Path(folder, "request"), Path(folder, "answer")
        request.write_bytes(pickle.dumps((jobs, share, steps)))
        program = f"from {__name__} import serve; serve({folder!r})"
        status = subprocess.call([*cable.ISOLATED, sys.executable, "-c", program])
        if status:
            raise click.ClickException(f"The hosts' process ended with status {status}. {_CURE}")
        outcome: tuple[Link, list[Measurement]] | Exception = pickle.loads(answer.read_bytes())
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def serve(folder: str) -> None:
    jobs, share, steps = pickle.loads(Path(folder, "request").read_bytes())
    cluster = Cluster("cpu", ranks=2)
    outcome: tuple[Link, list[Measurement]] | Exception
    try:
        cable.lay()
        link = Link(step_bytes(jobs[0].workload), None)
        if share:
            [seconds] = run_teams([replace(jobs[0], engine=FLOOR)], cluster, _time_floor)
            rate = link.step_bytes / (share * seconds)
            cable.limit(rate)
            link = replace(link, bytes_per_second=rate)
        outcome = link, run_teams(jobs, cluster, lambda teams: take_turns(cluster, steps, teams))
    except RankError as error:
        outcome = error
    except OSError as error:
        outcome = click.ClickException(f"{error}. {_CURE}")
    except KeyboardInterrupt:  # The command got it too, and reports it.
        sys.exit(1)
    Path(folder, "answer").write_bytes(pickle.dumps(outcome))


def step_bytes(workload: Workload) -> int:
    """Blocks are gathered twice and the root once. A collective sends half of its buffer."""
    gathered = (2 if workload.bf16 else 4) * (workload.root_numel + 2 * workload.blocks_numel)
    return (gathered + 4 * (workload.root_numel + workload.blocks_numel)) // 2


def _time_floor(teams: list[Team]) -> list[float]:
    [team] = teams
    team.ask(Rank.build)
    _, *steps = (combine(team.ask(Rank.step)) for _ in range(1 + _CALIBRATION_STEPS))
    return [statistics.median(step.seconds for step in steps)]
