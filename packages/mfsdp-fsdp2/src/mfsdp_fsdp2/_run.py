"""`mfsdp-fsdp2 run`: runs an unmodified FSDP2 script on our engine, or with a backend attached."""

from __future__ import annotations

import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

import click

from ._setup.placements import PLACEMENT_NAMES
from ._switch import ENGINES, enable, the_switch

_USAGE = "torchrun --nproc-per-node 2 --no-python mfsdp-fsdp2 run"


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--engine",
    type=click.Choice(ENGINES),
    default="mfsdp",
    help="Replace fully_shard, or keep torch's and attach the backend to it.",
)
@click.option("--backend", help="Otherwise MFSDP_BACKEND, FSDP_ALL_GATHER_BACKEND, then auto.")
@click.option(
    "--placement",
    type=click.Choice(PLACEMENT_NAMES),
    help="'even' gives FSDP2's own shards. Otherwise MFSDP_PLACEMENT, then rows.",
)
@click.option("-m", "--module", "is_module", is_flag=True, help="SCRIPT is a module's name.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(is_module: bool, script: str, arguments: tuple[str, ...], **settings: Any) -> None:
    """Run an unmodified FSDP2 script on mfsdp.

    \b
    torchrun --nproc-per-node 2 --no-python mfsdp-fsdp2 run train.py --lr 3e-4
    """
    if not is_module and not Path(script).is_file():
        raise click.BadParameter(f"{script!r} is not a file.", param_hint="SCRIPT")
    try:
        enable(**settings)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    _execute(script, arguments, is_module)
    switch = the_switch()
    switch.warn_of_patches()
    if not switch.calls:
        raise click.ClickException(
            f"{script} never called torch.distributed.fsdp.fully_shard in this process, so "
            "nothing was switched. FSDP1, DDP and ranks that a script starts itself are out of "
            f"reach. Start each rank with `{_USAGE} {script}`, or call mfsdp_fsdp2.enable() in it."
        )
    if not switch.took_effect:
        raise click.ClickException(
            f"{script} called fully_shard, but no sharded module ran, so no backend was used."
        )


def _execute(script: str, arguments: tuple[str, ...], is_module: bool) -> None:
    """As `python` would. Returns only if the script succeeds."""
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path.cwd() if is_module else Path(script).resolve().parent))
    try:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    except SystemExit as ending:
        if ending.code not in (None, 0):
            raise
    except EOFError:  # which click would report as "Aborted!"
        traceback.print_exc()
        sys.exit(1)
