"""`mfsdp-fsdp2 bench-muon`: the optimizer step alone, beside torch's Muon under stock FSDP2."""

import json
import math
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial

import click
import torch
from mfsdp_comm.bench_support import Cluster, meters, options
from mfsdp_layout import Placement, RowAtomic, TensorAtomic
from torch import nn
from tqdm import tqdm

import mfsdp_fsdp2

from . import flags
from .engines import Engine, Trainer, sharding_options, stock_sharder
from .llama import build_llama
from .rank import Job, Rank, Step, combine
from .report import headline, loss_tolerance, setting
from .team import RankError, Team, require_room, run_teams
from .workloads import LLAMA_8B, Workload

# Stock FSDP2 rounds each rank's partial products to bf16, so its updates differ slightly.
LOSS_TOLERANCE = 2e-3
CURE = "Use more devices, or lower --layers."

# They are narrow because a CPU without bf16 instructions orthogonalizes slowly.
small = partial(Workload, vocabulary=512, tokens=64, learning_rate=0.02)
SMALL_WORKLOADS = (
    small("many-small", hidden=64, ffn=176, layers=8),
    small("few-large", hidden=256, ffn=688, layers=2),
)
WORKLOADS = {
    workload.name: workload
    # Few tokens, so that reserved memory is the optimizer's and not the activations'.
    for workload in (*SMALL_WORKLOADS, replace(LLAMA_8B, tokens=512, learning_rate=2e-4))
}


@dataclass(frozen=True)
class Result:
    engine: str
    step_ms: float  # The median, of the slowest rank.
    speedup_over_fsdp2: float
    steps_ms: list[float]
    losses: list[float]
    device_memory: meters.DeviceMemory | None  # The fullest rank's, during the optimizer's steps.


def build_stock(workload: Workload, _backend: str | None) -> Trainer:
    return build_trainer(workload, stock_sharder(workload), torch.optim.Muon)


def build_ours(placement: Placement, workload: Workload, _backend: str | None) -> Trainer:
    shard = partial(mfsdp_fsdp2.fully_shard, placement=placement, **sharding_options(workload))
    return build_trainer(workload, shard, mfsdp_fsdp2.optim.Muon)


def build_trainer(
    workload: Workload, shard: Callable[[nn.Module], object], muon: type[torch.optim.Muon]
) -> Trainer:
    model = build_llama(workload, shard)
    matrices = [each for each in model.blocks.parameters() if each.ndim == 2]
    return Trainer(model, muon(matrices, lr=workload.learning_rate), backend=None)


ENGINES = [
    Engine("fsdp2", build_stock),
    Engine("mfsdp RowAtomic", partial(build_ours, RowAtomic())),
    Engine("mfsdp TensorAtomic", partial(build_ours, TensorAtomic())),
]


def time_optimizer(rank: Rank) -> Step:
    """Train on the same batch each time: the loss then shows at once whether updates are right."""
    trainer = rank.trainer
    loss: torch.Tensor = trainer.model(rank.job.workload.batch(1, rank.place.rank))
    loss.backward()

    def update() -> torch.Tensor:
        trainer.optimizer.step()
        return loss

    step = rank.measure(update)
    trainer.model.zero_grad()
    return step


def take_turns(steps: int, teams: list[Team]) -> list[list[Step]]:
    """Each team's steps, with the ranks' figures combined."""
    for team in teams:
        team.ask(Rank.build)
        team.ask(Rank.forget_memory)
    histories: list[list[Step]] = [[] for _ in teams]
    name, silent = teams[0].job.workload.name, None if teams[0].cluster.is_first else True
    for _ in tqdm(range(steps), name, leave=False, disable=silent):
        for team, history in zip(teams, histories, strict=True):
            history.append(combine(team.ask(time_optimizer)))
    return histories


def measure(jobs: list[Job], cluster: Cluster, steps: int) -> list[Result]:
    """The first step creates state, and is not timed."""
    histories = run_teams(jobs, cluster, partial(take_turns, 1 + steps))
    times = [[1000 * step.seconds for step in history[1:]] for history in histories]
    return [
        Result(
            job.engine.name,
            step_ms=statistics.median(steps_ms),
            speedup_over_fsdp2=statistics.median(times[0]) / statistics.median(steps_ms),
            steps_ms=steps_ms,
            losses=[step.loss for step in history],
            device_memory=meters.highest(step.memory for step in history[1:]),
        )
        for job, history, steps_ms in zip(jobs, histories, times, strict=True)
    ]


def format_table(workload: Workload, results: list[Result]) -> str:
    title = (
        f"{workload.name}: {workload.layers} layers of width {workload.hidden}, "
        f"median of {len(results[0].steps_ms)} optimizer steps"
    )
    line = "{:<20}{:>9.1f}{:>10.2f}{:>11.4f}".format
    header = f"{'engine':<20}{'step ms':>9}{'speed-up':>10}{'last loss':>11}"
    rows = [
        (
            line(each.engine, each.step_ms, each.speedup_over_fsdp2, each.losses[-1]),
            each.device_memory,
        )
        for each in results
    ]
    return "\n".join([title, *meters.with_memory(header, rows)])


def check_losses(workload: Workload, results: list[Result]) -> None:
    stock, *others = results
    tolerance = max(LOSS_TOLERANCE, loss_tolerance(workload))
    for each in others:
        for step, (loss, expected) in enumerate(zip(each.losses, stock.losses, strict=True), 1):
            if not math.isclose(loss, expected, rel_tol=tolerance):
                raise click.ClickException(
                    f"The engines' losses disagree. {workload.name}: {each.engine} has loss "
                    f"{loss:.6f} at step {step}, but {stock.engine} has {expected:.6f}."
                )


@click.command("bench-muon")
@flags.workloads_option(WORKLOADS)
@options.cpu_or_device_option
@options.ranks_option
@click.option("--steps", type=click.IntRange(min=1), default=3, help="Steps to time.")
@flags.layers_option
@flags.json_option
def bench_muon(
    workload_names: tuple[str, ...],
    device_type: str,
    ranks: int | None,
    steps: int,
    layers: int | None,
    as_json: bool,
) -> None:
    """Time mfsdp's Muon step beside torch's under stock FSDP2, on this host or under torchrun.

    Exits with status 1 if the engines' losses disagree or a rank fails.
    """
    cluster = Cluster(device_type, ranks)
    plans = {}
    for usual in [WORKLOADS[name] for name in workload_names] or SMALL_WORKLOADS:
        workload = replace(usual, layers=layers or usual.layers, device=device_type)
        plans[workload] = [Job(engine, workload, None) for engine in ENGINES]
        require_room(plans[workload], cluster, CURE, optimizer_states=1)
    if not as_json:
        cluster.echo(headline(cluster))
    reports = []
    for workload, jobs in plans.items():
        try:
            results = measure(jobs, cluster, steps)
        except RankError as error:
            raise click.ClickException(str(error)) from error
        if not as_json:
            cluster.echo(f"\n{format_table(workload, results)}")
        check_losses(workload, results)
        reports.append({"workload": asdict(workload), "engines": list(map(asdict, results))})
    if as_json:
        cluster.echo(json.dumps(setting(cluster) | {"workloads": reports}))
