"""Layouts that were written once stay readable, and broken ones are refused."""

import json
from pathlib import Path

import pytest
from mfsdp_layout import BlockAtomic, GlobalLayout, TensorAtomic

VERSION_1 = (Path(__file__).parent / "data" / "layout-v1.json").read_text()


@pytest.mark.parametrize("text", [VERSION_1, "\ufeff" + VERSION_1, VERSION_1.encode("utf-16")])
def test_version_1_is_read(text):
    layout = GlobalLayout.from_json(text)

    assert {name: layout.row_bounds(name) for name in layout.names} == {
        "wide": (0, 0, 8, 24),
        "narrow": (0, 64, 100, 100),
        "norm": (0, 100, 100, 100),
        "scale": (0, 1, 1, 1),
        "unused": (0, 0, 0, 0),
        "hollow": (0, 5, 5, 5),
        "first": (0, 64, 64, 64),
        "second": (0, 0, 32, 32),
    }
    assert (layout.placement("wide"), layout.placement("first")) == (BlockAtomic(4), TensorAtomic())
    assert (layout.locate("second"), layout.shard_numel) == ((1, 3072), 534528)


@pytest.mark.parametrize(
    "path, value, message",
    [
        (["format"], "other", '"format" is not'),
        (["version"], 3, "version 3.*Upgrade"),
        (["world_size"], "3", '"world_size" is missing or'),
        (["lanes", 0, "numel"], 1594369, "does not divide among 3"),
        (["lanes", 1, "boundaries"], [0, 3584, 3072, 3584], "boundaries that rise"),
        (["lanes", 1, "boundaries"], [0, 3584], "needs 4 boundaries"),
        (["lanes", 1, "boundaries"], [0, 48, 3584, 3584], "inside an atom of 'first'"),
        (["tensors", 0, "offset"], 826368 + 16, "inside an atom of 'wide'"),
        (["tensors", 1, "shape"], [190, 8192], "Rank 2's shard starts inside an atom"),
        (["tensors", 2, "offset"], 16, "'norm' and 'scale' overlap"),
        (["tensors", 2, "name"], "scale", "'scale' twice"),
        (["tensors", 2, "lane"], 2, "there are 2 lanes"),
        (["tensors", 7, "shape"], [33, 16], "ends at element 3600"),
        (["tensors", 7, "placement"], {"atom": "column"}, "not 'column'"),
        (["tensors", 7], None, '"placement" is missing'),
    ],
)
def test_a_broken_layout_is_refused(path, value, message):
    record = document = json.loads(VERSION_1)
    for key in path[:-1]:
        record = record[key]
    record[path[-1]] = value

    with pytest.raises(ValueError, match=message):
        GlobalLayout.from_json(json.dumps(document))


@pytest.mark.parametrize("text", ["", VERSION_1[:200], "[" * 100_000], ids=["empty", "cut", "deep"])
def test_text_that_is_not_json_is_refused(text):
    with pytest.raises(ValueError, match="Not valid JSON"):
        GlobalLayout.from_json(text)
