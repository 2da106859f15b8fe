"""Points torch's `fully_shard` at our engine, or attaches a backend to what it shards."""

from __future__ import annotations

import functools
import os
import sys
import warnings
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any, Literal

import torch.distributed as dist
from mfsdp_comm import Backend
from mfsdp_layout import EvenChunks
from torch import nn
from torch.distributed import fsdp

from . import _compat as compat
from ._attach import attach
from ._compat.patches import patched_fsdp2_internals
from ._fully_shard import fully_shard
from ._setup.placements import PLACEMENT_NAMES, PLACEMENT_VARIABLE
from ._state.unit import units_in

ENGINES = ("mfsdp", "torch")


def enable(
    *,
    engine: Literal["mfsdp", "torch"] | None = None,
    backend: str | type[Backend] | None = None,
    placement: Literal["rows", "even"] | None = None,
) -> None:
    """Do to this process what `mfsdp-fsdp2 run` does: switch torch's `fully_shard` to mfsdp.

    Call it on every rank, before the model is sharded. It also reaches modules that have already
    imported `fully_shard`. A later call changes only the settings that it names.

    Args:
        engine: "mfsdp" (at first) replaces FSDP2. "torch" keeps it, and attaches `backend` to it.
        backend: The communication backend, as for `fully_shard`.
        placement: "even" gives FSDP2's own shards, and "rows" the default ones. It sets
            `MFSDP_PLACEMENT`.
    """
    the_switch().configure(engine, backend, placement)
    # A function that was pickled by value, as Ray's are, has globals that belong to no module.
    the_switch().install([sys._getframe(1).f_globals, *_module_namespaces()])


class Switch:
    """Stands in for torch's `fully_shard`, and knows what became of the calls."""

    def __init__(self) -> None:
        self._engine = "mfsdp"
        self._backend: str | type[Backend] | None = None
        self._announced: set[str] = set()
        self._patches_named: set[str] = set()
        self._waiting: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
        self._stock: Any = fsdp.fully_shard
        self.calls = 0

        @functools.wraps(self._stock)  # which also carries over `fully_shard.state`
        def replacement(module: Any, **options: Any) -> Any:
            self.calls += 1
            if self._engine == "torch":
                return self._shard_with_torch(module, options)
            if sys._getframe(1).f_globals.get("__name__", "").startswith("transformers."):
                options["placement"] = _placement_for_transformers()
            return self._shard(module, options)

        self._replacement = replacement

    @property
    def took_effect(self) -> bool:
        return bool(self._announced)

    def configure(
        self, engine: str | None, backend: str | type[Backend] | None, placement: str | None
    ) -> None:
        if engine not in (None, *ENGINES):
            raise ValueError(f'engine must be "mfsdp" or "torch", not {engine!r}.')
        if placement not in (None, *PLACEMENT_NAMES):
            raise ValueError(f'placement must be "rows" or "even", not {placement!r}.')
        engine = engine or self._engine
        if (engine, placement) == ("torch", "rows"):
            raise ValueError(
                "The torch engine always cuts even chunks. Drop the placement 'rows', or use the "
                "mfsdp engine."
            )
        self._engine, self._backend = engine, backend or self._backend
        if placement:
            os.environ[PLACEMENT_VARIABLE] = placement

    def install(self, namespaces: list[dict[str, Any]]) -> None:
        """Under any name. Modules that are imported later take the replacement from torch's."""
        for namespace in namespaces:
            for name in [name for name, value in list(namespace.items()) if value is self._stock]:
                namespace[name] = self._replacement
        self.warn_of_patches()

    def warn_of_patches(self) -> None:
        if self._engine == "torch":
            return
        if names := [each for each in patched_fsdp2_internals() if each not in self._patches_named]:
            self._patches_named.update(names)
            warnings.warn(
                f"A library has patched FSDP2's {', '.join(names)}. mfsdp's engine does not run "
                "that code, so the patch has no effect. If the job depends on it, keep FSDP2 with "
                '`mfsdp-fsdp2 run --engine torch` or `enable(engine="torch")`.',
                stacklevel=2,
            )

    def _shard(self, module: Any, options: dict[str, Any]) -> Any:
        self.warn_of_patches()
        sharded = fully_shard(module, **{"backend": self._backend, **options})
        name = units_in(_as_list(module)[0])[0].mesh.backend.name
        self._announce_once(
            f"torch's fully_shard is switched to mfsdp's engine, on the {name!r} backend."
        )
        return sharded

    def _shard_with_torch(self, module: Any, options: dict[str, Any]) -> Any:
        """Only a forward shows that the script has made its last `fully_shard` call."""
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
                self._announce_once(
                    f"torch's fully_shard now gathers and reduces on the {name!r} backend."
                )

    def _announce_once(self, message: str) -> None:
        if message not in self._announced and dist.get_rank() == 0:
            print(f"mfsdp: {message}", file=sys.stderr, flush=True)
        self._announced.add(message)


@functools.cache
def the_switch() -> Switch:
    return Switch()


def _placement_for_transformers() -> EvenChunks:
    """It shards only in `from_pretrained(distributed_config=)`, and then reads even chunks."""
    if os.environ.get(PLACEMENT_VARIABLE) == "rows":
        raise ValueError(
            "from_pretrained(distributed_config=) reads even chunks from the files, so it cannot "
            f"load the placement 'rows'. Drop that setting, or set {PLACEMENT_VARIABLE}=even."
        )
    return EvenChunks()


def _module_namespaces() -> Iterator[dict[str, Any]]:
    for name, module in list(sys.modules.items()):
        # Our own modules that hold torch's function mean that one.
        if issubclass(type(module), ModuleType) and name.partition(".")[0] != __package__:
            yield object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module


def _as_list(module: Any) -> list[Any]:
    return [module] if isinstance(module, nn.Module) else list(module)
