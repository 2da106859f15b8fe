"""`mfsdp-fsdp2 bench-growth`: how set-up and steps scale with depth, and with the world's size."""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

import click
import torch
from mfsdp_comm.bench_support import Cluster, Raised, Returned, Workers, meters, options
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from tqdm import tqdm

import mfsdp_fsdp2

from .coordination import format_coordination, measure_coordination
from .engines import MFSDP, STOCK
from .llama import outline_llama, shard_llama
from .rank import Job, Rank, Step, combine, join_fake_group
from .report import describe_machine, setting
from .team import RankError, Team, require_room, run_teams
from .workloads import LLAMA_8B, WORKLOADS, Workload

# Each workload's shallow depth, and how many times deeper the other model is.
DEPTHS = {"many-small": (24, 10), LLAMA_8B.name: (4, 8)}
STEPS_PER_SET_UP = 3
LLAMA_405B = Workload(
    "Llama 405B",
    hidden=16384,
    ffn=53248,
    layers=126,
    vocabulary=128256,
    tokens=1,
    queries_per_key=16,
)
SHARDERS: dict[str, Callable[..., object]] = {
    "fsdp2": fsdp.fully_shard,
    "mfsdp": mfsdp_fsdp2.fully_shard,
}


@dataclass(frozen=True)
class Depth:
    """Medians of the slowest rank's times."""

    layers: int
    set_up_ms: float  # Building, sharding, initializing and the first step.
    step_ms: float
    device_memory: meters.DeviceMemory | None = None  # The fullest rank's, over the steps.


@dataclass(frozen=True)
class Sharding:
    engine: str
    parameters: int
    seconds: float  # In `fully_shard` alone.
    peak_mib: float  # Of the whole process, torch included.


def time_set_up(rank: Rank) -> float:
    rank.drop_model()
    rank.forget_memory()
    start = time.perf_counter()
    rank.build()
    rank.step()
    return time.perf_counter() - start


def measure_depths(repeats: int, teams: list[Team]) -> list[Depth]:
    cluster = teams[0].cluster
    if cluster.device_type != "cpu":  # The first set-up also loads kernels and connects ranks.
        for team in teams:
            team.ask(time_set_up)
    set_ups: list[list[float]] = [[] for _ in teams]
    steps: list[list[Step]] = [[] for _ in teams]
    silent = None if cluster.is_first else True
    for _ in tqdm(range(repeats), "depth", unit="round", leave=False, disable=silent):
        for team, seconds in zip(teams, set_ups, strict=True):
            seconds.append(max(team.ask(time_set_up)))
            team.ask(Rank.forget_memory)
        for team, history in [*zip(teams, steps, strict=True)] * STEPS_PER_SET_UP:
            history.append(combine(team.ask(Rank.step)))
    return [
        Depth(
            team.job.workload.layers,
            set_up_ms=1000 * statistics.median(seconds),
            step_ms=1000 * statistics.median(step.seconds for step in history),
            device_memory=meters.highest(step.memory for step in history),
        )
        for team, seconds, history in zip(teams, set_ups, steps, strict=True)
    ]


def measure_sharding(engine: str, ranks: int, device_type: str) -> Sharding:
    """In a process that has done nothing else, so that its peak is this work's."""
    with Workers([engine], "spawn") as process:
        (outcome,) = process.call(
            partial(shard_as_first_rank, ranks=ranks, device_type=device_type)
        )
    if not isinstance(outcome, Returned):
        cause = outcome.traceback if isinstance(outcome, Raised) else outcome
        raise click.ClickException(f"Sharding with {engine} for {ranks} fake ranks failed: {cause}")
    sharding: Sharding = outcome.value
    return sharding


def shard_as_first_rank(engine: str, ranks: int, device_type: str) -> Sharding:
    join_fake_group(torch.device(device_type, 0), ranks)
    shard = partial(SHARDERS[engine], mesh=init_device_mesh(device_type, (ranks,)))
    model = outline_llama(LLAMA_405B)
    start = time.perf_counter()
    shard_llama(model, shard)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_mib = peak / 2 ** (20 if sys.platform == "darwin" else 10)
    return Sharding(engine, sum(each.numel() for each in model.parameters()), seconds, peak_mib)


def format_depths(title: str, depths: Sequence[Depth]) -> str:
    shallow, deep = depths
    line = "{:<8}{:>12.1f}{:>12.1f}".format
    rows = [
        (line(each.layers, each.set_up_ms, each.step_ms), each.device_memory) for each in depths
    ]
    table = meters.with_memory(f"{'layers':<8}{'set-up ms':>12}{'step ms':>12}", rows)
    growth = line("growth", deep.set_up_ms / shallow.set_up_ms, deep.step_ms / shallow.step_ms)
    return "\n".join([title, *table, growth])


def format_shardings(shardings: list[Sharding], ranks: int) -> str:
    line = "{:<8}{:>12}{:>12}".format
    return "\n".join(
        [
            f"Sharding {shardings[0].parameters:,} meta parameters for {ranks:,} fake ranks",
            line("engine", "seconds", "peak MiB"),
            *(
                line(each.engine, f"{each.seconds:.2f}", f"{each.peak_mib:.0f}")
                for each in shardings
            ),
        ]
    )


@click.command("bench-growth")
@click.option(
    "--workload",
    "name",
    type=click.Choice(list(DEPTHS)),
    default="many-small",
    help="The model to deepen.",
)
@options.cpu_or_device_option
@click.option(
    "--layers",
    type=click.IntRange(min=1),
    show_default="24, or 4 for llama-8b",
    help="The shallow model's depth.",
)
@click.option("--ranks", type=click.IntRange(min=1), default=1024, help="Fake ranks to shard for.")
@click.option(
    "--real-ranks",
    type=click.IntRange(min=2),
    multiple=True,
    default=(8, 32),
    help="CPU ranks to count writes and descriptors on. May be repeated.",
)
@click.option("--repeats", type=click.IntRange(min=1), default=5, help="Set-ups at each depth.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def bench_growth(
    name: str,
    device_type: str,
    layers: int | None,
    ranks: int,
    real_ranks: tuple[int, ...],
    repeats: int,
    as_json: bool,
) -> None:
    """Time a model beside a much deeper one, then shard a 405B model for a fake cluster.

    The two train on torchrun's ranks, or else on each GPU of this host or on two CPU ranks. Last,
    it counts what coordination costs a rank in small and large worlds of real processes.
    """
    cluster = Cluster(device_type, None)
    usual_layers, deeper = DEPTHS[name]
    layers = layers or usual_layers
    workloads = [
        replace(WORKLOADS[name], layers=depth, device=device_type)
        for depth in (layers, deeper * layers)
    ]
    depths = {}
    for engine in (MFSDP, STOCK):
        jobs = [Job(engine, workload, None) for workload in workloads]
        require_room(jobs, cluster, "Use more devices, or lower --layers.")
        try:
            depths[engine.name] = run_teams(jobs, cluster, partial(measure_depths, repeats))
        except RankError as error:
            raise click.ClickException(str(error)) from error
    if not cluster.is_first:
        return
    shardings = [measure_sharding(engine, ranks, device_type) for engine in SHARDERS]
    coordination = [measure_coordination(size) for size in real_ranks]
    if as_json:
        report = setting(cluster) | {
            "ranks": ranks,
            "training_ranks": cluster.size,
            "workload": name,
            "depths": [*map(asdict, depths[MFSDP.name])],
            "fsdp2_depths": [*map(asdict, depths[STOCK.name])],
            "shardings": [*map(asdict, shardings)],
            "coordination": [asdict(each) for each in coordination if each],
        }
        click.echo(json.dumps(report))
    else:
        tables = [
            format_depths(f"{name} under {engine}, on {cluster.size} ranks", theirs)
            for engine, theirs in depths.items()
        ]
        parts = [describe_machine(cluster), *tables, format_shardings(shardings, ranks)]
        click.echo("\n\n".join([*parts, format_coordination(coordination)]))
