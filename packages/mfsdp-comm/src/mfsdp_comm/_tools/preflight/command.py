"""The options of `mfsdp-comm preflight`, and the order of its checks."""

import contextlib
import json
import sys
from collections import Counter
from dataclasses import asdict, dataclass

import click
import torch.distributed as dist

from mfsdp_comm._selection import default_name
from mfsdp_comm._tools import options
from mfsdp_comm._tools.job import Job, launch
from mfsdp_comm._tools.preflight.board import Board
from mfsdp_comm._tools.preflight.probe import ACROSS, WITHIN, Probe
from mfsdp_comm._tools.preflight.report import Problem, Report, format_report
from mfsdp_comm._tools.preflight.survey import MUST_MATCH, survey

_SETUP = "versions, devices, interfaces and environment"
_SILENT = Problem(
    "No report came within the time limit.", "See that node's own output, or raise --timeout."
)


@click.command()
@options.backend_option
@options.device_option
@options.ranks_option
@click.option("--hsdp", is_flag=True, help="Use the backend inside nodes only, and torch between.")
@click.option("--size", type=options.size, default="32M", help="The largest buffer to try.")
@click.option(
    "--timeout",
    "seconds",
    type=click.FloatRange(min=0, min_open=True),
    default=120,
    help="Seconds for each check.",
)
@options.json_option
def preflight(
    backend: str | None,
    device_type: str,
    ranks: int | None,
    hsdp: bool,
    size: int,
    seconds: float,
    as_json: bool,
) -> None:
    """Check that a backend works, on this host or on every node of a torchrun job.

    Compares the nodes, then runs bit-exact collectives within each node and across nodes. Every
    node prints the whole report. Exits with status 1 if any check fails.
    """
    checks = Preflight(backend or default_name(), hsdp, size, seconds, as_json)
    sys.exit(launch(checks.run, ranks, device_type))


@dataclass(frozen=True)
class Preflight:
    backend: str
    hsdp: bool
    nbytes: int
    seconds: float
    as_json: bool

    def run(self, job: Job) -> int:
        report = Report(self.backend, job.device_type, nodes={job.node: [job.rank]})
        board = Board(job, self.seconds)
        try:
            self._check(job, board, report)
        except dist.DistError as error:
            cause = f"Lost touch with the first rank or its store: {error}"
            report.fail(job.rank, "reporting", Problem(cause, "See the output of node 0."))
        if job.local_rank == 0:
            as_data = {"ok": not report.failures, **asdict(report)}
            click.echo(json.dumps(as_data) if self.as_json else format_report(report))
        with contextlib.suppress(dist.DistError):  # The store has gone if all have printed.
            board.leave()
        return int(bool(report.failures))

    def _check(self, job: Job, board: Board, report: Report) -> None:
        """Each check runs only if the earlier ones passed everywhere."""
        self._compare_nodes(job, board, report)
        if not report.failures:
            self._probe(job, board, report, WITHIN, self.backend, report.nodes[job.node])
        if not report.failures and len(report.nodes) > 1:
            between = "torch" if self.hsdp else self.backend
            self._probe(job, board, report, ACROSS, between, list(range(job.world_size)))

    def _compare_nodes(self, job: Job, board: Board, report: Report) -> None:
        facts, problems = survey(job, self.backend)
        chosen = f"--size {self.nbytes}{' --hsdp' * self.hsdp}"
        facts = {"backend": self.backend, "device": job.device_type, "options": chosen, **facts}
        notes = board.share("survey", [job.node, facts if job.local_rank == 0 else None, problems])
        # Nodes print the same report even if they were asked for different things.
        report.backend, report.device = (notes[0][1][name] for name in ("backend", "device"))
        report.nodes = {}
        for rank, (node, _, _) in notes.items():
            report.nodes.setdefault(node, []).append(rank)
        report.compare(
            {
                node: facts | {"ranks": str(len(report.nodes[node]))}
                for node, facts, _ in notes.values()
                if facts is not None
            }
        )
        _record(report, job, _SETUP, {rank: note[-1] for rank, note in notes.items()})
        _fail_mismatches(report)
        if not report.failures:
            report.passed.append(_SETUP)

    def _probe(
        self, job: Job, board: Board, report: Report, name: str, backend: str, ranks: list[int]
    ) -> None:
        notes = board.share(name, Probe(name, backend, ranks, self.nbytes, self.seconds).run(job))
        _record(report, job, f"collectives {name}", {rank: note[1] for rank, note in notes.items()})
        scopes = {"all nodes": ranks} if name == ACROSS else report.nodes
        failed = {rank for failure in report.failures for rank in failure.ranks}
        for scope, members in scopes.items():
            if failed.isdisjoint(members):
                report.passed.append(f"collectives {name}, on {notes[members[0]][0]}: {scope}")


def _record(report: Report, job: Job, check: str, problems: dict[int, list[list[str]]]) -> None:
    for rank in range(job.world_size):
        for problem in problems.get(rank, [_SILENT]):
            report.fail(rank, check, Problem(*problem))


def _fail_mismatches(report: Report) -> None:
    """Blame the nodes that depart from the most common value."""
    for name in MUST_MATCH:
        values = report.differences.get(name, {})
        for usual, _ in Counter(values.values()).most_common(1):
            for node in (node for node, value in values.items() if value != usual):
                cause = f"Its {name} is {values[node]}, where others have {usual}."
                cure = "Use the same software, command and variables on every node."
                for rank in report.nodes[node]:
                    report.fail(rank, _SETUP, Problem(cause, cure))
