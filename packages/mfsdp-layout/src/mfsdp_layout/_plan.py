"""`plan`: checks its arguments, then shares the tensors out among lanes."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

from ._entry import Entry
from ._even_lanes import MIN_SAVING, plan_even_lanes
from ._integers import Shape, as_int, as_shape, ceil_div
from ._lane import Lane
from ._layout import GlobalLayout
from ._owners import Cost, as_load, assign_owners, cost_of, plan_owner_lane
from ._packing import Item, make_item
from ._placement import (
    EvenChunks,
    Placement,
    RowAtomic,
    TensorAtomic,
    as_placement,
    atom_numel,
    padded_numel,
)

_ROWS = RowAtomic()
_USUAL_LANES = 2
_STACK_EXCESS_PERCENT = 2


def plan(
    shapes: Mapping[str, Sequence[int]],
    world_size: int,
    placement: Placement | Mapping[str, Placement] = _ROWS,
    max_lanes: int | None = 2,
    *,
    cost: Cost | None = None,
    loads: Sequence[float] | None = None,
) -> GlobalLayout:
    """Lay a group of tensors out over `world_size` ranks with little padding.

    The same arguments give the same layout in every process.

    Args:
        shapes: The shape of each tensor, by name.
        world_size: The number of ranks.
        placement: One placement for all tensors, or one per name (`RowAtomic` where missing).
        max_lanes: The most flat buffers to use. Each costs a collective, so another is taken
            only where it saves enough. `TensorAtomic` tensors share one uneven lane, which
            counts; the rest join them there if they are small or `max_lanes` is 1.
            None allows two, and more where a group with stacked experts (tensors of three
            dimensions) would come out over 2% larger than with each tensor padded by itself.
            The lanes of `EvenChunks` tensors do not count.
        cost: `cost(name, shape)` weighs a `TensorAtomic` tensor when owners are chosen.
            The default is its number of elements.
        loads: The cost that each rank already carries from earlier groups: the sum of their
            `GlobalLayout.owner_loads(cost)`.
    """
    world_size = as_int(world_size, "world_size", 1)
    if max_lanes is not None:
        max_lanes = as_int(max_lanes, "max_lanes", 1)
    if not isinstance(shapes, Mapping):
        raise TypeError(f"shapes must map names to shapes, not be a {type(shapes).__name__}.")
    if cost is not None and not callable(cost):
        raise TypeError(f"cost must be a function of (name, shape), not {cost!r}.")
    names = tuple(shapes)
    dims = tuple(as_shape(name, shape) for name, shape in shapes.items())
    placements = _placements(shapes, placement)
    costs = tuple(
        cost_of(name, shape, cost) if isinstance(each, TensorAtomic) else 0
        for name, shape, each in zip(names, dims, placements, strict=True)
    )
    carried = _loads(loads, world_size)
    if not any(isinstance(each, TensorAtomic) for each in placements):
        carried = None  # They cannot matter, and would make every layer miss the cache.
    lanes, spots = _arrange(dims, placements, world_size, max_lanes, costs, carried)
    tensors = zip(names, dims, placements, spots, strict=True)
    entries = tuple(Entry(name, shape, each, *spot) for name, shape, each, spot in tensors)
    return GlobalLayout(world_size, lanes, entries)


def _placements(
    shapes: Mapping[str, object], placement: Placement | Mapping[str, Placement]
) -> tuple[Placement, ...]:
    if not isinstance(placement, Mapping):
        return (as_placement("a group", placement),) * len(shapes)
    for name in placement:
        if name not in shapes:
            raise ValueError(
                f"placement names {name!r}, which is not in shapes. Correct the name or drop it."
            )
    return tuple(as_placement(repr(name), placement.get(name, _ROWS)) for name in shapes)


def _loads(loads: Sequence[float] | None, world_size: int) -> tuple[float, ...] | None:
    if loads is None:
        return None
    if len(loads) != world_size:
        raise ValueError(
            f"loads needs one number for each of {world_size} ranks, not {len(loads)}."
        )
    return tuple(as_load(load, "Each of loads") for load in loads)


# Names are not in the key, so that a model's layers share one search whatever they are called.
@lru_cache(maxsize=64)
def _arrange(
    shapes: tuple[Shape, ...],
    placements: tuple[Placement, ...],
    world_size: int,
    max_lanes: int | None,
    costs: tuple[float, ...],
    loads: tuple[float, ...] | None,
) -> tuple[tuple[Lane, ...], tuple[tuple[int, int], ...]]:
    """Return the lanes, and each tensor's (lane, offset)."""
    whole: list[Item] = []
    cut: list[Item] = []
    chunked: list[tuple[Lane, dict[int, int]]] = []
    for number, (shape, placement) in enumerate(zip(shapes, placements, strict=True)):
        numel = math.prod(shape)
        if numel and isinstance(placement, EvenChunks):
            chunked.append((Lane(world_size, padded_numel(shape, world_size)), {number: 0}))
        elif numel:
            item = make_item(number, numel, atom_numel(shape, placement))
            (whole if isinstance(placement, TensorAtomic) else cut).append(item)

    filled = []
    if whole:
        owned = assign_owners(whole, costs, loads or (0,) * world_size)
        ride = max_lanes == 1 or sum(item.numel for item in cut) < MIN_SAVING
        filled.append(plan_owner_lane(owned, cut if ride else (), world_size))
        cut = [] if ride else cut
    if cut:
        tensors = [(shapes[item.number], placements[item.number]) for item in cut]
        limit = math.inf if max_lanes else _shard_limit(tensors, world_size)
        count = (max_lanes or _USUAL_LANES) - len(filled)
        filled = plan_even_lanes(cut, world_size, count, limit) + filled
    filled += chunked
    if shapes and not filled:
        filled.append((Lane(world_size, 0), {}))

    spots = [(0, 0)] * len(shapes)
    for index, (_, offsets) in enumerate(filled):
        for number, offset in offsets.items():
            spots[number] = (index, offset)
    return tuple(lane for lane, _ in filled), tuple(spots)


def _shard_limit(tensors: Sequence[tuple[Shape, Placement]], world_size: int) -> float:
    """The shard size above which a group gets more than the usual lanes.

    In a stack of experts a row is a whole expert. With about one for each rank, two stacks of
    different widths fill a lane each, and the other tensors need a third.
    """
    if not any(len(shape) == 3 for shape, _ in tensors):
        return math.inf
    padded_apart = 0  # as FSDP2 does it
    for shape, placement in tensors:
        atom = atom_numel(shape, placement)
        padded_apart += ceil_div(math.prod(shape), atom * world_size) * atom
    return padded_apart * (100 + _STACK_EXCESS_PERCENT) // 100
