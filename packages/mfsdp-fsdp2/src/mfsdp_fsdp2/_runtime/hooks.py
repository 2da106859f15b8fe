"""Connects a unit to its modules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .. import _compat as compat
from .._device.timing import traced
from .._setup.model_index import adopt_replacements
from .._state.parameter import STANDS_FOR, is_sharded
from .._state.subclass import has_hooks
from .._state.unit import UNIT, Unit, UnitState, units_in
from .._tensor import ShardedDTensor, any_sharding_of, check_loaded, make_dtensor, shard_like
from . import forward
from .runtime import locate, run_for
from .unit_view import UnitView

_HOOKS = "_mfsdp_hooks"  # the attribute of every managed module that leads to its unit
_REPLACED_METHODS = "_mfsdp_replaced_methods"


class Hooks:
    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self._handles: list[Any] = []

    def attach(self, modules: Sequence[nn.Module], managed: Sequence[nn.Module]) -> None:
        view = UnitView(self.unit, self.pre_forward, self.post_forward)
        compat.register_state(modules, compat.FSDPState(view))
        for module in modules:
            vars(module)[UNIT] = self.unit
            self._handles += [
                module.register_forward_pre_hook(self.pre_forward, prepend=True, with_kwargs=True),
                module.register_forward_hook(self.post_forward, always_call=True),
                module.register_load_state_dict_post_hook(self._after_load),
            ]
        for module in managed:
            vars(module)[_HOOKS] = self
            compat.mark_managed(module, True)
            if compat.parameter_table(module):
                self._handles += [
                    module.register_state_dict_pre_hook(self._bind_sharded),
                    compat.first_after_state_dict(module, self._substitute_main_weights),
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
            if vars(module).get(_HOOKS) is self:
                del vars(module)[_HOOKS]
                if vars(module).pop(UNIT, None):
                    compat.unregister_state(module)
                for name, original in vars(module).pop(_REPLACED_METHODS, {}).items():
                    del vars(module)[name]
                    vars(module).update({} if original is None else {name: original})
                compat.mark_managed(module, False)

    @compat.never_compiled
    def pre_forward(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return traced("before forward of", self.unit.name, forward.enter, self.unit, args, kwargs)

    @compat.never_compiled
    def post_forward(self, module: nn.Module, args: Any, output: Any) -> Any:
        return traced("after forward of", self.unit.name, forward.leave, self.unit, output)

    def _bind_sharded(self, *_: Any, **__: Any) -> None:
        """This also stores what the user has edited in the unsharded parameters."""
        runtime, root = locate(self.unit)
        runtime.settle(root, self.unit.bind_sharded_if_idle)

    def _substitute_main_weights(
        self, module: nn.Module, state: dict[str, Any], prefix: str, _: Any
    ) -> None:
        """A unit that is running, under a signal handler or in another thread, stays unsharded."""
        for key, bound in compat.parameter_table(module).items():
            value = state.get(prefix + key)
            if bound is None or type(value) is ShardedDTensor or not torch.is_tensor(value):
                continue
            if type(value) is DTensor:  # a loader may write to it through `_local_tensor`
                compat.count_access(value)
            with compat.without_torch_function():  # another thread may have released it since
                is_copy = STANDS_FOR in vars(bound) or self.unit.is_viewed_by(value)
            if is_copy:
                main = vars(bound).get(STANDS_FOR, bound)
                state[prefix + key] = main if isinstance(value, nn.Parameter) else main.detach()

    def _before_load(
        self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any
    ) -> None:
        run_for(self.unit, self.unit.bind_sharded_if_idle)
        for key, own in compat.parameter_table(module).items():
            check_loaded(state.get(prefix + key), own)
        assigns = compat.load_assigns(metadata)
        # A load of only part of the unit is adopted later, perhaps after the optimizer is built.
        for key, own in compat.parameter_table(module).items() if assigns else ():
            new = state.get(prefix + key)
            if not isinstance(new, torch.Tensor) or isinstance(new, nn.Parameter):
                continue
            sharding = any_sharding_of(own) if own is not None and is_sharded(own) else None
            if sharding and new.shape == sharding.shape and not has_hooks(compat.local_part(new)):
                local = compat.local_tensor(shard_like(new, sharding))
                state[prefix + key] = make_dtensor(local, sharding, type(own) is not ShardedDTensor)

    def _after_load(self, *_: Any) -> None:
        """Now, so that an optimizer built next gets the parameters that will train."""
        if self.unit.state is not UnitState.SUSPENDED:
            adopt_replacements([self.unit], more_may_follow=True)


def hooks_of(module: nn.Module) -> Hooks | None:
    hooks: Hooks | None = vars(module).get(_HOOKS)
    return hooks


def hooks_in(module: nn.Module) -> list[Hooks]:
    return list(dict.fromkeys(filter(None, map(hooks_of, module.modules()))))


def idle_units(module: nn.Module, caller: str, whole: bool = False) -> list[Unit]:
    """The units that manage any part of `module`, with their sharded parameters bound."""
    units = [hooks.unit for hooks in hooks_in(module)] if isinstance(module, nn.Module) else []
    if not units:
        raise ValueError(f"{caller} needs a module that mfsdp's fully_shard has sharded.")
    if whole and not {unit.outermost() for unit in units} <= set(units_in(module)):
        raise ValueError(
            f"{caller} needs the whole model, but this {type(module).__name__} is only a part."
        )
    for unit in units:
        run_for(unit, unit.bind_sharded_if_idle)
    if any(unit.is_running or unit.state is UnitState.SUSPENDED for unit in units):
        raise RuntimeError(f"{caller} cannot run during forward, backward or full_parameters.")
    run_for(units[0], adopt_replacements, units)
    return units
