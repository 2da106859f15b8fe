"""Spends `memory_budget` where a byte saves the most time. All ranks compute the same plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mfsdp_comm.control import Control

from .._integers import ceil_div
from .._state.group import Group
from .._state.sizes import largest_part, padded_numel
from .._state.unit import Unit

_MOST_EXTRA_PREFETCH = 2  # units; more would only queue behind each other
# Bytes that aligning and the allocator's rounding may add to one buffer.
_ROUNDING = 1024


class BudgetPlan(NamedTuple):
    """Units are named by their positions, so that the plan keeps none alive."""

    budget: int
    spent: int = 0
    kept: frozenset[int] = frozenset()  # gathered from forward to backward
    within_node: frozenset[int] = frozenset()  # backward gathers them from this node alone
    extra_prefetch: int = 0

    def __str__(self) -> str:
        return (
            f"{self.spent / 2**20:.1f} of {self.budget / 2**20:.1f} MiB spent: "
            f"{len(self.kept)} units kept gathered, {len(self.within_node)} sharded within the "
            f"node after forward, prefetch {self.extra_prefetch} deeper"
        )


def nodes_are_alike(units: Sequence[Unit], control: Control) -> bool:
    """Replicas may straddle nodes differently, and yet must have one plan. Collective."""
    groups = [group for unit in units for group in unit.groups]
    sizes = tuple(group.settings.node_ranks(group.mesh) or 0 for group in groups)
    return control.union(0, "the nodes for memory_budget", hash(sizes)) is not None


def plan_budget(units: Sequence[Unit], budget: int, uses_nodes: bool) -> BudgetPlan:
    """Later units come first: backward needs them soonest, with the least to hide their gathers."""
    whole = {
        index: sum(group.weight_format().nbytes + _ROUNDING for group in unit.groups)
        for index, unit in reversed(list(enumerate(units)))
        if unit.groups and unit.reshards_after_forward and unit.settings.gather_in_backward
    }
    left = budget
    # A shard within the node spares the network a gather, for a fraction of the unit's bytes.
    within_node: dict[int, int] = {}
    for index in whole if uses_nodes else ():
        cost = sum(map(_node_shard_bytes, units[index].groups))
        if 0 < cost <= left:
            within_node[index], left = cost, left - cost
    kept = set()
    for index, nbytes in whole.items():
        if (cost := nbytes - within_node.get(index, 0)) <= left:
            within_node.pop(index, None)
            kept.add(index)
            left -= cost
    largest = max(whole.values(), default=0)
    deeper = min(left // largest, _MOST_EXTRA_PREFETCH) if largest else 0
    left -= deeper * largest
    return BudgetPlan(budget, budget - left, frozenset(kept), frozenset(within_node), deeper)


def _node_shard_bytes(group: Group) -> int:
    """0 if the group cannot have one."""
    if (ranks := group.settings.node_ranks(group.mesh)) is None:
        return 0
    layout = group.layout
    numel = max(padded_numel(layout), 1)
    nbytes = ceil_div(group.weight_format().sent_nbytes * largest_part(layout, ranks), numel)
    return nbytes + _ROUNDING * len(layout.lanes)
