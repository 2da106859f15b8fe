"""What a sharded model holds on this rank."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from ._runtime.runtime import locate
from ._setup.budget import plan_budget
from ._state.sizes import padded_numel
from ._state.unit import Unit, sharded_units, units_in


@dataclass(frozen=True)
class Summary:
    """Byte counts are this rank's. Gradients and buffers are planned by the first forward."""

    backend: str
    registered: bool  # whether the backend has registered its memory with the transport
    units: int
    parameters: int
    padding: float  # elements sent beyond the parameters, as a fraction of those
    weight_bytes: int
    gradient_bytes: int
    buffer_bytes: int
    #: How long computation has stood still for communication, over all steps so far.
    wait_seconds: float
    #: The kind that took effect on the shard axis: "symmetric", "ordinary" or "none", or "unknown"
    #: where the backend cannot tell. Meshes that differ are listed with commas, as in `backend`.
    registration: str = "none"
    #: The same for the traffic between replicas.
    replica_registration: str = "none"
    #: How `memory_budget` is spent, in words. Empty without one.
    memory_plan: str = ""

    def __str__(self) -> str:
        mib, plan = 2**20, self.memory_plan and f"; memory budget: {self.memory_plan}"
        return (
            f"{self.parameters:,} parameters in {self.units} units, {self.padding:.2%} padding, "
            f"backend {self.backend}{self._registration_note()}; per rank: "
            f"weights {self.weight_bytes / mib:.1f} MiB, gradients "
            f"{self.gradient_bytes / mib:.1f} MiB, buffers {self.buffer_bytes / mib:.1f} MiB; "
            f"waited {self.wait_seconds:.3f} s for communication{plan}"
        )

    def _registration_note(self) -> str:
        if self.registration in ("none", "unknown"):
            return " (registered)" if self.registered else ""
        if self.replica_registration == "none":
            return f" (registered: {self.registration})"
        return f" (registered: {self.registration}; between replicas: {self.replica_registration})"


def summary(model: nn.Module) -> Summary:
    """Describe a model sharded by `fully_shard`. Does not communicate, but waits for a GPU."""
    units = sharded_units(model, "summary")
    groups = [group for unit in units for group in unit.groups]
    backends = list(dict.fromkeys(axis for unit in units for axis in unit.mesh.axes[:1]))
    kinds = [backend.registration_kind() for backend in backends]
    replica_kinds = [
        unit.mesh.backend.registration_kind(axis.group)
        for unit in units
        for axis in unit.mesh.axes[1:]
    ]
    roots = {locate(unit)[1] for unit in units}
    pools = {pool for root in roots for pool in root.pools.values()}
    held = sum(each.piece_shape.numel() for group in groups for each in group.parameters)
    sent = sum(padded_numel(group.layout) for group in groups)
    return Summary(
        backend=_listed(backend.name for backend in backends),
        registered=bool(kinds) and "none" not in kinds,
        units=len(units),
        parameters=sum(each.sharded.numel() for group in groups for each in group.parameters),
        padding=sent / held - 1 if held else 0.0,
        weight_bytes=sum(group.main.nbytes for group in groups),
        gradient_bytes=sum(each.sharded.nbytes for unit in units for each in unit.gradients()),
        buffer_bytes=sum(pool.nbytes for pool in pools)
        + sum(weight.cached_nbytes for unit in units for weight in unit.weights),
        wait_seconds=sum(root.waits.seconds() for root in roots),
        registration=_listed(kinds),
        replica_registration=_listed(replica_kinds),
        memory_plan="; ".join(map(_memory_plan, filter(_has_budget, units))),
    )


def _has_budget(unit: Unit) -> bool:
    return unit.settings.memory_budget is not None and bool(unit.mesh.axes)


def _memory_plan(top: Unit) -> str:
    """Before the first forward, the plan that it will make."""
    units = dict.fromkeys(each for module in top.modules() for each in units_in(module))
    root, budget = locate(top)[1], top.settings.memory_budget or 0
    return str(root.budget or plan_budget(list(units), budget, root.budget_uses_nodes))


def _listed(words: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(words)) or "none"
