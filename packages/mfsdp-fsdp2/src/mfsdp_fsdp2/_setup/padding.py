"""Warns of a heavily padded group, and finds the option that would cure it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence

from mfsdp_layout import BlockAtomic, GlobalLayout, Placement, RowAtomic, plan

from .._state.sizes import padded_numel, unpadded_numel
from .parameter_info import ParameterInfo

# Padding is heavy if it is over both of these.
_HEAVY_SHARE = 0.2
_HEAVY_NUMEL = 2**24
_MOST_LANES = 6  # that a cure may suggest

_warned: set[tuple[object, ...]] = set()


def warn_of_padding(
    layout: GlobalLayout, members: Sequence[ParameterInfo], max_lanes: int | None
) -> None:
    """Once for all the groups that are alike, as a model's blocks are."""
    if not _is_heavy(layout):
        return
    key = (layout.lanes, *((each.rows_first_shape, each.placement) for each in members))
    if key not in _warned:
        ratio = padded_numel(layout) / unpadded_numel(layout)
        warnings.warn(
            f"On {layout.world_size} ranks, the group of {members[0].name!r} is padded to "
            f"{ratio:.1f} times its size, in memory and in every "
            f"collective. {_cure(layout, members, max_lanes)}",
            stacklevel=7,
        )
        _warned.add(key)


def _cure(layout: GlobalLayout, members: Sequence[ParameterInfo], max_lanes: int | None) -> str:
    """Plans the group with one option changed at a time, so that the advice is known to work."""
    shapes = {each.name: each.rows_first_shape for each in members}
    placements = {each.name: each.placement for each in members}
    ranks = layout.world_size
    for lanes in range(len(layout.lanes) + 1, _MOST_LANES + 1):
        if not _is_heavy(plan(shapes, ranks, placements, lanes)):
            return f"Pass max_lanes={lanes} to fully_shard."

    def is_cured(new: Mapping[str, Sequence[int]], placed: Mapping[str, Placement]) -> bool:
        return not _is_heavy(plan({**shapes, **new}, ranks, {**placements, **placed}, max_lanes))

    free = [each for each in members if not each.is_quantized]  # a format fixes its own blocks
    stacks = {each.name: each.piece.shape for each in free if each.piece.ndim == 3}
    if stacks and is_cured({name: (b, a, c) for name, (a, b, c) in stacks.items()}, {}):
        return (
            "To cut within each expert, pass "
            "shard_placement_fn=lambda p: Shard(1) if p.ndim == 3 else None to fully_shard."
        )
    blocked = [each.name for each in free if isinstance(each.placement, BlockAtomic)]
    if blocked and is_cured({}, dict.fromkeys(blocked, RowAtomic())):
        return "Pass fully_shard a placement with smaller blocks."
    return (
        "Shard over fewer ranks, with a (replicate, shard) mesh, or put more parameters in the "
        "unit. `mfsdp-layout plan` compares the choices."
    )


def _is_heavy(layout: GlobalLayout) -> bool:
    held = unpadded_numel(layout)
    return padded_numel(layout) - held > max(_HEAVY_SHARE * held, _HEAVY_NUMEL)
