"""The options and output of `mfsdp-fsdp2 bench`."""

import json
import math
from dataclasses import asdict, replace

import click
from mfsdp_comm.bench_support import Cluster, options

from . import flags, zero3
from .engines import ENGINES, FLOOR, MFSDP, STOCK, ZERO3, Engine
from .measure import FEWEST_STEPS, SECONDS_PER_WORKLOAD, STEPS_ON_AN_ACCELERATOR, measure
from .rank import Job
from .report import Comparison, compare, format_table, headline, setting
from .team import RankError, require_room
from .two_hosts import Link, measure_on_two_hosts
from .workloads import SMALL_WORKLOADS, WORKLOADS, Workload

CURE = "Use more devices, imitate them with --fake-ranks 8, or lower --layers or --tokens."
NO_DEEPSPEED = "DeepSpeed is not installed. Run `pip install deepspeed`, or `./nox -s bench`."


@click.command()
@flags.workloads_option(WORKLOADS)
@click.option(
    "--engine",
    "engine_names",
    type=click.Choice(list(ENGINES)),
    multiple=True,
    help="Run only this engine. May be repeated.",
)
@click.option(
    "--backend",
    "backends",
    metavar="NAME",
    multiple=True,
    help="Backend for mfsdp and attach. Repeat it to compare backends.",
)
@options.cpu_or_device_option
@options.ranks_option
@click.option(
    "--fake-ranks",
    type=click.IntRange(min=1),
    help="Run as the first of this many ranks, on one device and with no communication.",
)
@click.option(
    "--two-hosts",
    "link_share",
    metavar="SHARE",
    type=click.FloatRange(0, 100),
    help="Put two CPU ranks in network namespaces, on the torch backend. Their link is so slow "
    "that a step's gathers and reductions take this share of the floor's step, such as 0.7; "
    "0 leaves it unlimited.",
)
@click.option(
    "--steps",
    type=click.IntRange(min=FEWEST_STEPS),
    help=f"Steps to time, instead of as many as fit in {SECONDS_PER_WORKLOAD} s per workload, "
    f"or {STEPS_ON_AN_ACCELERATOR} on an accelerator.",
)
@flags.layers_option
@click.option("--tokens", type=click.IntRange(min=1), help="Change the tokens per rank and step.")
@flags.json_option
@click.option("--traceback", "with_trace", is_flag=True, help="Show where a failing rank raised.")
def bench(
    workload_names: tuple[str, ...],
    engine_names: tuple[str, ...],
    backends: tuple[str, ...],
    device_type: str,
    ranks: int | None,
    fake_ranks: int | None,
    link_share: float | None,
    steps: int | None,
    layers: int | None,
    tokens: int | None,
    as_json: bool,
    with_trace: bool,
) -> None:
    """Time training steps under mfsdp, DDP and stock FSDP2, on this host or under torchrun.

    The floor is the same work with no communication, and attach is stock FSDP2 on our backend.
    zero3 is DeepSpeed's ZeRO-3, which runs on CPUs if DeepSpeed is installed.
    Speed-up is over stock FSDP2. Exits with status 1 if losses disagree or a rank fails.
    """
    cluster = Cluster(device_type, ranks, fake_ranks)
    if link_share is not None:
        check_two_hosts(link_share, cluster, backends)
    plans = {}
    for usual in [WORKLOADS[name] for name in workload_names] or SMALL_WORKLOADS:
        workload = replace(
            usual, layers=layers or usual.layers, tokens=tokens or usual.tokens, device=device_type
        )
        engines = choose_engines(workload, engine_names, cluster)
        plans[workload] = plan_jobs(workload, engines, backends)
        require_room(plans[workload], cluster, CURE)
    could_compare = not engine_names and any(zero3.is_comparable(each, cluster) for each in plans)
    if could_compare and not zero3.is_installed(cluster):
        cluster.echo(f"zero3 is left out: {NO_DEEPSPEED}", err=True)
    if not as_json:
        cluster.echo(headline(cluster))
    comparisons = []
    links: dict[str, Link] = {}
    for workload, jobs in plans.items():
        try:
            if link_share is None:
                measurements = measure(jobs, cluster, steps)
            else:
                links[workload.name], measurements = measure_on_two_hosts(jobs, link_share, steps)
        except RankError as error:
            trace = f"\n{error.trace}" if with_trace else ""
            raise click.ClickException(f"{error}{trace}") from error
        comparisons.append(compare(workload, measurements, cluster.is_fake))
        if not as_json:
            cluster.echo(f"\n{format_table(comparisons[-1])}")
            if links:
                times = {row.engine: row.step_ms for row in comparisons[-1].engines}
                cluster.echo(links[workload.name].describe(times.get(FLOOR.name)))
    if as_json:
        workloads = [asdict(comparison) for comparison in comparisons]
        for entry, link in zip(workloads, links.values(), strict=False):
            entry["link"] = asdict(link)
        cluster.echo(
            json.dumps(setting(cluster) | {"fake": cluster.is_fake, "workloads": workloads})
        )
    if cluster.is_first:  # If another failed first, torchrun would end this one before it printed.
        conclude(comparisons, cluster)


def check_two_hosts(share: float, cluster: Cluster, backends: tuple[str, ...]) -> None:
    if math.isnan(share):
        raise click.UsageError("--two-hosts takes a share of the floor's step, such as 0.7.")
    is_plain = cluster.job is None and not cluster.is_fake and not backends
    if not is_plain or (cluster.device_type, cluster.size) != ("cpu", 2):
        raise click.UsageError(
            "--two-hosts starts two CPU ranks on the torch backend. Use no torchrun, and leave "
            "out --device, --ranks, --fake-ranks and --backend."
        )


def choose_engines(workload: Workload, names: tuple[str, ...], cluster: Cluster) -> list[Engine]:
    """The named engines, or else the usual ones that can run here."""
    if not names:
        if workload.bf16:
            return [STOCK, MFSDP]
        with_zero3 = zero3.is_comparable(workload, cluster) and zero3.is_installed(cluster)
        return [engine for engine in ENGINES.values() if engine is not ZERO3 or with_zero3]
    if ZERO3.name in names and not zero3.is_comparable(workload, cluster):
        raise click.UsageError(
            "zero3 is set up only for fp32 workloads on real CPU ranks. Leave out --engine zero3, "
            "or else --device, --fake-ranks and --workload llama-8b."
        )
    if ZERO3.name in names and not zero3.is_installed(cluster):
        raise click.UsageError(f"zero3 cannot run: {NO_DEEPSPEED}")
    engines = [engine for name, engine in ENGINES.items() if name in names]
    for engine in engines:
        if workload.bf16 and not engine.shards:
            raise click.UsageError(
                f"{workload.name} computes in bf16 from fp32 shards, and {engine.name} has no "
                "shards. Use --engine fsdp2, attach or mfsdp."
            )
    return engines


def plan_jobs(workload: Workload, engines: list[Engine], backends: tuple[str, ...]) -> list[Job]:
    """Each engine that takes a backend runs once on each."""
    if backends and not any(engine.takes_backend for engine in engines):
        raise click.UsageError("None of these engines takes a --backend. Add --engine mfsdp.")
    return [
        Job(engine, workload, backend)
        for engine in engines
        for backend in (dict.fromkeys(backends) if backends and engine.takes_backend else [None])
    ]


def conclude(comparisons: list[Comparison], cluster: Cluster) -> None:
    if found := [text for comparison in comparisons for text in comparison.disagreements]:
        raise click.ClickException("\n".join(["The engines' losses disagree.", *found]))
    if cluster.is_fake:
        click.echo("\nLosses were not compared: with fake ranks they mean nothing.", err=True)
    elif sum(ENGINES[row.engine].trains for row in comparisons[0].engines) < 2:
        click.echo("\nLosses were not compared: that takes two engines that train.", err=True)
    else:
        click.echo("\nThe engines' losses agree at every step.", err=True)
