"""FSDP2's interface across versions, and the parts of its state that `attach` uses."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed import fsdp

if TYPE_CHECKING:
    GradientReductionHandle = object
else:
    GradientReductionHandle = getattr(fsdp, "GradientReductionHandle", object)

# Without a reduce_dtype, FSDP2 once reduced in the compute dtype. It now follows `grad_dtype`,
# which is the parameter's own dtype unless the user has set it.
FOLLOWS_GRAD_DTYPE: bool = torch.__version__ >= (2, 15)  # type: ignore[operator]


# Only `attach` needs these, and only instances have them, so they are checked when it is called.
_STOCK_STATE = "_states_to_backward_prefetch _states_to_forward_prefetch"
_STOCK_GROUP = """
    _all_gather_comm _reduce_scatter_comm comm_ctx device fsdp_params gradient_divide_factor
    mesh_info post_forward_mesh_info _all_gather_process_group
"""
_STOCK_PARAMETER = "mp_policy padded_sharded_param_size sharded_param"


def _require_attributes(owner: Any, names: str) -> None:
    # Unlike hasattr, this runs no property.
    if missing := sorted(set(names.split()).difference(dir(owner))):
        raise RuntimeError(
            f"attach needs {type(owner).__name__}.{missing[0]}, which FSDP2 does not have in torch "
            f"{torch.__version__}. Upgrade mfsdp-fsdp2, or use mfsdp_fsdp2.fully_shard instead."
        )


class StockUnit:
    """Parameters that stock FSDP2 gathers and reduces together."""

    def __init__(self, state: Any, group: Any) -> None:
        _require_attributes(state, _STOCK_STATE)
        _require_attributes(group, _STOCK_GROUP)
        for parameter in group.fsdp_params:
            _require_attributes(parameter, _STOCK_PARAMETER)
        self._state, self._group = state, group
        self.device: torch.device = group.device

    @classmethod
    def all_of(cls, module: Any) -> dict[int, StockUnit]:
        """By an identity that the modules of one `fully_shard([a, b])` call share."""
        _require_attributes(module, "_get_fsdp_state")
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None)
        if groups is None:  # Older versions have at most one.
            _require_attributes(state, "_fsdp_param_group")
            groups = filter(None, [state._fsdp_param_group])
        return {id(group): cls(state, group) for group in groups}

    def shard_group(self) -> dist.ProcessGroup | None:
        """None under torch's `replicate`, which shards nothing."""
        return getattr(self._group.mesh_info, "shard_process_group", None)

    def group_after_forward(self) -> dist.ProcessGroup | None:
        return getattr(self._group.post_forward_mesh_info, "shard_process_group", None)

    def next_gather_group(self) -> dist.ProcessGroup:
        group: dist.ProcessGroup = self._group._all_gather_process_group
        return group

    def padded_parameters(self) -> list[tuple[int, torch.Tensor, fsdp.MixedPrecisionPolicy]]:
        """The number of elements in one rank's padded shard, the parameter, and its policy."""
        return [
            (each.padded_sharded_param_size.numel(), each.sharded_param, each.mp_policy)
            for each in self._group.fsdp_params
        ]

    def prefetch_depth(self) -> int:
        state = self._state
        return max(len(state._states_to_forward_prefetch), len(state._states_to_backward_prefetch))

    def reduce_depth(self) -> int:
        return int(getattr(self._group, "reduce_scatter_max_input_buffers", 1))

    def divide_factor(self) -> float:
        return float(self._group.gradient_divide_factor)

    def copy_in_stream(self) -> Any:
        return getattr(self._group.comm_ctx, "all_gather_copy_in_stream", None)

    def custom_collectives(self) -> list[object]:
        both = self._group._all_gather_comm, self._group._reduce_scatter_comm
        defaults = ("DefaultAllGather", "DefaultReduceScatter")
        return [each for each in both if type(each).__name__ not in defaults]

    def set_collectives(self, all_gather: object, reduce_scatter: object) -> None:
        """Not through FSDPModule's two setters, which refuse per-parameter meshes."""
        self._group._all_gather_comm = all_gather
        self._group._reduce_scatter_comm = reduce_scatter
