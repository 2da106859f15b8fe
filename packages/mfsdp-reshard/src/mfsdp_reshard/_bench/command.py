"""The options and output of `mfsdp-reshard bench`."""

import importlib.util
import json
import os
import platform
from typing import NamedTuple

import click
import torch
from mfsdp_comm.testing import RankError, RankPool

from . import tensors

_TIME_LIMIT_SECONDS = 1800


class Case(NamedTuple):
    title: str
    number: int
    size: int
    """The side of each matrix, or for TorchRec the rows of each table."""
    moved_tables: int = 0


CASES = {
    "large": Case("256 MiB in 32 tensors", 32, 1448),
    "small": Case("65 MiB in 2,000 tensors", 2000, 92),
    "torchrec-16": Case("TorchRec, 16 of 32 tables of 8 MiB", 32, 32768, 16),
    "torchrec-2": Case("TorchRec, 2 of 32 tables of 8 MiB", 32, 32768, 2),
}


@click.command()
@click.option(
    "--case", "names", type=click.Choice(list(CASES)), multiple=True, help="Run only this."
)
@click.option("--repeats", type=click.IntRange(min=1), default=15, help="Slow rivals get a fifth.")
@click.option("--shrink", type=click.IntRange(1, 32), default=1, help="Divide the rows by this.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def bench(names: tuple[str, ...], repeats: int, shrink: int, as_json: bool) -> None:
    """Time changes of layout beside a raw exchange, DTensor and TorchRec, on two CPU ranks.

    Figures are medians of the slower rank. Exits with status 1 if a result is wrong.
    """
    cases = {name: CASES[name] for name in names or CASES}
    if any(case.moved_tables for case in cases.values()) and not importlib.util.find_spec(
        "torchrec"
    ):
        if names:
            raise click.UsageError("TorchRec is not installed. Install it, or pick another --case.")
        click.echo("TorchRec is not installed, so its cases are left out.", err=True)
        cases = {name: case for name, case in cases.items() if not case.moved_tables}
    machine = f"{platform.machine()}, {os.cpu_count()} cores, torch {torch.__version__}"
    if not as_json:
        click.echo(f"{machine}; 2 ranks of one thread")
    results = {}
    # TorchRec's own reshard hangs unless ranks hash strings alike.
    os.environ.update(PYTHONHASHSEED="0", LOCAL_WORLD_SIZE="2")
    for name, case in cases.items():
        try:
            with RankPool(2, timeout=_TIME_LIMIT_SECONDS) as pool:
                results[name] = pool.run(_measure, case, shrink, repeats)[0]
        except RankError as error:
            raise click.ClickException(str(error)) from None
        if not as_json:
            title = case.title + (f", shrunk by {shrink}" if shrink > 1 else "")
            click.echo(_table(title, results[name]))
    if as_json:
        click.echo(json.dumps({"machine": machine, "shrink": shrink, "milliseconds": results}))


def _measure(case: Case, shrink: int, repeats: int) -> dict[str, float]:
    if not case.moved_tables:
        return tensors.measure(case.number, case.size // shrink // 2 * 2, repeats)
    from . import tables

    return tables.measure(case.number, case.size // shrink, case.moved_tables, repeats)


def _table(title: str, milliseconds: dict[str, float]) -> str:
    ours, base = next(iter(milliseconds.items()))
    lines = [f"\n{title}", f"  {'':20}{'ms':>9}  over {ours}"]
    lines += [f"  {name:20}{ms:9.1f}  {ms / base:6.2f}" for name, ms in milliseconds.items()]
    return "\n".join(lines)
