"""Muon on sharded parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from .. import _compat as compat
from .._tensor import Sharding
from ._local import checked_sharding, describe, evaluate
from ._muon_matrix import MatrixStep
from ._muon_team import Team

_ADJUSTMENTS = (None, "original", "match_rms_adamw")


class Muon(torch.optim.Muon):
    """`torch.optim.Muon`, with each sharded matrix orthogonalized once, by one rank.

    The arguments, the state and the results are torch's. Call `step` on every rank. It takes
    matrices only; `MuonWithAdamW` takes a whole model.
    """

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            self._check_group(param_group)
        except ValueError:
            self.param_groups.pop()
            raise

    @compat.never_compiled  # it communicates, and keeps plans between steps
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = evaluate(closure)
        with torch.no_grad():
            self._update(self.param_groups)
        return loss

    def _check_group(self, group: Mapping[str, Any]) -> None:
        """What torch finds only while orthogonalizing would raise on the owner alone."""
        for index, parameter in enumerate(group["params"]):
            if parameter.ndim != 2 or parameter.is_complex():
                raise ValueError(
                    f"Muon takes only real matrices, not {describe(group, index)} and "
                    f"{parameter.dtype}. MuonWithAdamW(model) gives the rest to AdamW."
                )
        if not 0 <= group["ns_steps"] < 100:
            raise ValueError(f"ns_steps must be from 0 to 99, not {group['ns_steps']!r}.")
        if len(group["ns_coefficients"]) != 3:
            raise ValueError(f"ns_coefficients must be 3 numbers, not {group['ns_coefficients']}.")
        if group["adjust_lr_fn"] not in _ADJUSTMENTS:
            raise ValueError(
                f"adjust_lr_fn must be one of {_ADJUSTMENTS}, not {group['adjust_lr_fn']!r}."
            )

    def _update(self, groups: list[dict[str, Any]]) -> None:
        meshes: dict[DeviceMesh, tuple[list[Sharding], dict[int, MatrixStep]]] = {}
        for group in groups:
            for parameter in group["params"]:
                step = None
                if parameter.grad is not None:
                    step = MatrixStep(parameter, self.state[parameter], group)
                if (sharding := checked_sharding(parameter)) is not None:
                    shardings, steps = meshes.setdefault(sharding.mesh, ([], {}))
                    if step is not None:
                        steps[len(shardings)] = step
                    shardings.append(sharding)
                elif step is not None:
                    step.run_alone(parameter.device)
        # A team is good for its shardings only, and is neither saved nor copied with us.
        known: dict[tuple[Any, ...], Team] = vars(self).get("_teams", {})
        self._teams: dict[tuple[Any, ...], Team] = {}
        for mesh, (shardings, steps) in meshes.items():
            if not shardings[0].is_member:  # this rank has left the mesh, and holds nothing
                continue
            key = (mesh.get_group(0), *shardings)
            team = self._teams[key] = known.get(key) or Team(shardings)
            team.run(steps)
