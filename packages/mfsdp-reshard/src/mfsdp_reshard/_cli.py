"""The `mfsdp-reshard` command."""

import json
from pathlib import Path

import click
from mfsdp_comm.cli_support import LazyCommand
from mfsdp_layout.models import read_model

from ._planner.manifest import Request
from ._tool.forecast import forecast, format_forecast
from ._tool.layouts import SYNTAX, Layout
from ._transfer import DEFAULT_STAGING_BYTES

_DTYPE = click.Choice(["float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "int8"])
_COUNT = click.IntRange(min=1)


def _layout(context: click.Context, option: click.Parameter, text: str) -> Layout:
    try:
        return Layout.parse(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.group(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.version_option(package_name="mfsdp-reshard")
def main() -> None:
    """Plan and measure changes of layout."""


@main.command(epilog=f"LAYOUT: {SYNTAX}")
@click.argument("model", type=click.Path(path_type=Path))
@click.option("--from", "old", metavar="LAYOUT", required=True, callback=_layout)
@click.option("--to", "new", metavar="LAYOUT", required=True, callback=_layout)
@click.option("--ranks-per-node", type=_COUNT, default=8)
@click.option("--dtype", type=_DTYPE, default="bfloat16", help="Of the source.")
@click.option("--to-dtype", type=_DTYPE, help="Of the destination.  [default: the source's]")
@click.option("--staging-mib", type=_COUNT, default=DEFAULT_STAGING_BYTES >> 20, help="The cap.")
@click.option("--rows", type=_COUNT, default=8, help="Ranks and links to show, busiest first.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every rank and link.")
def plan(
    model: Path,
    old: Layout,
    new: Layout,
    ranks_per_node: int,
    dtype: str,
    to_dtype: str | None,
    staging_mib: int,
    rows: int,
    as_json: bool,
) -> None:
    """Show what changing MODEL's layout would move, without starting ranks.

    MODEL is a safetensors file, a sharded index, a folder, a Hugging Face config.json, or a
    JSON of names and shapes. Only headers are read.
    """
    world_size = max(old.stop, new.stop)
    try:
        shapes, notes = read_model(model)
        sources = old.manifests(shapes, dtype, world_size)
        destinations = new.manifests(shapes, to_dtype or dtype, world_size)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    requests = [
        Request(*sides, str(rank // ranks_per_node), staging_mib << 20)
        for rank, sides in enumerate(zip(sources, destinations, strict=True))
    ]
    for note in notes:
        click.echo(f"Note: {note}", err=True)
    result = forecast(requests)
    click.echo(json.dumps(result) if as_json else format_forecast(result, rows))


main.add_command(
    LazyCommand("bench", "mfsdp_reshard._bench.command:bench", "Time changes of layout.")
)
