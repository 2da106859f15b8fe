"""Stacked experts, whose rows are whole experts, beside what FSDP2 would allocate for them."""

import hashlib
import json
import math
import random
from pathlib import Path

import pytest
from mfsdp_layout import BlockAtomic, RowAtomic, TensorAtomic, plan

DENSE = json.loads((Path(__file__).parents[1] / "benchmarks" / "cases.json").read_text())["layers"]


def attention(hidden, query, key):
    return [(query, hidden), (key, hidden), (key, hidden), (hidden, query), (hidden,), (hidden,)]


def latent_attention(hidden, out):
    query = [(1536, hidden), (1536,), (out * 3 // 2, 1536)]
    return [*query, (576, hidden), (512,), (2 * out, 512), (hidden, out), (hidden,), (hidden,)]


def experts(count, hidden, ffn):
    return [(count, hidden), (count, 2 * ffn, hidden), (count, hidden, ffn)]


def mlp(hidden, ffn):
    return [(ffn, hidden), (ffn, hidden), (hidden, ffn)]


def biases(count, hidden, ffn):
    return [(count,), (count, 2 * ffn), (count, hidden), (4096,), (512,), (512,), (hidden,), (64,)]


def named(*parts):
    return {f"t{at}": shape for at, shape in enumerate(shape for part in parts for shape in part)}


BLOCKS = {
    "Mixtral-8x7B": named(attention(4096, 4096, 1024), experts(8, 4096, 14336)),
    "Qwen3-30B-A3B": named(attention(2048, 4096, 512), experts(128, 2048, 768), [(128,)] * 2),
    "DeepSeek": named(latent_attention(7168, 16384), experts(256, 7168, 2048), mlp(7168, 2048)),
    "gpt-oss": named(attention(2880, 4096, 512), experts(32, 2880, 2880), biases(32, 2880, 2880)),
}


def fsdp2_shard(shapes, ranks):
    """What FSDP2 allocates on every rank, and fills on the first."""
    return sum(math.ceil(rows / ranks) * math.prod(rest) for rows, *rest in shapes.values())


def check_beside_fsdp2(shapes, ranks):
    layout, most = plan(shapes, ranks, max_lanes=None), 1.02 * fsdp2_shard(shapes, ranks)
    assert sum(lane.numel for lane in layout.lanes) <= most * ranks, (ranks, shapes)
    assert layout.shard_numel <= most, (ranks, shapes)
    if (two := plan(shapes, ranks, max_lanes=2)).shard_numel <= most:
        assert layout == two, (ranks, shapes)


@pytest.mark.parametrize("model", BLOCKS)
def test_real_blocks_are_within_two_percent_of_fsdp2_on_any_number_of_ranks(model):
    for ranks in range(2, 1025):
        check_beside_fsdp2(BLOCKS[model], ranks)


def test_random_blocks_are_within_two_percent_of_fsdp2():
    rng = random.Random(0)
    for _ in range(300):
        count = rng.choice([4, 8, 16, 32, 60, 64, 72, 128, 160, 256, 384, 512])
        hidden = rng.choice([1024, 1536, 2048, 2560, 2880, 4096, 5120, 6144, 7168])
        ffn = rng.choice([512, 768, 1024, 1408, 1536, 2048, 2880, 6400, 14336])
        query = 128 * rng.choice([16, 32, 40, 64, 96, 128])
        unfused = [(count, *shape) for shape in mlp(hidden, ffn)]
        shapes = named(
            rng.choice([attention(hidden, query, 512), latent_attention(hidden, query)]),
            rng.choice([experts(count, hidden, ffn), unfused]),
            rng.choice([[], mlp(hidden, ffn * rng.choice([1, 2, 4]))]),
            rng.choice([[], biases(count, hidden, ffn)]),
        )
        near = [count // 2, count, count + rng.randint(-2, 3)]
        ranks = rng.choice([*near, rng.randint(2, 1024), 2 ** rng.randint(1, 10)])
        check_beside_fsdp2(shapes, ranks)


def test_the_search_goes_on_past_a_third_lane_that_saves_nothing():
    shapes = named(attention(2880, 8192, 256), experts(256, 2880, 1408), mlp(2880, 2816))
    check_beside_fsdp2(shapes, 256)
    assert len(plan(shapes, 256, max_lanes=None).lanes) == 4


@pytest.mark.parametrize("max_lanes, lanes", [(1, 1), (2, 2), (3, 3), (None, 3)])
def test_a_given_max_lanes_is_respected(max_lanes, lanes):
    assert len(plan(BLOCKS["Mixtral-8x7B"], 8, max_lanes=max_lanes).lanes) <= lanes


def test_whole_tensors_do_not_take_the_experts_lanes():
    shapes = BLOCKS["Mixtral-8x7B"]
    matrices = {name: TensorAtomic() for name, shape in shapes.items() if len(shape) == 2}
    layout = plan(shapes, 8, matrices, max_lanes=None)
    assert sum(lane.numel for lane in layout.lanes) < 1.02 * sum(map(math.prod, shapes.values()))


@pytest.mark.parametrize("placement", [RowAtomic(), BlockAtomic(32)], ids=str)
def test_groups_without_stacks_get_no_further_lane(placement):
    widths = {f"t{width}": (4096, width) for width in (1001, 1003, 1007)}
    assert len(plan(widths, 64, placement, 3).lanes) == 3
    for shapes in (widths, *DENSE.values()):
        for ranks in 8, 64, 1024:
            assert plan(shapes, ranks, placement, None) == plan(shapes, ranks, placement, 2)


def test_two_lanes_give_the_layouts_of_the_first_release():
    """Users who saved plain local tensors need the same rows again."""
    layouts = [plan(each, 2**n, max_lanes=2) for each in BLOCKS.values() for n in range(1, 11)]
    digest = hashlib.sha256("".join(each.to_json() for each in layouts).encode()).hexdigest()
    assert digest[:16] == "565ff83b073f5e24"


@pytest.mark.parametrize("width", [128, 2880, 4096])
def test_a_lone_norm_gives_no_rank_16_elements_more_than_fsdp2_does(width):
    for ranks in 2, 7, 64, 512, 1024:
        assert plan({"weight": (width,)}, ranks).shard_numel < math.ceil(width / ranks) + 16
