"""The options and output of `mfsdp-fsdp2 bench`."""

import json
from dataclasses import asdict, replace

import click

from .engines import ENGINES, Engine
from .measure import FEWEST_STEPS, SECONDS_PER_WORKLOAD, measure
from .rank import Job
from .report import Comparison, compare, describe_machine, format_table
from .team import RankError
from .workloads import WORKLOADS


@click.command()
@click.option(
    "--workload",
    "workload_names",
    type=click.Choice(list(WORKLOADS)),
    multiple=True,
    help="Run only this workload. May be repeated.",
)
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
@click.option("--ranks", type=click.IntRange(min=1), default=2, help="Processes per engine.")
@click.option(
    "--steps",
    type=click.IntRange(min=FEWEST_STEPS),
    help=f"Steps to time, instead of as many as fit in {SECONDS_PER_WORKLOAD} s per workload.",
)
@click.option("--layers", type=click.IntRange(min=1), help="Change every workload's depth.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every step's figures.")
@click.option("--traceback", "with_trace", is_flag=True, help="Show where a failing rank raised.")
def bench(
    workload_names: tuple[str, ...],
    engine_names: tuple[str, ...],
    backends: tuple[str, ...],
    ranks: int,
    steps: int | None,
    layers: int | None,
    as_json: bool,
    with_trace: bool,
) -> None:
    """Time training steps under mfsdp, DDP and stock FSDP2, on this machine's CPU.

    The floor is the same work with no communication, and attach is stock FSDP2 on our backend.
    Speed-up is over stock FSDP2 on gloo. Exits with status 1 if losses disagree or a rank fails.
    """
    entrants = choose_entrants(engine_names, backends)
    machine = describe_machine()
    if not as_json:
        click.echo(f"{machine}; {ranks} ranks of one thread")
    comparisons = []
    for name in dict.fromkeys(workload_names or WORKLOADS):
        workload = replace(WORKLOADS[name], layers=layers or WORKLOADS[name].layers)
        jobs = [Job(engine, workload, backend, ranks) for engine, backend in entrants]
        try:
            measurements = measure(jobs, steps)
        except RankError as error:
            trace = f"\n{error.trace}" if with_trace else ""
            raise click.ClickException(f"{error}{trace}") from error
        comparisons.append(compare(workload, measurements))
        if not as_json:
            click.echo(f"\n{format_table(comparisons[-1])}")
    if as_json:
        workloads = [asdict(comparison) for comparison in comparisons]
        click.echo(json.dumps({"machine": machine, "ranks": ranks, "workloads": workloads}))
    conclude(comparisons, [engine for engine, _ in entrants])


def choose_entrants(
    names: tuple[str, ...], backends: tuple[str, ...]
) -> list[tuple[Engine, str | None]]:
    """Each engine that takes a backend runs once on each."""
    engines = [engine for name, engine in ENGINES.items() if name in names or not names]
    if backends and not any(engine.takes_backend for engine in engines):
        raise click.UsageError("None of these engines takes a --backend. Add --engine mfsdp.")
    return [
        (engine, backend)
        for engine in engines
        for backend in (dict.fromkeys(backends) if backends and engine.takes_backend else [None])
    ]


def conclude(comparisons: list[Comparison], engines: list[Engine]) -> None:
    if found := [text for comparison in comparisons for text in comparison.disagreements]:
        raise click.ClickException("\n".join(["The engines' losses disagree.", *found]))
    if sum(engine.trains for engine in engines) < 2:
        click.echo("\nLosses were not compared: that takes two engines that train.", err=True)
    else:
        click.echo("\nThe engines' losses agree at every step.", err=True)
