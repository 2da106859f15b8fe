"""`mfsdp-fsdp2 bench-muon`: the optimizer step alone, beside torch's Muon under stock FSDP2."""

import json
import math
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial

import click
import torch
import torch.distributed as dist
from mfsdp_layout import Placement, RowAtomic, TensorAtomic
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from tqdm import tqdm

import mfsdp_fsdp2

from .engines import Engine, Trainer
from .llama import build_llama
from .rank import Job, Rank, Step
from .report import describe_machine
from .team import RankError, start_team
from .workloads import Workload

# Stock FSDP2 rounds each rank's partial products to bf16, so its updates differ slightly.
LOSS_TOLERANCE = 2e-3

# They are narrow because a CPU without bf16 instructions orthogonalizes slowly.
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("many-small", hidden=64, ffn=176, layers=8, vocabulary=512, tokens=64),
        Workload("few-large", hidden=256, ffn=688, layers=2, vocabulary=512, tokens=64),
    )
}


@dataclass(frozen=True)
class Result:
    engine: str
    step_ms: float  # The median, of the slowest rank.
    speedup_over_fsdp2: float
    steps_ms: list[float]
    losses: list[float]


def build_stock(workload: Workload, _backend: str | None) -> Trainer:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    def shard(module: nn.Module) -> None:
        # Gloo cannot average.
        fsdp.fully_shard(module, mesh=mesh).set_force_sum_reduction_for_comms(True)

    return build_trainer(workload, shard, torch.optim.Muon)


def build_ours(placement: Placement, workload: Workload, _backend: str | None) -> Trainer:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    shard = partial(mfsdp_fsdp2.fully_shard, mesh=mesh, placement=placement)
    return build_trainer(workload, shard, mfsdp_fsdp2.optim.Muon)


def build_trainer(
    workload: Workload, shard: Callable[[nn.Module], object], muon: type[torch.optim.Muon]
) -> Trainer:
    model = build_llama(workload, shard)
    matrices = [each for each in model.blocks.parameters() if each.ndim == 2]
    return Trainer(model, muon(matrices, lr=0.02), backend=None)


ENGINES = [
    Engine("fsdp2", build_stock),
    Engine("mfsdp RowAtomic", partial(build_ours, RowAtomic())),
    Engine("mfsdp TensorAtomic", partial(build_ours, TensorAtomic())),
]


def time_optimizer(workload: Workload, rank: Rank) -> Step:
    """Train on the same batch each time: the loss then shows at once whether updates are right."""
    trainer = rank._trainer
    loss = trainer.model(workload.batch(1, dist.get_rank()))
    loss.backward()
    dist.barrier()
    start = time.perf_counter()
    trainer.optimizer.step()
    seconds = time.perf_counter() - start
    trainer.model.zero_grad()
    return Step(seconds, loss.item())


def measure(workload: Workload, ranks: int, steps: int) -> list[Result]:
    """Engines take turns. The first step creates state, and is not timed."""
    times: list[list[float]] = [[] for _ in ENGINES]
    losses: list[list[float]] = [[] for _ in ENGINES]
    with ExitStack() as cleanup:
        jobs = [Job(engine, workload, None, ranks) for engine in ENGINES]
        teams = [cleanup.enter_context(start_team(job)) for job in jobs]
        for team in teams:
            team.ask(Rank.build)
        for _ in tqdm(range(1 + steps), workload.name, leave=False, disable=None):
            for index, team in enumerate(teams):
                answers = team.ask(partial(time_optimizer, workload))
                times[index].append(1000 * max(step.seconds for step in answers))
                losses[index].append(statistics.fmean(step.loss for step in answers))
    medians = [statistics.median(each[1:]) for each in times]
    return [
        Result(engine.name, median, medians[0] / median, their_times[1:], their_losses)
        for engine, median, their_times, their_losses in zip(
            ENGINES, medians, times, losses, strict=True
        )
    ]


def format_table(workload: Workload, results: list[Result]) -> str:
    title = (
        f"{workload.name}: {workload.layers} layers of width {workload.hidden}, "
        f"median of {len(results[0].steps_ms)} optimizer steps"
    )
    line = "{:<20}{:>9}{:>10}{:>11}".format
    rows = [
        line(
            each.engine,
            f"{each.step_ms:.1f}",
            f"{each.speedup_over_fsdp2:.2f}",
            f"{each.losses[-1]:.4f}",
        )
        for each in results
    ]
    return "\n".join([title, line("engine", "step ms", "speed-up", "last loss"), *rows])


def check_losses(workload: Workload, results: list[Result]) -> None:
    stock, *others = results
    for each in others:
        for step, (loss, expected) in enumerate(zip(each.losses, stock.losses, strict=True), 1):
            if not math.isclose(loss, expected, rel_tol=LOSS_TOLERANCE):
                raise click.ClickException(
                    f"The engines' losses disagree. {workload.name}: {each.engine} has loss "
                    f"{loss:.6f} at step {step}, but {stock.engine} has {expected:.6f}."
                )


@click.command("bench-muon")
@click.option(
    "--workload",
    "names",
    type=click.Choice(list(WORKLOADS)),
    multiple=True,
    help="Run only this workload. May be repeated.",
)
@click.option("--ranks", type=click.IntRange(min=1), default=2, help="Processes per engine.")
@click.option("--steps", type=click.IntRange(min=1), default=3, help="Steps to time.")
@click.option("--layers", type=click.IntRange(min=1), help="Change every workload's depth.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every step's figures.")
def bench_muon(
    names: tuple[str, ...], ranks: int, steps: int, layers: int | None, as_json: bool
) -> None:
    """Time mfsdp's Muon step beside torch's under stock FSDP2, on this machine's CPU.

    Exits with status 1 if the engines' losses disagree or a rank fails.
    """
    machine = describe_machine()
    if not as_json:
        click.echo(f"{machine}; {ranks} ranks of one thread")
    reports = []
    for name in dict.fromkeys(names or WORKLOADS):
        usual = WORKLOADS[name]
        workload = replace(usual, layers=layers or usual.layers)
        try:
            results = measure(workload, ranks, steps)
        except RankError as error:
            raise click.ClickException(str(error)) from error
        if not as_json:
            click.echo(f"\n{format_table(workload, results)}")
        check_losses(workload, results)
        reports.append({"workload": asdict(workload), "engines": list(map(asdict, results))})
    if as_json:
        click.echo(json.dumps({"machine": machine, "ranks": ranks, "workloads": reports}))
