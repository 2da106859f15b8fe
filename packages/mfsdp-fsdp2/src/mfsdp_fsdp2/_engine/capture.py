"""What a CUDA graph cannot hold, since its replays run no Python."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NoReturn

from .group import Group


def check_capturable(groups: list[Group], is_set_up: bool) -> None:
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
    if any(group.gradients and group.gradients.awaits_reduction for group in groups):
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
