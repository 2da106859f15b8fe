"""Gives a backend to a model that stock FSDP2 has sharded."""

from __future__ import annotations

import torch.distributed as dist
from mfsdp_comm import Backend, shared_backend
from torch import nn
from torch.distributed.fsdp import FSDPModule

from .._compat import StockUnit
from .._state.unit import unit_of
from .collectives import AllGather, ReduceScatter
from .workspace import Workspace


def attach(model: nn.Module, backend: str | type[Backend] | None = None) -> Backend:
    """Run the all-gathers and reduce-scatters of a model under torch's `fully_shard` on `backend`.

    Call it on every rank, after the last `fully_shard`. `backend` is chosen as in
    `mfsdp_comm.open_backend`. Returns the backend of the outermost sharded module.
    """
    units = _stock_units(model)
    # An integer `reshard_after_forward` makes a process group per module, all of the same ranks.
    workspaces: dict[tuple[int, ...], Workspace] = {}

    def workspace_for(group: dist.ProcessGroup, unit: StockUnit) -> Workspace:
        ranks = tuple(dist.get_process_group_ranks(group))
        if ranks not in workspaces:
            workspaces[ranks] = Workspace(shared_backend(backend, group, device=unit.device))
        return workspaces[ranks]

    collectives = {}
    for unit, name in units.items():
        shard_group = _shard_group(unit, name)
        groups = dict.fromkeys(filter(None, [shard_group, unit.group_after_forward()]))
        by_group = {group: workspace_for(group, unit) for group in groups}
        # FSDP2 calls no collective on a group of one.
        if shard_group.size() > 1:
            collectives[unit] = (
                AllGather(unit, name, by_group),
                ReduceScatter(unit, name, shard_group, by_group[shard_group]),
            )
    # Only now, so that a refused backend leaves the model as it was.
    for unit, pair in collectives.items():
        unit.set_collectives(*pair)
    return next(iter(workspaces.values())).backend


def _stock_units(model: nn.Module) -> dict[StockUnit, str]:
    """Every unit, outermost first, with the words that errors use for it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, not {type(model).__name__}.")
    found: dict[int, tuple[StockUnit, str]] = {}
    for path, module in model.named_modules():
        name = repr(path) if path else "the root module"
        if unit_of(module) is not None:
            raise ValueError(
                f"attach is for torch's fully_shard, but {name} is sharded by "
                "mfsdp_fsdp2.fully_shard. Pass `backend=` to that instead."
            )
        if isinstance(module, FSDPModule):
            for identity, unit in StockUnit.all_of(module).items():
                _check_not_customized(unit, name)
                found.setdefault(identity, (unit, name))
    if not found:
        raise ValueError(
            f"This {type(model).__name__} is not sharded. Apply "
            "torch.distributed.fsdp.fully_shard first, and call attach after the last such call."
        )
    return dict(found.values())


def _check_not_customized(unit: StockUnit, name: str) -> None:
    for collective in unit.custom_collectives():
        if not isinstance(collective, AllGather | ReduceScatter):
            raise ValueError(
                f"attach would replace the {type(collective).__name__} that {name} already uses. "
                "Remove the call that set it."
            )


def _shard_group(unit: StockUnit, name: str) -> dist.ProcessGroup:
    group = unit.shard_group()
    if group is None:
        raise ValueError(
            f"A backend has nothing to do for {name}, which is replicated and not sharded. "
            "Call attach on the sharded submodules."
        )
    return group
