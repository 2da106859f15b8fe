"""The options and output of `mfsdp-reshard bench`."""

import importlib.util
import json
import math
import os
import platform
from dataclasses import asdict, dataclass, replace
from functools import partial

import click
import torch
from mfsdp_comm.bench_support import Cluster, Job, llama_8b, meters, options

from . import launch, tensors
from .timing import Figures

# The source, the destination, the raw exchange's two buffers and redistribute's result.
_COPIES = 5


@dataclass(frozen=True)
class Case:
    title: str
    shapes: tensors.Shapes
    dtype: torch.dtype = torch.float32
    moved_tables: int = 0  # Only for TorchRec.


_TABLES = 32 * [(32768, 64)]
_SMALL_CASES = {
    "large": Case("256 MiB in 32 tensors", 32 * [(1448, 1448)]),
    "small": Case("65 MiB in 2,000 tensors", 2000 * [(92, 92)]),
    "torchrec-16": Case("TorchRec, 16 of 32 tables of 8 MiB", _TABLES, moved_tables=16),
    "torchrec-2": Case("TorchRec, 2 of 32 tables of 8 MiB", _TABLES, moved_tables=2),
}
CASES = _SMALL_CASES | {
    llama_8b.NAME: Case(
        "Llama-8B in bf16, 15 GiB in 291 tensors",
        llama_8b.ROOT + llama_8b.LAYERS * llama_8b.BLOCK,
        torch.bfloat16,
    )
}

# Each names a module beside this one. See Note [Cases on two hosts].
_ON_TWO_HOSTS = {"snapshots": "snapshots", "weight-sync": "weight_sync"}


@click.command()
@click.option(
    "--case",
    "--workload",
    "names",
    type=click.Choice([*CASES, *_ON_TWO_HOSTS]),
    multiple=True,
    help="Run only this. llama-8b, snapshots and weight-sync run only if named.",
)
@options.cpu_or_device_option
@options.ranks_option
@click.option("--repeats", type=click.IntRange(min=1), default=15, help="Slow rivals get a fifth.")
@click.option("--shrink", type=click.IntRange(1, 32), default=1, help="Divide the rows by this.")
@options.json_option
def bench(
    names: tuple[str, ...],
    device_type: str,
    ranks: int | None,
    repeats: int,
    shrink: int,
    as_json: bool,
) -> None:
    """Time changes of layout, snapshots and weight sync, each beside its rivals.

    It runs on this host or under torchrun. Figures are medians of the slowest rank. Exits with
    status 1 if a result is wrong.
    """
    cluster = Cluster(device_type, ranks)
    if cluster.size < 2:
        raise click.ClickException("One rank has nobody to send to. Use two or more ranks or GPUs.")
    wanted = [name for name in names or _SMALL_CASES if name in CASES]
    cases = {name: _shrunk(CASES[name], shrink) for name in _choose(wanted, bool(names), cluster)}
    for name, case in cases.items():
        nbytes = sum(map(math.prod, case.shapes)) * case.dtype.itemsize
        cure = "Use --device cuda with more devices, or raise --shrink."
        cluster.require_room(name, _COPIES * nbytes / cluster.size, cure)
    machine = f"{platform.machine()}, {os.cpu_count()} cores, torch {torch.__version__}"
    if device_type != "cpu":
        machine = f"{cluster.device_name} on {machine}"
    if not as_json:
        each = "thread" if device_type == "cpu" else f"{device_type} device"
        cluster.echo(f"{machine}; {cluster.size} ranks of one {each}")
    results = {}
    for name, case in cases.items():
        if figures := launch.on_ranks(name, partial(_measure, case, repeats), cluster, ranks):
            results[name] = figures
            if not as_json:
                click.echo(_table(case.title, figures))
    on_two_hosts = {}
    for name in (name for name in names if name in _ON_TWO_HOSTS):
        module = importlib.import_module(f".{_ON_TWO_HOSTS[name]}", __package__)
        measure = partial(module.measure, repeats=repeats, shrink=shrink)
        if result := launch.on_two_hosts(name, measure, cluster, ranks, module.BYTES_PER_SECOND):
            on_two_hosts[name] = result
            if not as_json:
                click.echo(f"\n{module.table(result)}")
    if as_json:
        report = {
            "machine": machine,
            "device": device_type,
            "device_name": cluster.device_name,
            "ranks": cluster.size,
            "shrink": shrink,
            "milliseconds": {name: each.milliseconds for name, each in results.items()},
            "device_memory": {name: each.device_memory for name, each in results.items()},
            **on_two_hosts,
        }
        cluster.echo(json.dumps(report, default=asdict))


def _choose(wanted: list[str], are_named: bool, cluster: Cluster) -> list[str]:
    """Cases that cannot run are left out, or refused if the user named them."""
    if not any(CASES[name].moved_tables for name in wanted):
        return wanted
    if not importlib.util.find_spec("torchrec"):
        obstacle, cure = "TorchRec is not installed", "Install it"
    elif cluster.job and not os.environ.get("PYTHONHASHSEED", "").isdigit():
        obstacle = "TorchRec's own reshard hangs unless ranks hash strings alike"
        cure = "Start torchrun with PYTHONHASHSEED=0"
    else:
        if cluster.job is None:
            os.environ.update(PYTHONHASHSEED="0", LOCAL_WORLD_SIZE=str(cluster.size))
        return wanted
    if are_named:
        raise click.UsageError(f"{obstacle}. {cure}, or pick another --case.")
    cluster.echo(f"{obstacle}, so its cases are left out.", err=True)
    return [name for name in wanted if not CASES[name].moved_tables]


def _shrunk(case: Case, shrink: int) -> Case:
    if shrink == 1:
        return case
    shapes = [tuple(side // shrink // 2 * 2 for side in shape) for shape in case.shapes]
    if case.moved_tables:
        shapes = [(rows // shrink, columns) for rows, columns in case.shapes]
    return replace(case, title=f"{case.title}, shrunk by {shrink}", shapes=shapes)


def _measure(case: Case, repeats: int, job: Job) -> Figures:
    if not case.moved_tables:
        return tensors.measure(case.shapes, case.dtype, repeats, job.device)
    from . import tables

    count, rows = len(case.shapes), case.shapes[0][0]
    return Figures(tables.measure(count, rows, case.moved_tables, repeats, job.device), {})


def _table(title: str, figures: Figures) -> str:
    ours, base = next(iter(figures.milliseconds.items()))
    over = f"over {ours}"
    rows = [
        (f"  {name:20}{ms:9.1f}  {ms / base:{len(over)}.2f}", figures.device_memory.get(name))
        for name, ms in figures.milliseconds.items()
    ]
    return "\n".join([f"\n{title}", *meters.with_memory(f"  {'':20}{'ms':>9}  {over}", rows)])
