"""Gives an optimizer's dictionary the entries that the snapshot has, so that they can be filled.

An optimizer makes a parameter's state at its first step, and only it knows the layout. So, like
torch's `get_state_dict`, we let it take a step of size zero, but on a state that it does not keep.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from .. import _compat as compat
from .state import FlatState
from .votes import SnapshotError


def saved_parameters(name: str, saved: Collection[str]) -> set[str]:
    """The keys of the parameters for which the optimizer of that name had state."""
    prefix = f"{name}.state."
    return {each[len(prefix) :].partition(".")[0] for each in saved if each.startswith(prefix)}


def optimizers_of(state: FlatState) -> list[str]:
    return [
        name
        for name, each in state.statefuls.items()
        if isinstance(each, Optimizer) and "state" in state.exported(name)
    ]


def lacks_state(state: FlatState, name: str, saved: Collection[str]) -> bool:
    present = {str(key) for key, entry in state.exported(name)["state"].items() if entry}
    return bool(saved_parameters(name, saved) - present)


def fit(state: FlatState, name: str, saved: Collection[str], needs_step: bool) -> None:
    """Collective if `needs_step`, since a step may communicate."""
    exported, wanted = state.exported(name), saved_parameters(name, saved)
    entries = exported["state"]
    if needs_step:
        keys = [key for group in exported["param_groups"] for key in group["params"]]
        entries = _new_state(state.statefuls[name], [str(key) in wanted for key in keys])
    entries = {key: entry for key, entry in entries.items() if str(key) in wanted}
    state.replace_export(name, {**exported, "state": entries})


def _new_state(optimizer: Optimizer, had_state: list[bool]) -> Any:
    """A parameter that had state may be frozen now, as the script has only just built it."""
    groups = optimizer.param_groups
    everything = [each for group in groups for each in group["params"]]
    parameters = [
        each for each, had in zip(everything, had_state, strict=True) if had or each.requires_grad
    ]
    gradients = [each.grad for each in parameters]
    state, options = optimizer.state, [dict(group) for group in groups]
    try:
        optimizer.state = defaultdict(dict)
        for group in groups:
            if group.get("lr") is not None:
                group["lr"] = group["lr"] * 0
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        with compat.without_step_hooks(optimizer):  # They may keep an average, or count steps.
            optimizer.step()
        return optimizer.state_dict()["state"]
    finally:
        optimizer.state = state
        for group, earlier in zip(groups, options, strict=True):
            group.clear()
            group.update(earlier)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient


def require_same_groups(state: FlatState, values: Mapping[str, Any]) -> None:
    """`load_state_dict` checks this too, but by then the weights have been overwritten."""
    for name in optimizers_of(state):
        if (saved := values.get(f"{name}.param_groups")) is not None:
            theirs = [len(group["params"]) for group in saved]
            ours = [len(group["params"]) for group in state.exported(name)["param_groups"]]
            if theirs != ours:
                raise SnapshotError(
                    f"The groups of {name!r} have {theirs} parameters in the snapshot and {ours} "
                    "in the state. Nothing was changed. Build the optimizer as it was built then."
                )
