"""A layout's sizes in elements. They are equal on all ranks, although the ranks' parts are not."""

from __future__ import annotations

import math
from itertools import pairwise

from mfsdp_layout import GlobalLayout

_LANE_GAP = 128  # elements, at most, between the lanes of a DBuffer


def unpadded_numel(layout: GlobalLayout) -> int:
    return sum(math.prod(layout.shape(name)) for name in layout.names)


def padded_numel(layout: GlobalLayout) -> int:
    """What a gather fills, and a reduction reads."""
    return sum(lane.numel for lane in layout.lanes)


def largest_part(layout: GlobalLayout, parts: int) -> int:
    """Elements enough for a `DBuffer` of any part, when the layout's ranks merge into `parts`."""
    numel = 0
    for lane in layout.lanes:
        if lane.is_even:
            numel += lane.numel // parts
        else:
            starts = range(0, layout.world_size + 1, layout.world_size // parts)
            numel += max(stop - start for start, stop in pairwise(map(lane.boundary, starts)))
    return numel + _LANE_GAP * max(len(layout.lanes) - 1, 0)
