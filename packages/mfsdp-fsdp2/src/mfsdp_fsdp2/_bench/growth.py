"""`mfsdp-fsdp2 bench-growth`: how set-up and steps scale with depth, and with the world's size."""

import gc
import json
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial

import click
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from tqdm import tqdm

import mfsdp_fsdp2

from .. import _torch_compat as compat
from .engines import ENGINES
from .llama import outline_llama, shard_llama
from .rank import Job, Rank
from .report import describe_machine
from .team import RankError, start_team
from .workloads import WORKLOADS, Workload

DEEPER = 10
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


@dataclass(frozen=True)
class Sharding:
    engine: str
    parameters: int
    seconds: float  # In `fully_shard` alone.
    peak_mib: float  # Of the whole process, torch included.


def time_set_up(rank: Rank) -> float:
    gc.collect()
    start = time.perf_counter()
    rank.build()
    rank.step()
    return time.perf_counter() - start


def measure_depths(layers: int, repeats: int) -> list[Depth]:
    depths = (layers, DEEPER * layers)
    workloads = (replace(WORKLOADS["many-small"], layers=depth) for depth in depths)
    set_ups: list[list[float]] = [[], []]
    steps: list[list[float]] = [[], []]
    with ExitStack() as cleanup:
        jobs = (Job(ENGINES["mfsdp"], workload, None, 2) for workload in workloads)
        teams = [cleanup.enter_context(start_team(job)) for job in jobs]
        for _ in tqdm(range(repeats), "depth", unit="round", leave=False, disable=None):
            for team, seconds in zip(teams, set_ups, strict=True):
                seconds.append(max(team.ask(time_set_up)))
            for team, seconds in [*zip(teams, steps, strict=True)] * STEPS_PER_SET_UP:
                seconds.append(max(step.seconds for step in team.ask(Rank.step)))
    return [
        Depth(depth, 1000 * statistics.median(set_up), 1000 * statistics.median(step))
        for depth, set_up, step in zip(depths, set_ups, steps, strict=True)
    ]


def measure_sharding(engine: str, ranks: int) -> Sharding:
    """In a process that has done nothing else, so that its peak is this work's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(shard_as_first_rank, engine, ranks).result()


def shard_as_first_rank(engine: str, ranks: int) -> Sharding:
    compat.init_fake_process_group(ranks)
    shard = partial(SHARDERS[engine], mesh=init_device_mesh("cpu", (ranks,)))
    model = outline_llama(LLAMA_405B)
    start = time.perf_counter()
    shard_llama(model, shard)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_mib = peak / 2 ** (20 if sys.platform == "darwin" else 10)
    return Sharding(engine, sum(each.numel() for each in model.parameters()), seconds, peak_mib)


def format_tables(depths: list[Depth], shardings: list[Sharding], ranks: int) -> str:
    shallow, deep = depths
    line = "{:<8}{:>12}{:>12}".format
    return "\n".join(
        [
            "many-small under mfsdp, on 2 ranks",
            line("layers", "set-up ms", "step ms"),
            *(line(each.layers, f"{each.set_up_ms:.1f}", f"{each.step_ms:.1f}") for each in depths),
            line(
                "growth",
                f"{deep.set_up_ms / shallow.set_up_ms:.1f}",
                f"{deep.step_ms / shallow.step_ms:.1f}",
            ),
            f"\nSharding {shardings[0].parameters:,} meta parameters for {ranks:,} fake ranks",
            line("engine", "seconds", "peak MiB"),
            *(
                line(each.engine, f"{each.seconds:.2f}", f"{each.peak_mib:.0f}")
                for each in shardings
            ),
        ]
    )


@click.command("bench-growth")
@click.option("--layers", type=click.IntRange(min=1), default=24, help="The shallow model's depth.")
@click.option("--ranks", type=click.IntRange(min=1), default=1024, help="Fake ranks to shard for.")
@click.option("--repeats", type=click.IntRange(min=1), default=5, help="Set-ups at each depth.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def bench_growth(layers: int, ranks: int, repeats: int, as_json: bool) -> None:
    """Time a model beside one ten times as deep, then shard a 405B model for a fake cluster."""
    try:
        depths = measure_depths(layers, repeats)
    except RankError as error:
        raise click.ClickException(str(error)) from error
    shardings = [measure_sharding(engine, ranks) for engine in SHARDERS]
    if as_json:
        tables = {"depths": [*map(asdict, depths)], "shardings": [*map(asdict, shardings)]}
        click.echo(json.dumps({"machine": describe_machine(), "ranks": ranks, **tables}))
    else:
        click.echo(f"{describe_machine()}\n\n{format_tables(depths, shardings, ranks)}")
