"""The options of `mfsdp-comm preflight`, and the order of its checks."""

import contextlib
import json
import sys
from collections import Counter
from dataclasses import asdict, dataclass, replace

import click
import torch.distributed as dist

from mfsdp_comm._selection import default_name
from mfsdp_comm._tools import options
from mfsdp_comm._tools.job import Job, device_count, launch
from mfsdp_comm._tools.preflight.board import Board
from mfsdp_comm._tools.preflight.hints import hints_of
from mfsdp_comm._tools.preflight.node import MUST_MATCH, inspect_node
from mfsdp_comm._tools.preflight.probe import ACROSS, SHARDS, WITHIN, Groups, Probe
from mfsdp_comm._tools.preflight.report import Problem, Report, format_report

_SETUP = "versions, devices, interfaces and environment"
_SILENT = Problem(
    "No report came within the time limit.", "See that node's own output, or raise --timeout."
)


@click.command()
@options.backend_option
@options.device_option
@options.ranks_option
@click.option("--hsdp", is_flag=True, help="Use the backend inside nodes only, and torch between.")
@click.option(
    "--shard-ranks",
    type=click.IntRange(min=1),
    help="Use the backend only in shard groups of this many ranks, and torch elsewhere.",
)
@click.option(
    "--shard-stride",
    type=click.IntRange(min=1),
    show_default="1",
    help="The distance between a shard group's ranks, such as the tensor-parallel size.",
)
@click.option(
    "--size",
    type=options.size,
    show_default="32M, or what the backend's path for large layers needs",
    help="The largest buffer to try.",
)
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
    shard_ranks: int | None,
    shard_stride: int | None,
    size: int | None,
    seconds: float,
    as_json: bool,
) -> None:
    """Check that a backend works, on this host or on every node of a torchrun job.

    Compares the nodes, then runs bit-exact collectives within each node and across nodes. Every
    node prints the whole report. Exits with status 1 if any check fails.
    """
    if shard_ranks and hsdp:
        raise click.UsageError("--shard-ranks says where the backend runs. Leave out --hsdp.")
    if shard_stride and not shard_ranks:
        raise click.UsageError("--shard-stride needs --shard-ranks.")
    shards = Shards(shard_ranks, shard_stride or 1) if shard_ranks else None
    checks = Preflight(backend or default_name(), hsdp, shards, size, seconds, as_json)
    sys.exit(launch(checks.run, ranks, device_type))


@dataclass(frozen=True)
class Shards:
    """The middle dimension of a mesh of shape (replicas, ranks, stride)."""

    ranks: int
    stride: int

    def __str__(self) -> str:
        return f"--shard-ranks {self.ranks} --shard-stride {self.stride}"

    def groups(self, world_size: int) -> Groups:
        span = self.ranks * self.stride
        return [
            list(range(start + offset, start + span, self.stride))
            for start in range(0, world_size, span)
            for offset in range(self.stride)
        ]

    def place(self, job: Job, ranks_on_node: int) -> Job:
        """A rank that sees only its own group's GPUs takes the one at its place in that group."""
        sees_all = device_count(job.device_type) >= ranks_on_node
        return job if sees_all else replace(job, device_stride=self.stride)

    def problems(self, world_size: int) -> list[Problem]:
        if world_size % (self.ranks * self.stride) == 0:
            return []
        cause = f"The job's {world_size} ranks do not divide into groups of {self}."
        return [Problem(cause, "Start as many ranks as training will have.")]


@dataclass(frozen=True)
class Preflight:
    backend: str
    hsdp: bool
    shards: Shards | None
    nbytes: int | None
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
        if report.failures:
            return
        if self.shards and job.device_type != "cpu":
            job = self.shards.place(job, len(report.nodes[job.node]))
        for probe in self._probes(job, report.nodes):
            if not report.failures:
                _run(probe, job, board, report)

    def _probes(self, job: Job, nodes: dict[str, list[int]]) -> list[Probe]:
        backend = "torch" if self.shards else self.backend
        within = Probe(WITHIN, backend, nodes[job.node], self.nbytes, self.seconds)
        across = replace(within, name=ACROSS, ranks=list(range(job.world_size)))
        if len(nodes) == 1:
            probes = [within]
        elif self.hsdp:
            # Within a node it ran as a job of its own, and may yet refuse to serve part of one.
            inside = (backend, list(nodes.values()))
            probes = [within, replace(across, backend="torch", also_open=inside)]
        else:
            probes = [replace(within, unset=hints_of(backend).between_nodes), across]
        if self.shards:
            groups = self.shards.groups(job.world_size)
            probes.append(replace(across, name=SHARDS, backend=self.backend, groups=groups))
        return probes

    def _compare_nodes(self, job: Job, board: Board, report: Report) -> None:
        facts, problems = inspect_node(job, self.backend, in_groups=self.shards is not None)
        problems += self.shards.problems(job.world_size) if self.shards else []
        given = (self.nbytes and f"--size {self.nbytes}", self.hsdp and "--hsdp", self.shards)
        chosen = " ".join(map(str, filter(None, given))) or "none"
        facts = {"backend": self.backend, "device": job.device_type, "options": chosen, **facts}
        note = [job.node, facts if job.local_rank == 0 else None, problems]
        notes = board.share("nodes", note)
        # Nodes print the same report even if they were asked for different things.
        report.backend, report.device = (notes[0][1][name] for name in ("backend", "device"))
        report.nodes = {}
        for rank, (node, *_) in notes.items():
            report.nodes.setdefault(node, []).append(rank)
        report.compare(
            {
                node: facts | {"ranks": str(len(report.nodes[node]))}
                for node, facts, *_ in notes.values()
                if facts is not None
            }
        )
        _record(report, job, _SETUP, {rank: note[-1] for rank, note in notes.items()})
        must_match = [f"{report.backend}: {name}" for name in hints_of(report.backend).must_match]
        _fail_mismatches(report, [*MUST_MATCH, *must_match])
        if not report.failures:
            report.passed.append(_SETUP)


def _run(probe: Probe, job: Job, board: Board, report: Report) -> None:
    check, notes = f"collectives {probe.name}", board.share(probe.name, probe.run(job))
    _record(report, job, check, {rank: note[1] for rank, note in notes.items()})
    scopes = report.nodes if probe.name == WITHIN else {"all nodes": probe.ranks}
    failed = {rank for failure in report.failures for rank in failure.ranks}
    for scope, members in scopes.items():
        if failed.isdisjoint(members):
            report.passed.append(f"{check}, on {notes[members[0]][0]}: {scope}")


def _record(report: Report, job: Job, check: str, problems: dict[int, list[list[str]]]) -> None:
    for rank in range(job.world_size):
        for problem in problems.get(rank, [_SILENT]):
            report.fail(rank, check, Problem(*problem))


def _fail_mismatches(report: Report, names: list[str]) -> None:
    """Blame the nodes that depart from the most common value."""
    for name in names:
        values = report.differences.get(name, {})
        for usual, _ in Counter(values.values()).most_common(1):
            for node in (node for node, value in values.items() if value != usual):
                cause = f"Its {name} is {values[node]}, where others have {usual}."
                cure = "Use the same software, firmware, command and variables on every node."
                for rank in report.nodes[node]:
                    report.fail(rank, _SETUP, Problem(cause, cure))
