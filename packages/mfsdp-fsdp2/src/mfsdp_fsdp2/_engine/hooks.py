"""Connects a unit to its modules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from .. import _compat as compat
from .._tensor import shard_like, sharding_of
from . import backward, forward
from .inventory import adopt_replacements
from .timing import traced
from .unit import UNIT, Unit, units_in

OWNER = "_mfsdp_hooks"  # the attribute of every managed module that leads to its unit
_REPLACED_METHODS = "_mfsdp_replaced_methods"


class Hooks:
    """torch's register_fsdp_forward_method also calls `_pre_forward` and `_post_forward`."""

    # TorchTitan reads this after validation, to finish a list's forward. Ours leaves none open.
    _modules_to_run_forward: frozenset[nn.Module] = frozenset()

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self._handles: list[Any] = []

    def attach(self, modules: Sequence[nn.Module], managed: Sequence[nn.Module]) -> None:
        for module in modules:
            vars(module)[UNIT] = self.unit
            self._handles += [
                module.register_forward_pre_hook(self._pre_forward, prepend=True, with_kwargs=True),
                module.register_forward_hook(self._post_forward, always_call=True),
                module.register_load_state_dict_post_hook(self._after_load),
            ]
        for module in managed:
            vars(module)[OWNER] = self
            compat.mark_managed(module, True)
            if compat.parameter_table(module):
                self._handles += [
                    module.register_state_dict_pre_hook(self._show_shards),
                    compat.before_load_state_dict(module, self._before_load),
                ]

    def replace_method(self, module: nn.Module, name: str, method: Any) -> None:
        """Until `detach`, which must leave nothing that a copy of the module would share."""
        vars(module).setdefault(_REPLACED_METHODS, {}).setdefault(name, vars(module).get(name))
        setattr(module, name, method)

    def detach(self, managed: Sequence[nn.Module]) -> None:
        for handle in self._handles:
            handle.remove()
        for module in managed:
            if vars(module).get(OWNER) is self:
                del vars(module)[OWNER]
                vars(module).pop(UNIT, None)
                for name, original in vars(module).pop(_REPLACED_METHODS, {}).items():
                    del vars(module)[name]
                    vars(module).update({} if original is None else {name: original})
                compat.mark_managed(module, False)

    @compat.never_compiled
    def _pre_forward(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return traced("before forward of", self.unit.name, forward.enter, self.unit, args, kwargs)

    @compat.never_compiled
    def _post_forward(self, module: nn.Module, args: Any, output: Any) -> Any:
        return traced("after forward of", self.unit.name, forward.leave, self.unit, output)

    def _show_shards(self, *_: Any, **__: Any) -> None:
        """State dictionaries hold the master, whatever the modules were computing with."""
        with compat.NoGradGuard():
            backward.recover_if_failed()
            if not self.unit.users:
                self.unit.hide()

    def _before_load(self, state: dict[str, Any], *_: Any) -> None:
        self._show_shards()
        # set_model_state_dict() builds stock DTensors from our placements, which cannot compute.
        for name, value in state.items():
            if type(value) is DTensor and (sharding := sharding_of(value)):
                state[name] = shard_like(value, sharding)

    def _after_load(self, *_: Any) -> None:
        """Now, so that an optimizer built next gets the parameters that will train."""
        if not self.unit.is_suspended:
            adopt_replacements([self.unit])


def hooks_of(module: nn.Module) -> Hooks | None:
    hooks: Hooks | None = vars(module).get(OWNER)
    return hooks


def hooks_in(module: nn.Module) -> list[Hooks]:
    return list(dict.fromkeys(filter(None, map(hooks_of, module.modules()))))


def idle_units(module: nn.Module, caller: str, whole: bool = False) -> list[Unit]:
    """The units that manage any part of `module`, with their sharded parameters registered."""
    units = [hooks.unit for hooks in hooks_in(module)] if isinstance(module, nn.Module) else []
    if not units:
        raise ValueError(f"{caller} needs a module that mfsdp's fully_shard has sharded.")
    if whole and not {unit.outermost() for unit in units} <= set(units_in(module)):
        raise ValueError(
            f"{caller} needs the whole model, but this {type(module).__name__} is only a part."
        )
    with compat.NoGradGuard():
        backward.recover_if_failed()
        if any(unit.users or unit.is_suspended for unit in units):
            raise RuntimeError(f"{caller} cannot run during forward, backward or full_parameters.")
        for unit in units:
            unit.hide()
        adopt_replacements(units)
    return units
