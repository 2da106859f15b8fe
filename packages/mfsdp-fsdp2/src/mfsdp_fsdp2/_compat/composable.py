"""torch's registry of composable APIs, and the modules that torch's own APIs manage."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.distributed import _composable_state, fsdp
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY, RegistryItem
from torch.nn.parallel import DistributedDataParallel

from .fsdp2_state import FSDPState

__all__ = [
    "finalize_stock",
    "fully_shard_state",
    "is_managed_by_torch",
    "nest_stock",
    "register_state",
    "runs_on_ddp",
    "stock_fully_shard",
    "stock_roots_in",
    "unregister_state",
]

_NAME = "fully_shard"
stock_fully_shard: Any = fsdp.fully_shard  # as it was before `enable` or `run` replaced it
fully_shard_state: Callable[[nn.Module], Any] = vars(fsdp.fully_shard)["state"]
_KEY = inspect.getclosurevars(fully_shard_state).nonlocals["func"]


def register_state(modules: Sequence[nn.Module], state: FSDPState) -> None:
    """Everywhere that torch's `fully_shard` does. So `replicate` leaves these modules alone."""
    item = RegistryItem()
    for module in modules:
        vars(module).setdefault(STATE_KEY, {})[_KEY] = state
        vars(module).setdefault(REGISTRY_KEY, {})[_NAME] = item
        _composable_state._insert_module_state(module, state)


def unregister_state(module: nn.Module) -> None:
    _composable_state._module_state_mapping.pop(module, None)
    for table, key in ((STATE_KEY, _KEY), (REGISTRY_KEY, _NAME)):
        del vars(module)[table][key]
        if not vars(module)[table]:
            del vars(module)[table]


def is_managed_by_torch(module: nn.Module) -> bool:
    """Whether DDP, either `replicate` or torch's `fully_shard` was applied to this very module."""
    registry = vars(module).get(REGISTRY_KEY)
    if not registry:
        return isinstance(module, DistributedDataParallel)
    return "replicate" in registry or _is_stock(module)


def runs_on_ddp(module: nn.Module) -> bool:
    return is_managed_by_torch(module) and not _is_stock(module)


def stock_roots_in(module: nn.Module) -> list[Any]:
    """The outermost modules in `module` that run on FSDP2's own engine."""
    if _is_stock(module):
        return [module]
    return list(dict.fromkeys(root for each in module.children() for root in stock_roots_in(each)))


def nest_stock(module: Any) -> None:
    """Have a stock module inside one of ours reshard after forward.

    It takes itself for a root, and would by default keep stale weights after an evaluation.
    """
    if module._get_fsdp_state()._auto_reshard_after_forward:
        module.set_reshard_after_forward(True, recurse=False)


def finalize_stock(module: Any) -> None:
    """Reduce what a stock root has accumulated, as torch's pipeline stages do."""
    state = module._get_fsdp_state()
    if not state._is_root:  # it has not run
        return
    if getattr(state._state_ctx, "manual_backward_finalization", False):
        module.finalize_backward()
        return
    if hasattr(state._state_ctx, "manual_backward_finalization_active"):
        state._state_ctx.manual_backward_finalization_active = False  # as within a backward
    for each in state._state_ctx.all_states:
        groups = getattr(each, "_fsdp_param_groups", None) or [each._fsdp_param_group]
        for group in filter(None, groups):  # older versions have at most one
            group.post_backward()
    state._root_post_backward_final_callback()


def _is_stock(module: nn.Module) -> bool:
    return isinstance(module, fsdp.FSDPModule) and not isinstance(
        vars(module).get(STATE_KEY, {}).get(_KEY), FSDPState
    )
