"""Lays each unit out in groups, as `fully_shard` does."""

import functools
import math
from dataclasses import dataclass

from .._integers import Shape
from .._layout import GlobalLayout
from .._placement import Placement
from .._plan import plan
from .options import Options
from .parameters import Parameter, Unit

# `fully_shard` warns of a group whose padding is over both of these.
_HEAVY_SHARE = 0.2
_HEAVY_NUMEL = 2**24


@dataclass(frozen=True, eq=False)
class Group:
    """Parameters that share a layout and travel together. Blocks that are alike share one."""

    parameters: Unit
    layout: GlobalLayout
    expert_parallel: int  # its mesh has this many times fewer ranks than the unit's
    cuts_experts: bool

    @property
    def is_frozen(self) -> bool:
        return self.parameters[0].is_frozen

    @functools.cached_property
    def numel(self) -> int:
        return sum(math.prod(each.shape) for each in self.parameters)

    @functools.cached_property
    def padded_numel(self) -> int:
        return sum(lane.numel for lane in self.layout.lanes)

    @functools.cached_property
    def gathered_numel(self) -> int:
        """A tensor that is cut along dimension 1 arrives transposed, and is copied into order."""
        cut = [each for each in self.parameters if self.cuts_experts and len(each.shape) == 3]
        return self.padded_numel + sum(math.prod(each.shape) for each in cut)

    @property
    def is_heavily_padded(self) -> bool:
        return self.padded_numel - self.numel > max(_HEAVY_SHARE * self.numel, _HEAVY_NUMEL)


Groups = dict[str, list[Group]]  # by unit


def plan_groups(units: dict[str, Unit], options: Options) -> Groups:
    loads: dict[int, tuple[float, ...]] = {}  # what the ranks of each mesh own so far
    groups: Groups = {}
    for unit, parameters in units.items():
        groups[unit] = []
        for members, divisor in _split(parameters, options.expert_parallel):
            ranks = options.shards * options.spread // divisor
            settings = (options.placement, options.max_lanes, options.cut_experts)
            group = _plan_group(members, ranks, divisor, *settings, loads.get(divisor))
            groups[unit].append(group)
            if options.whole_tensors:
                added = zip(
                    loads.get(divisor, (0,) * ranks), group.layout.owner_loads(), strict=True
                )
                loads[divisor] = tuple(map(sum, added))
    return groups


def _split(parameters: Unit, expert_parallel: int) -> list[tuple[Unit, int]]:
    """Frozen parameters form a group of their own, and so do those on another mesh."""
    kinds: dict[tuple[bool, int], list[Parameter]] = {}
    for each in parameters:
        kinds.setdefault((each.is_frozen, expert_parallel if each.is_expert else 1), []).append(
            each
        )
    return [(tuple(members), divisor) for (_, divisor), members in kinds.items()]


@functools.lru_cache(maxsize=64)
def _plan_group(
    members: Unit,
    ranks: int,
    expert_parallel: int,
    placement: Placement,
    max_lanes: int | None,
    cuts_experts: bool,
    loads: tuple[float, ...] | None,
) -> Group:
    shapes = {each.name: _rows_first(each.shape, cuts_experts) for each in members}
    layout = plan(shapes, ranks, placement, max_lanes, loads=loads)
    return Group(members, layout, expert_parallel, cuts_experts)


def _rows_first(shape: Shape, cuts_experts: bool) -> Shape:
    return (shape[1], shape[0], shape[2]) if cuts_experts and len(shape) == 3 else shape
