"""`mfsdp-fsdp2 run`: runs an unmodified FSDP2 script on our engine, or with a backend attached."""

from __future__ import annotations

import functools
import runpy
import sys
import traceback
import weakref
from pathlib import Path
from typing import Any

import click
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

from . import _compat as compat
from ._attach import attach
from ._fully_shard import fully_shard
from ._state.unit import units_in

_USAGE = "torchrun --nproc-per-node 2 --no-python mfsdp-fsdp2 run"


class _Switch:
    """Stands in for torch's `fully_shard`, and tells what became of the script's calls."""

    def __init__(self, backend: str | None) -> None:
        self._backend = backend
        self._said: set[str] = set()
        self.calls = 0

    @property
    def took_effect(self) -> bool:
        return bool(self._said)

    def shard(self, module: Any, **options: Any) -> Any:
        self.calls += 1
        fully_shard(module, backend=self._backend, **options)
        name = units_in(_as_list(module)[0])[0].mesh.backend.name
        self._say(f"torch's fully_shard is switched to mfsdp's engine, on the {name!r} backend.")
        return module

    def _say(self, news: str) -> None:
        if news not in self._said and dist.get_rank() == 0:
            click.echo(f"mfsdp: {news}", err=True)
        self._said.add(news)


class _Attaching(_Switch):
    """Only a forward shows that the script has made its last `fully_shard` call."""

    def __init__(self, backend: str | None) -> None:
        super().__init__(backend)
        self._stock: Any = fsdp.fully_shard
        self._waiting: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()

    def shard(self, module: Any, **options: Any) -> Any:
        self.calls += 1
        result = self._stock(module, **options)
        for each in _as_list(module):
            if issubclass(type(each), fsdp.FSDPModule):  # not if it lies within another
                hook = self._attach_waiting
                self._waiting[each] = each.register_forward_pre_hook(hook, prepend=True)
        return result

    @compat.never_compiled
    def _attach_waiting(self, *_: object) -> None:
        waiting = dict(self._waiting)
        self._waiting.clear()
        inner = {child for each in waiting for child in each.modules() if child is not each}
        for module, handle in waiting.items():
            handle.remove()
            if module not in inner:
                name = attach(module, self._backend).name
                self._say(f"torch's fully_shard now gathers and reduces on the {name!r} backend.")


def _as_list(module: Any) -> list[Any]:
    return [module] if isinstance(module, nn.Module) else list(module)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--engine",
    type=click.Choice(["mfsdp", "torch"]),
    default="mfsdp",
    help="Replace fully_shard, or keep torch's and attach the backend to it.",
)
@click.option("--backend", help="Otherwise MFSDP_BACKEND, FSDP_ALL_GATHER_BACKEND, then auto.")
@click.option("-m", "--module", "is_module", is_flag=True, help="SCRIPT is a module's name.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    engine: str, backend: str | None, is_module: bool, script: str, arguments: tuple[str, ...]
) -> None:
    """Run an unmodified FSDP2 script on mfsdp.

    \b
    torchrun --nproc-per-node 2 --no-python mfsdp-fsdp2 run train.py --lr 3e-4
    """
    if not is_module and not Path(script).is_file():
        raise click.BadParameter(f"{script!r} is not a file.", param_hint="SCRIPT")
    switch = _Switch(backend) if engine == "mfsdp" else _Attaching(backend)
    _replace_fully_shard(switch)
    _execute(script, arguments, is_module)
    if not switch.calls:
        raise click.ClickException(
            f"{script} never called torch.distributed.fsdp.fully_shard in this process, so "
            "nothing was switched. FSDP1, DDP and ranks that a script starts itself are out of "
            f"reach. Start each rank with `{_USAGE} {script}`."
        )
    if not switch.took_effect:
        raise click.ClickException(
            f"{script} called fully_shard, but no sharded module ran, so no backend was used."
        )


def _replace_fully_shard(switch: _Switch) -> None:
    """Under every name that torch has given it. Modules imported later take it from these."""
    stock = fsdp.fully_shard

    @functools.wraps(stock)
    def replacement(module: Any, **options: Any) -> Any:
        return switch.shard(module, **options)

    for name, module in list(sys.modules.items()):
        if name.startswith("torch.distributed.") and vars(module).get("fully_shard") is stock:
            vars(module)["fully_shard"] = replacement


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
