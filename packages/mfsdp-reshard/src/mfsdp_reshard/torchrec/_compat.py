"""Every private TorchRec and FBGEMM name that this package relies on."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed import broadcast
from torch.overrides import TorchFunctionMode
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.batched_embedding_kernel import (
    BatchedFusedEmbedding,
    BatchedFusedEmbeddingBag,
)
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.embedding_modules import mark_data_parallel_skip_grad_sync

SUPPORTED_MODULES = (ShardedEmbeddingBagCollection, ShardedEmbeddingCollection)
DATA_PARALLEL = "data_parallel"


def environment(model: Any) -> Any:
    return model._env


def set_plan(model: Any, plan: dict[str, Any]) -> None:
    model._plan = ShardingPlan(plan)


def sharder_for(model: Any, module: Any) -> Any:
    return model._sharder_map[EmbeddingBagCollection if _pools(module) else EmbeddingCollection]


def configs(module: Any) -> dict[str, Any]:
    tables: dict[str, Any] = module._table_name_to_config
    return tables


def output_names(module: Any) -> list[str]:
    if _pools(module):
        return list(module._embedding_names)
    return [name for names in module._embedding_names_per_sharding for name in names]


def fused_kernels(module: Any) -> Iterator[Any]:
    for lookup in module._lookups:
        for child in lookup.modules():
            if isinstance(child, BatchedFusedEmbeddingBag | BatchedFusedEmbedding):
                yield child


def step_count(kernel: Any) -> int:
    """FBGEMM's count of steps, which bias correction and weight decay use."""
    return int(kernel.emb_module.iter.item())


def set_step_count(kernel: Any, steps: int) -> None:
    kernel.emb_module.iter.fill_(steps)
    kernel.emb_module.iter_cpu.fill_(steps)


def unsharded(module: Any) -> Any:
    """A meta module like the one that `module` was made from, whose tables need no initializing."""
    tables = [copy.copy(config) for config in configs(module).values()]
    for table in tables:
        table.init_fn = lambda weight: None
    meta = torch.device("meta")
    with _Uninitialized():
        if _pools(module):
            original = EmbeddingBagCollection(tables, module._is_weighted, meta)
        else:
            gather = (module._use_gather_select, module._use_gather_select_per_sharding)
            original = EmbeddingCollection(tables, meta, module._need_indices, *gather)
    # This is where apply_optimizer_in_backward leaves each table's settings.
    for sharding in _shardings(module):
        for groups in sharding._grouped_embedding_configs_per_rank:
            for table in (table for group in groups for table in group.embedding_tables):
                weight = _tables(original)[table.name].weight
                weight._optimizer_kwargs = [dict(table.fused_params or {})]
    mark_data_parallel_skip_grad_sync(original)
    return original


def build(model: Any, path: str, old: Any, plan: Mapping[str, Any]) -> Any:
    """`old` under another plan, with arbitrary values in its fused tables. Not collective."""
    with _Uninitialized():
        new = sharder_for(model, old).shard(unsharded(old), plan, model._env, model.device, path)
    for name, config in configs(new).items():
        config.init_fn = configs(old)[name].init_fn
    new.train(old.training)
    for setting in ("_skip_data_parallel_grad_sync", "_use_sorted_select", "_use_index_dedup"):
        if hasattr(old, setting):
            setattr(new, setting, getattr(old, setting))
    # Data-parallel tables stay the very objects that the user's optimizer and DDP know.
    if DATA_PARALLEL in old._sharding_types:
        lookup = old._lookups[old._sharding_types.index(DATA_PARALLEL)]
        new._lookups[new._sharding_types.index(DATA_PARALLEL)] = lookup
        for name in (name for name in plan if plan[name].sharding_type == DATA_PARALLEL):
            _tables(new)[name] = _tables(old)[name]
    return new


def become(old: Any, new: Any) -> None:
    """Give `old` the state of `new`. It and its optimizer stay the objects that the user holds."""
    previous = vars(old)
    for name, ours in vars(new).items():
        if _is_hook_table(name, ours):
            # TorchRec's own hooks come first, and refer to their module. The rest are the user's.
            hooks = previous[name]
            merged = [*ours.items(), *list(hooks.items())[len(ours) :]]
            hooks.clear()
            hooks.update(merged)
            vars(new)[name] = hooks
        elif "_hooks_" in name or name == "_is_full_backward_hook":
            vars(new)[name] = previous[name]
    optimizer = old._optim
    for _, retired in optimizer._optims:
        for group in retired.param_groups:
            group.clear()  # Whatever kept these must fail, not steer tables that are gone.
    new._optim.save_param_groups(optimizer.defaults["_save_param_groups"])
    optimizer._optims, new._optim = new._optim._optims, optimizer
    for name in previous.keys() - vars(new).keys() - set(dir(type(old))):
        if not name.startswith("_"):
            vars(new)[name] = previous[name]  # The user's own attributes.
    # TorchRec's hooks refer weakly to `new`, so it lives on, and the two share their attributes.
    vars(new)["_mfsdp_twin"] = new
    old.__dict__ = vars(new)
    previous.clear()


class Snapshot:
    """All that `become` and `set_plan` change. It copies no tensor."""

    def __init__(self, model: Any, modules: list[Any]) -> None:
        self._attributes = [(module, vars(module)) for module in modules]
        tables = [vars(model)]
        for module, attributes in self._attributes:
            tables += [attributes, vars(module._optim)]
            tables += [each for name, each in attributes.items() if _is_hook_table(name, each)]
            tables += [group for _, each in module._optim._optims for group in each.param_groups]
        self._contents = [(table, table.copy()) for table in tables]

    def restore(self) -> None:
        for table, contents in self._contents:
            table.clear()
            table.update(contents)
        for module, attributes in self._attributes:
            module.__dict__ = attributes


class _Uninitialized(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """Skips random fills, which are most of a build and would advance the user's generator.

    It also skips the broadcast of them, for which peers would wait if this rank's build failed.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is broadcast:
            return None
        if func is torch.Tensor.uniform_:
            return args[0]
        return func(*args, **(kwargs or {}))


def _is_hook_table(name: str, value: Any) -> bool:
    return name.endswith("_hooks") and isinstance(value, dict)


def _pools(module: Any) -> bool:
    return isinstance(module, ShardedEmbeddingBagCollection)


def _tables(module: Any) -> Any:
    return module.embedding_bags if hasattr(module, "embedding_bags") else module.embeddings


def _shardings(module: Any) -> list[Any]:
    if _pools(module):
        return list(module._embedding_shardings)
    return list(module._sharding_type_to_sharding.values())
