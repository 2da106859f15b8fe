"""`EvenChunks`: the rows that FSDP2 gives each rank."""

import json
from pathlib import Path

import pytest
from mfsdp_layout import EvenChunks, GlobalLayout, TensorAtomic, plan

VERSION_2 = (Path(__file__).parent / "data" / "layout-v2.json").read_text()


@pytest.mark.parametrize(
    "rows, ranks, bounds",
    [(8, 4, (0, 2, 4, 6, 8)), (5, 4, (0, 2, 4, 5, 5)), (1, 3, (0, 1, 1, 1)), (7, 1, (0, 7))],
)
def test_rows_do_not_depend_on_the_other_tensors(rows, ranks, bounds):
    shapes = {"before": (90, 7), "even": (rows, 3), "owned": (40, 40), "empty": (0, 3)}
    placement = {"even": EvenChunks(), "empty": EvenChunks(), "owned": TensorAtomic()}
    layout = plan(shapes, ranks, placement, max_lanes=1)
    for each in (layout, layout.select(["even", "owned"]), layout.from_json(layout.to_json())):
        assert each.row_bounds("even") == bounds
        assert each.lanes[each.locate("even")[0]].numel == bounds[1] * ranks * 3


def test_version_2_is_read():
    layout = GlobalLayout.from_json(VERSION_2)
    assert layout.placement("even") == EvenChunks()
    assert {name: layout.row_bounds(name) for name in layout.names} == {
        "even": (0, 2, 4, 5),
        "short": (0, 1, 2, 2),
        "rows": (0, 4, 7, 7),
    }


def test_other_layouts_are_still_written_as_version_1():
    layout = GlobalLayout.from_json(VERSION_2)
    assert json.loads(layout.to_json())["version"] == 2
    assert json.loads(layout.select(["rows"]).to_json())["version"] == 1


def test_a_lane_of_another_size_is_refused():
    with pytest.raises(ValueError, match="must start an even lane of 18 elements"):
        GlobalLayout.from_json(VERSION_2.replace('"numel":18', '"numel":27'))
