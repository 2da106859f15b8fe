"""A unit as FSDP2's private state shows it (see `_compat/fsdp2_state.py`)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from .. import _compat as compat
from .._state.strategy import Strategy
from .._state.unit import Unit, UnitState, unit_of
from . import backward
from .runtime import locate, run_for

_STRATEGY_OPTIONS = {
    "reshards_after_backward": Strategy.with_reshard_after_backward,
    "syncs_gradients": Strategy.with_gradient_sync,
    "all_reduces_gradients": Strategy.with_all_reduce,
}


class UnitView:
    def __init__(
        self, unit: Unit, pre_forward: Callable[..., Any], post_forward: Callable[..., Any]
    ) -> None:
        self._unit, self.pre_forward, self.post_forward = unit, pre_forward, post_forward

    def modules(self) -> Sequence[nn.Module]:
        return tuple(self._unit.modules())

    def device(self) -> torch.device:
        return self._unit.mesh.device

    def precision(self) -> MixedPrecisionPolicy:
        return self._unit.settings.precision

    def parameters(self) -> Sequence[tuple[str, torch.Tensor]]:
        return [(each.name, each.sharded) for each in self._unit.parameters()]

    def states_of_model(self) -> Sequence[Any]:
        modules = [each for top in self._unit.outermost().modules() for each in top.modules()]
        return tuple(dict.fromkeys(map(compat.fully_shard_state, filter(unit_of, modules))))

    def is_root(self) -> bool:
        return self._unit.parent is None

    def has_run(self) -> bool:
        return locate(self._unit)[1].has_run

    def finalizes_manually(self) -> bool:
        return self._unit.outermost().settings.manual_finalization

    def is_active(self) -> bool:
        """Whether a pass is running it, or gathering it to run it."""
        locate(self._unit)[0].settle()
        is_next = self._unit.state is UnitState.GATHERING and self._unit.outermost().is_running
        return self._unit.is_running or is_next

    def is_unsharded(self) -> bool:
        locate(self._unit)[0].settle()
        return self._unit.state is UnitState.UNSHARDED

    def reshards_after_forward(self) -> bool:
        return self._unit.reshards_after_forward

    def option(self, name: str) -> Any:
        settings = self._unit.settings
        return getattr(settings.strategy if name in _STRATEGY_OPTIONS else settings, name)

    def set_option(self, name: str, value: Any) -> None:
        settings = self._unit.settings
        if change := _STRATEGY_OPTIONS.get(name):
            settings.update(strategy=change(settings.strategy, value))
        else:
            settings.update(**{name: value})

    def start_reduction(self) -> None:
        """Ranks agree once for the whole model, so the first unit starts those of all."""
        if any(gradient.is_due for gradient in self._unit.gradients()):
            backward.finalize(self._unit.outermost())
        elif self._unit.settings.strategy.reshards_after_backward and not self._unit.is_running:
            run_for(self._unit, self._unit.reshard)

    def finish_reductions(self) -> None:
        top = self._unit.outermost()
        run_for(top, backward.finalize(top).finish)
