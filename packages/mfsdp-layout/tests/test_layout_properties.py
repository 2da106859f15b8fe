"""Random plans against a checker that shares no code with the planner."""

import math
import pickle
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st
from mfsdp_layout import BlockAtomic, GlobalLayout, RowAtomic, TensorAtomic, plan

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)

rows = st.integers(0, 40)
widths = st.integers(0, 24) | st.sampled_from([64, 176, 1001, 4096, 14336, 29568, 50257, 262147])
shapes = st.just(()) | st.tuples(rows) | st.tuples(rows, widths) | st.tuples(rows, rows, widths)
cut_placements = st.just(RowAtomic()) | st.builds(BlockAtomic, st.integers(1, 9))
groups = st.lists(st.tuples(shapes, cut_placements), max_size=9) | st.lists(
    st.tuples(shapes, cut_placements | st.just(TensorAtomic())), max_size=9
)
world_sizes = st.integers(1, 9) | st.sampled_from([16, 33, 64])


def plan_group(group, world_size, max_lanes):
    shapes = {f"t{number}": shape for number, (shape, _) in enumerate(group)}
    placements = {f"t{number}": placement for number, (_, placement) in enumerate(group)}
    layout = plan(shapes, world_size, placements, max_lanes)
    assert layout.names == tuple(shapes)
    assert {name: layout.shape(name) for name in shapes} == shapes
    assert {name: layout.placement(name) for name in shapes} == placements
    return layout


def check_tensor(layout, name):
    """Walk the rows: each has one owner, lies in its shard, and shares it with its atom."""
    shape, placement = layout.shape(name) or (1,), layout.placement(name)
    index, offset = layout.locate(name)
    lane, width = layout.lanes[index], math.prod(shape[1:])
    held = [layout.rows(name, rank) for rank in range(layout.world_size)]
    assert [row for rows in held for row in rows] == list(range(shape[0]))
    assert [(rows.start, rows.stop) for rows in held] == list(pairwise(layout.row_bounds(name)))

    block = shape[0] if placement == TensorAtomic() else getattr(placement, "block_size", 1)
    for rank, rows in enumerate(held):
        if rows:
            assert rows.start % block == 0
        if rows and width:
            assert lane.boundary(rank) <= offset + rows.start * width
            assert offset + rows.stop * width <= lane.boundary(rank + 1)
    if offset % 16:
        assert sum(map(bool, held)) > 1, "only a cut can excuse an unaligned start"
        assert block * width % 16 and block * width > 4096, "and only between large odd atoms"


def check(layout):
    per_rank = [0] * layout.world_size
    for index, lane in enumerate(layout.lanes):
        boundaries = [lane.boundary(rank) for rank in range(layout.world_size + 1)]
        sizes = [stop - start for start, stop in pairwise(boundaries)]
        assert (boundaries[0], boundaries[-1]) == (0, lane.numel)
        assert min(sizes) >= 0
        assert lane.is_even == (len(set(sizes)) == 1)
        assert lane.numel or len(layout.lanes) == 1
        per_rank = [total + size for total, size in zip(per_rank, sizes, strict=True)]

        members = [name for name in layout.names if layout.locate(name)[0] == index]
        end = 0
        for offset, numel in sorted(
            (layout.locate(name)[1], math.prod(layout.shape(name))) for name in members
        ):
            assert offset >= end or numel == 0
            end = max(end, offset + numel)
        assert members and end <= lane.numel
    assert layout.shard_numel == max(per_rank)
    for name in layout.names:
        check_tensor(layout, name)


@quick
@given(groups, world_sizes, st.integers(1, 3))
def test_plans_obey_every_rule(group, world_size, max_lanes):
    layout = plan_group(group, world_size, max_lanes)

    check(layout)
    assert len(layout.lanes) <= max_lanes
    for lane in layout.lanes:
        assert all(lane.boundary(rank) % 16 == 0 for rank in range(world_size + 1))
    if TensorAtomic() not in [placement for _, placement in group]:
        assert all(lane.is_even for lane in layout.lanes)


@quick
@given(groups, world_sizes)
def test_plans_without_a_limit_on_lanes_obey_the_rules_and_are_no_larger(group, world_size):
    layout = plan_group(group, world_size, None)

    check(layout)
    assert layout.shard_numel <= plan_group(group, world_size, 2).shard_numel


@quick
@given(groups, world_sizes, st.sets(st.integers(0, 8)))
def test_a_selection_keeps_row_owners_and_packs_closely(group, world_size, picks):
    layout = plan_group(group, world_size, 2)
    names = tuple(name for number, name in enumerate(layout.names) if number in picks)

    selection = layout.select(reversed(names))

    check(selection)
    assert selection.names == names
    for name in names:
        assert selection.row_bounds(name) == layout.row_bounds(name)
        assert selection.locate(name)[1] % 16 == 0
    needed = sum(math.ceil(math.prod(layout.shape(name)) / 16) * 16 for name in names)
    assert sum(lane.numel for lane in selection.lanes) == needed


@settings(quick, max_examples=60)
@given(groups, world_sizes)
def test_layouts_survive_json_and_pickle(group, world_size):
    layout = plan_group(group, world_size, 2)

    for copy in GlobalLayout.from_json(layout.to_json()), pickle.loads(pickle.dumps(layout)):
        assert copy == layout
        assert hash(copy) == hash(layout)
        assert copy.to_json() == layout.to_json()
