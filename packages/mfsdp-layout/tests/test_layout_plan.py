"""What `plan` promises beyond validity: little padding, balance, determinism and clear errors."""

import json
import math
import os
import pickle
import random
import subprocess
import sys
import tracemalloc
from pathlib import Path
from statistics import geometric_mean

import pytest
from mfsdp_layout import BlockAtomic, Placement, RowAtomic, TensorAtomic, plan

CASES = json.loads((Path(__file__).parents[1] / "benchmarks" / "cases.json").read_text())


def llama_block(hidden, ffn):
    attention = dict.fromkeys("qkvo", (hidden, hidden))
    mlp = {"gate": (ffn, hidden), "up": (ffn, hidden), "down": (hidden, ffn)}
    return attention | mlp | {"norm1": (hidden,), "norm2": (hidden,)}


def owner(layout, name):
    (rank,) = (rank for rank in range(layout.world_size) if layout.rows(name, rank))
    return rank


def test_real_layers_stay_close_to_the_lower_bound():
    ratios = []
    for case in CASES["cases"]:
        arguments = CASES["layers"][case["layer"]], case["world_size"]
        one, two, three = (
            plan(*arguments, BlockAtomic(case["block_size"]), lanes).shard_numel
            for lanes in (1, 2, 3)
        )
        assert case["lower_bound"] <= three <= two <= one <= case["megatron_padded"], case
        ratios.append(two / case["lower_bound"])

    assert len(ratios) == 64
    assert geometric_mean(ratios) < 1.083
    assert max(ratios) < 2.13


def test_a_second_lane_removes_the_padding_of_awkward_widths():
    shapes = CASES["layers"]["qwen2.5-72b"]
    total = sum(map(math.prod, shapes.values()))

    one, two = (plan(shapes, 64, BlockAtomic(32), lanes) for lanes in (1, 2))

    assert (len(one.lanes), len(two.lanes)) == (1, 2)
    assert one.shard_numel * 64 / total > 4
    assert two.shard_numel * 64 / total < 1.0025


@pytest.mark.parametrize(
    "shapes, world_size",
    [
        pytest.param(llama_block(64, 176), 2, id="tiny"),
        pytest.param(llama_block(64, 176), 32, id="saves a large share of few elements"),
        pytest.param(llama_block(8192, 28672), 8, id="saves a small share of many elements"),
    ],
)
def test_a_lane_that_saves_little_is_not_taken(shapes, world_size):
    assert len(plan(shapes, world_size, max_lanes=3).lanes) == 1


def test_the_shard_size_does_not_depend_on_the_order_of_names():
    shapes = CASES["layers"]["deepseek-v3-moe"]
    backwards = dict(reversed(shapes.items()))
    sizes = {plan(each, 256, BlockAtomic(32)).shard_numel for each in (shapes, backwards)}
    assert len(sizes) == 1


def test_the_last_block_may_be_short():
    layout = plan({"w": (70, 16)}, 3, BlockAtomic(32))
    assert layout.row_bounds("w") == (0, 32, 64, 70)


def test_scalars_and_empty_tensors_have_owners():
    layout = plan({"scalar": (), "no rows": (0, 4), "hollow": (3, 0)}, 2)

    assert layout.shape("scalar") == ()
    assert [layout.row_bounds(name) for name in layout.names] == [(0, 1, 1), (0, 0, 0), (0, 3, 3)]
    assert [lane.numel for lane in plan({"hollow": (3, 0)}, 2).lanes] == [0]
    assert (plan({}, 2).lanes, plan({}, 2).shard_numel) == ((), 0)


def test_whole_tensors_are_not_padded_to_the_largest():
    layout = plan({"big": (64, 64), "a": (16, 16), "b": (16, 16)}, 4, TensorAtomic())

    (lane,) = layout.lanes
    assert [lane.boundary(rank) for rank in range(5)] == [0, 4096, 4352, 4608, 4608]
    assert layout.shard_numel == 4096
    assert layout.owner_loads() == (4096, 256, 256, 0)


def test_owners_follow_the_callers_cost():
    shapes = {"big": (64, 64), "slow": (4, 4), "other": (4, 4)}

    def cost(name, shape):
        return 10.0 if name == "slow" else 1.0

    layout = plan(shapes, 2, TensorAtomic(), cost=cost)

    assert owner(layout, "big") == owner(layout, "other") != owner(layout, "slow")
    assert layout.owner_loads(cost) == (10.0, 2.0)


def test_loads_balance_owners_across_groups():
    shapes, loads, owners = {"big": (512, 64), "small": (16, 64)}, [0] * 4, []
    for _ in range(8):
        layout = plan(shapes, 4, TensorAtomic(), loads=loads)
        loads = [old + new for old, new in zip(loads, layout.owner_loads(), strict=True)]
        owners.append(owner(layout, "big"))

    assert sorted(owners) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert max(loads) < 1.05 * min(loads)


@pytest.mark.parametrize(
    "rows, max_lanes, evenness", [(64, 2, [False]), (4096, 2, [True, False]), (4096, 1, [False])]
)
def test_cut_tensors_join_the_owners_lane_when_small_or_forced(rows, max_lanes, evenness):
    shapes = {"matrix": (1024, 1024), "table": (rows, 32)}

    layout = plan(shapes, 3, {"matrix": TensorAtomic()}, max_lanes)

    assert [lane.is_even for lane in layout.lanes] == evenness
    assert layout.placement("table") == RowAtomic()
    if len(evenness) == 1:
        assert layout.row_bounds("table") == (0, 0, rows // 2, rows)


def test_memory_does_not_grow_with_the_number_of_ranks():
    rng = random.Random(0)
    shapes = {f"t{i}": (rng.randint(1, 4096), 64 * (1 + i % 50)) for i in range(500)}
    peaks = []
    for world_size in 1_000, 1_000_000:
        tracemalloc.start()
        plan(shapes, world_size)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    assert peaks[1] < 2 * peaks[0]


def test_another_process_plans_and_hashes_alike_without_torch():
    shapes = CASES["layers"]["gemma3-27b"]
    layout = plan(shapes, 256, {"q": TensorAtomic(), "up": BlockAtomic(32)}, 3)
    hash(layout)  # A cached hash must not travel in the pickle.
    script = f"""
import pickle, sys
from mfsdp_layout import *
import mfsdp_layout._cli
ours = plan({shapes}, 256, {{"q": TensorAtomic(), "up": BlockAtomic(32)}}, 3)
assert pickle.load(sys.stdin.buffer) in {{ours}}
assert "torch" not in sys.modules
"""
    environment = {**os.environ, "PYTHONHASHSEED": "12345"}
    command = [sys.executable, "-c", script]
    subprocess.run(command, input=pickle.dumps(layout), env=environment, check=True, timeout=60)


def test_placements_are_values():
    placements = [RowAtomic(), BlockAtomic(2), BlockAtomic(3), TensorAtomic()]

    assert len({*placements, RowAtomic(), BlockAtomic(2), TensorAtomic()}) == 4
    assert all(isinstance(placement, Placement) for placement in placements)
    assert repr(placements[1]) == "BlockAtomic(block_size=2)"


@pytest.mark.parametrize("block_size", [0, -1, 2.0, True, "2"])
def test_bad_block_sizes_are_refused(block_size):
    with pytest.raises((TypeError, ValueError), match="block_size must be"):
        BlockAtomic(block_size)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"world_size": 0}, ValueError, "world_size must be at least 1, not 0"),
        ({"world_size": 2.0}, TypeError, "world_size must be an integer"),
        ({"max_lanes": 0}, ValueError, "max_lanes must be at least 1"),
        ({"shapes": [(2, 2)]}, TypeError, "map names to shapes"),
        ({"shapes": {3: (2,)}}, TypeError, "names must be strings"),
        ({"shapes": {"w": 4}}, TypeError, "shape of 'w' must be a sequence"),
        ({"shapes": {"w": (2, -1)}}, ValueError, "dimension of 'w' must be at least 0, not -1"),
        ({"shapes": {"w": (2, 1.5)}}, TypeError, "dimension of 'w' must be an integer, not 1.5"),
        ({"shapes": {"w": (2**40, 2**40)}}, ValueError, "too large"),
        ({"placement": RowAtomic}, TypeError, r"must be RowAtomic\(\)"),
        ({"placement": {"w": None}}, TypeError, "placement of 'w'"),
        ({"placement": {"v": RowAtomic()}}, ValueError, "'v', which is not in shapes"),
        ({"loads": [1]}, ValueError, "each of 2 ranks, not 1"),
        ({"loads": [1, -1]}, ValueError, "not negative"),
        ({"cost": {"w": 1}}, TypeError, "cost must be a function"),
        ({"cost": lambda *_: math.nan, "placement": TensorAtomic()}, ValueError, "cost of 'w'"),
    ],
)
def test_bad_arguments_are_refused(changes, error, message):
    plan({"w": (2, 2)}, 2)  # An equal-looking call in the cache must not excuse the bad one.
    with pytest.raises(error, match=message):
        plan(**{"shapes": {"w": (2, 2)}, "world_size": 2, **changes})


def test_bad_queries_are_refused():
    layout = plan({"w": (2, 2)}, 2)

    for rank in -1, 2:
        with pytest.raises(ValueError, match="rank must be"):
            layout.rows("w", rank)
    with pytest.raises(ValueError, match="boundaries 0 to 2, not -1"):
        layout.lanes[0].boundary(-1)
    with pytest.raises(KeyError, match="no tensor named 'v'"):
        layout.select(["v"])
    with pytest.raises(TypeError, match="several names"):
        layout.select("w")
    with pytest.raises(AttributeError):
        layout.shard_numel = 0
