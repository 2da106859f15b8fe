"""The `mfsdp-layout` command."""

import io
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ._placement import BlockAtomic, Placement, RowAtomic, TensorAtomic
from ._tool.chart import draw_svg, draw_text
from ._tool.memory import STRATEGIES, Setup, estimate_memory
from ._tool.models import read_model, split_into_units
from ._tool.report import Report, build_report, format_report, printable

_DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp32": 4, "bf16": 2, "fp16": 2}
_OPTIMIZER_STATES = {"adamw": 2, "momentum": 1, "sgd": 0}
_MAX_RANKS = 1 << 20
_MAX_TEXT_CHARTS = 4

_DTYPE = click.Choice(list(_DTYPE_BYTES))
_COUNT = click.IntRange(min=1)
_COUNT.name = "integer"
_RANKS = click.IntRange(1, _MAX_RANKS)
_RANKS.name = "integer"


@click.group(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.version_option(package_name="mfsdp-layout")
def command() -> None:
    """Plan how a model is sharded, without torch."""


@command.command()
@click.argument("model", type=click.Path(path_type=Path))
@click.option("--world-size", type=_RANKS, required=True, help="Ranks in all.")
@click.option("--replicas", type=_COUNT, default=1, help="Copies of the model (HSDP).")
@click.option("--spread-optimizer", is_flag=True, help="Shard optimizer state over replicas too.")
@click.option("--strategy", type=click.Choice(STRATEGIES), default="zero3")
@click.option("--master-dtype", type=_DTYPE, default="float32", help="Of shards and their state.")
@click.option("--compute-dtype", type=_DTYPE, default="bfloat16", help="Of gathered weights.")
@click.option("--reduce-dtype", type=_DTYPE, help="Of reductions.  [default: the compute dtype]")
@click.option("--optimizer", type=click.Choice(list(_OPTIMIZER_STATES)), default="adamw")
@click.option("--block-size", type=_COUNT, help="Keep blocks of this many rows on one rank.")
@click.option("--whole-tensors", is_flag=True, help="Keep each tensor on one rank.")
@click.option("--max-lanes", type=_COUNT, help="The most buffers per group.  [default: as needed]")
@click.option("--device-gib", type=float, help="Say whether it fits in this much memory.")
@click.option("--svg", type=click.Path(path_type=Path), help="Draw the layouts into this file.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def plan(model: Path, svg: Path | None, as_json: bool, **options: Any) -> None:
    """Show the padding, memory per rank and layout of MODEL.

    MODEL is a safetensors file, a sharded index, a folder, a Hugging Face config.json, or a
    JSON of names and shapes. Only headers are read.
    """
    options["reduce_dtype"] = options["reduce_dtype"] or options["compute_dtype"]
    setup, device_bytes = _setup(options), _device_bytes(options["device_gib"])
    shapes, notes = read_model(model)
    estimate = estimate_memory(split_into_units(shapes), setup)
    report = {"model": str(model), **dict(sorted(options.items())), "notes": notes}
    report |= build_report(estimate, setup, device_bytes)
    examples = {unit: estimate.layouts[unit] for unit in (g["units"][0] for g in report["groups"])}
    if svg and svg.exists() and svg.samefile(model):
        raise click.ClickException(f"--svg would overwrite {model}. Name another file.")
    if svg:
        svg.write_text(draw_svg(examples), encoding="utf-8")
    if as_json:
        click.echo(json.dumps(report, indent=2))
        return
    sections = [_heading(report, setup), format_report(report)]
    sections += [draw_text(*example) for example in list(examples.items())[:_MAX_TEXT_CHARTS]]
    if len(examples) > _MAX_TEXT_CHARTS:
        sections.append([f"--svg FILE draws all {len(examples)} groups."])
    click.echo("\n\n".join("\n".join(lines) for lines in sections))


def _setup(options: dict[str, Any]) -> Setup:
    return Setup(
        world_size=options["world_size"],
        replicas=options["replicas"],
        spread_optimizer=options["spread_optimizer"],
        strategy=options["strategy"],
        master_bytes=_DTYPE_BYTES[options["master_dtype"]],
        compute_bytes=_DTYPE_BYTES[options["compute_dtype"]],
        reduce_bytes=_DTYPE_BYTES[options["reduce_dtype"]],
        optimizer_states=_OPTIMIZER_STATES[options["optimizer"]],
        placement=_placement(options["block_size"], options["whole_tensors"]),
        max_lanes=options["max_lanes"],
    )


def _placement(block_size: int | None, whole_tensors: bool) -> Placement:
    if block_size and whole_tensors:
        raise click.UsageError("Pass --block-size or --whole-tensors, not both.")
    if whole_tensors:
        return TensorAtomic()
    return BlockAtomic(block_size) if block_size else RowAtomic()


def _device_bytes(gib: float | None) -> int | None:
    if gib is not None and not 0 < gib < 2**33:
        raise click.UsageError(f"--device-gib must be a positive amount of memory, not {gib}.")
    return None if gib is None else round(gib * 2**30)


def _heading(report: Report, setup: Setup) -> list[str]:
    ranks = f"world size {setup.world_size:,}"
    if setup.replicas > 1:
        ranks += f" ({setup.replicas:,} replicas x {setup.shards:,} shards)"
    return [
        f"{printable(report['model'])}: {ranks}, {setup.strategy}, {setup.placement}",
        "{master_dtype} shards, {compute_dtype} compute, {reduce_dtype} reduction, "
        "{optimizer}".format_map(report),
        *(f"Note: {note}" for note in report["notes"]),
    ]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and report bad input in one line."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every console can spell every name.
    try:
        command.main(arguments or ["--help"], "mfsdp-layout", standalone_mode=False)
    except click.Abort:
        return 130
    except click.ClickException as error:
        return _fail(error.format_message(), error.exit_code)
    except OSError as error:
        return _fail(f"{error.filename or 'Cannot write'}: {error.strerror}.")
    except ValueError as error:
        return _fail(str(error))
    return 0


def _fail(message: str, status: int = 1) -> int:
    click.echo(f"Error: {printable(message)}", err=True)
    return status
