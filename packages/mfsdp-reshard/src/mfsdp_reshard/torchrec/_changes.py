"""Reads the user's plan, and finds the modules that it changes."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.model_parallel import DMPCollection
from torchrec.distributed.types import (
    EmbeddingModuleShardingPlan,
    ParameterSharding,
    ShardingPlan,
)

from .._errors import LayoutError, some
from . import _compat as compat

_SHARDING_TYPES = ("table_wise", "column_wise", "row_wise")
_KERNELS = ("fused", "fused_uvm", "fused_uvm_caching")


class Change(NamedTuple):
    """`plan` has all of the module's tables, in the module's order."""

    path: str
    module: Any
    plan: Any


def read_changes(model: Any, plan: Any) -> list[Change]:
    if not isinstance(model, DistributedModelParallel) or isinstance(model, DMPCollection):
        raise LayoutError(
            f"The model must be a DistributedModelParallel, not a {type(model).__name__}."
        )
    if model.model_trackers:
        raise LayoutError("Model trackers follow the old shards. Build the model without them.")
    plan = plan.plan if isinstance(plan, ShardingPlan) else plan
    if not isinstance(plan, Mapping):
        raise LayoutError("The plan must be a ShardingPlan or {module path: {table: sharding}}.")
    changes = []
    for path in sorted(plan):
        if path not in model.plan.plan:
            known = some(map(repr, model.plan.plan))
            raise LayoutError(f"The model has no sharded module {path!r}. It has {known}.")
        # TorchRec's output_sharding_plans_delta pairs each module's tables with their size.
        tables = plan[path][1] if isinstance(plan[path], tuple) else plan[path]
        if change := _read_change(model, path, tables):
            changes.append(change)
    return changes


def outline(changes: list[Change]) -> dict[str, str]:
    """What ranks must agree on, by table."""
    return {
        f"{change.path}/{name}": _spell(sharding)
        for change in changes
        for name, sharding in change.plan.items()
    }


def _read_change(model: Any, path: str, tables: Mapping[str, Any]) -> Change | None:
    module, current = model.module.get_submodule(path), model.plan.plan[path]
    if unknown := sorted(tables.keys() - current.keys()):
        raise LayoutError(
            f"{path!r} has no table {some(map(repr, unknown))}. It has {some(current)}."
        )
    if all(tables[name] == current[name] for name in tables):
        return None
    _require_rebuildable(path, module)
    old = module.module_sharding_plan
    new = {name: old[name] for name in compat.configs(module)} | _resolve(model, module, tables)
    for name, sharding in new.items():
        _require_movable(name, old[name], sharding, compat.environment(model).world_size)
    if new == old:
        return None
    return Change(path, module, EmbeddingModuleShardingPlan(copy.deepcopy(new)))


def _resolve(model: Any, module: Any, tables: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the likes of `table_wise(rank=1)` into shardings."""
    resolved = dict(tables)
    if any(map(callable, tables.values())):
        sharder, size = compat.sharder_for(model, module), compat.environment(model).world_size
        weights = sharder.shardable_parameters(compat.unsharded(module))
        setting = (get_local_size(size), size, model.device.type, sharder)
        resolved |= {n: t(weights[n], *setting) for n, t in tables.items() if callable(t)}
    for name, sharding in resolved.items():
        if not isinstance(sharding, ParameterSharding):
            raise LayoutError(
                f"Table {name!r} needs a ParameterSharding, or the likes of table_wise(rank=0), "
                f"not {sharding!r}."
            )
    return resolved


def _require_rebuildable(path: str, module: Any) -> None:
    if type(module) not in compat.SUPPORTED_MODULES:
        raise LayoutError(
            f"{path!r} is a {type(module).__name__}. Only a sharded EmbeddingBagCollection or "
            "EmbeddingCollection can change; leave this one's plan as it is."
        )
    forward = vars(module).get("forward")
    if forward is not None and getattr(forward, "__func__", None) is not type(module).forward:
        raise LayoutError(
            f"{path!r} has its forward replaced, as by a train pipeline, whose batches in flight "
            "follow the old plan. Finish them and call the pipeline's detach() first."
        )


def _require_movable(name: str, old: Any, new: Any, world_size: int) -> None:
    if old == new and old.sharding_type == compat.DATA_PARALLEL:
        return
    for sharding in (old, new):
        if sharding.compute_kernel not in _KERNELS or (
            old != new and sharding.sharding_type not in _SHARDING_TYPES
        ):
            raise LayoutError(
                f"Table {name!r} is or would be {sharding.sharding_type} with the "
                f"{sharding.compute_kernel} kernel. Tables move between "
                f"{', '.join(_SHARDING_TYPES)}, with compute_kernel='fused'."
            )
    if not all(0 <= rank < world_size for rank in new.ranks):
        raise LayoutError(
            f"Table {name!r} is put on ranks {new.ranks}, but there are {world_size}."
        )


def _spell(sharding: Any) -> str:
    shards = getattr(sharding.sharding_spec, "shards", [])
    boxes = [(shard.shard_offsets, shard.shard_sizes) for shard in shards]
    return f"{sharding.sharding_type}, {sharding.compute_kernel}, ranks {sharding.ranks}, {boxes}"
