"""What a CUDA graph cannot hold, since its replays run no Python."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NoReturn

from .._device.slots import SlotPool
from .._state.group import Group


class Capture:
    """Whether a model is in a CUDA graph, which the user may then replay at any time."""

    def __init__(self) -> None:
        self.is_captured = False
        self._uses_present_setup = False
        self._kept: list[object] = []

    def begin(self, groups: list[Group], pools: Iterable[SlotPool], is_set_up: bool) -> None:
        """From now on nothing gathered outlasts a pass, and no other model shares the slots."""
        _check_capturable(groups, is_set_up)
        self.is_captured = self._uses_present_setup = True
        for pool in pools:
            pool.mark_captured()
        for group in groups:
            group.main.mark_captured()

    def keep_memory(self, groups: list[Group]) -> None:
        """Call before a new set-up replaces the shards and caches that replays still use."""
        if self._uses_present_setup:
            self._kept += [(each.main.shard, each.unsharded, each.gradient) for each in groups]
            self._uses_present_setup = False


def _check_capturable(groups: list[Group], is_set_up: bool) -> None:
    if not is_set_up:
        raise RuntimeError(
            "A CUDA graph cannot capture a model's first forward, or the first after a change "
            "to it, which set it up. Run a few steps before the capture."
        )
    if any(group.settings.offload for group in groups):
        raise RuntimeError(
            "A CUDA graph cannot capture a model with CPU offload, whose steps wait on the "
            "host. Drop offload_policy, or run without a graph."
        )
    check_reduced(groups)


def check_reduced(groups: Iterable[Group]) -> None:
    if any(group.gradient and group.gradient.awaits_reduction for group in groups):
        raise RuntimeError(
            "This model holds gradients that have not been reduced, which each replay of a CUDA "
            "graph would add again. Read or clear them before the capture."
        )


def refuse_part_of_pass(name: str) -> NoReturn:
    raise RuntimeError(
        f"A CUDA graph cannot capture {name} apart from the forward of the whole model, which "
        "gathers weights ahead of their use. Start the capture before that forward, or capture "
        "only modules inside one fully_shard unit."
    )
