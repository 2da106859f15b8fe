"""Measures the planner's padding and speed: python packages/mfsdp-layout/benchmarks/padding.py"""

import json
import math
import random
import time
import tracemalloc
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean, mean

import click
from bounds import optimal_single_lane, two_lane_floor
from mfsdp_layout import BlockAtomic, plan

Shapes = Mapping[str, Sequence[int]]


def timed_plan(shapes: Shapes, world_size: int, block_size: int, lanes: int) -> tuple[int, float]:
    """Shard size and seconds. No two calls here are alike, so none is answered from the cache."""
    start = time.perf_counter()
    layout = plan(shapes, world_size, BlockAtomic(block_size), lanes)
    return layout.shard_numel, time.perf_counter() - start


def tensors_of(shapes: Shapes, block_size: int) -> list[tuple[int, int]]:
    return [(math.prod(s), min(block_size, s[0]) * math.prod(s[1:])) for s in shapes.values()]


def real_layers(each_case: bool) -> None:
    data = json.loads(Path(__file__).with_name("cases.json").read_text())
    ratios: dict[str, list[float]] = {}
    slowest = dict.fromkeys((1, 2, 3), 0.0)
    above_megatron = 0
    for case in data["cases"]:
        shapes, ranks, block = data["layers"][case["layer"]], case["world_size"], case["block_size"]
        sizes = {"Megatron": case["megatron_padded"], "per parameter": case["per_parameter"]}
        for lanes in slowest:
            sizes[f"max_lanes={lanes}"], seconds = timed_plan(shapes, ranks, block, lanes)
            slowest[lanes] = max(slowest[lanes], seconds)
        sizes["floor of two even lanes"] = two_lane_floor(tensors_of(shapes, block), ranks)
        above_megatron += sizes["max_lanes=2"] > sizes["Megatron"]
        for label, size in sizes.items():
            ratios.setdefault(label, []).append(size / case["lower_bound"])
        if each_case:
            cells = ", ".join(f"{label} {values[-1]:.3f}" for label, values in ratios.items())
            print(f"{case['layer']}, blocks of {block}, {ranks} ranks: {cells}")

    print(f"Shard size over the lower bound, {len(data['cases'])} cases (geometric mean, worst)")
    for label, values in ratios.items():
        print(f"  {label:24} {geometric_mean(values):.3f} {max(values):6.2f}")
    print(f"Cases above Megatron: {above_megatron}")
    for lanes, seconds in slowest.items():
        print(f"Slowest plan with max_lanes={lanes}: {seconds * 1000:.1f} ms")


def many_tensors() -> None:
    rng = random.Random(0)
    shapes = {f"t{i}": (rng.randint(1, 4096), 64 * (1 + i % 50)) for i in range(10_000)}
    total = sum(map(math.prod, shapes.values()))
    size, seconds = timed_plan(shapes, 16_384, 1, 2)
    print(
        f"10,000 tensors of 50 widths on 16,384 ranks: {seconds:.2f} s, "
        f"{size * 16_384 / total:.2f} times the lower bound"
    )
    for ranks in 1_024, 65_536:
        tracemalloc.start()
        plan(shapes, ranks)
        print(f"  peak memory on {ranks:,} ranks: {tracemalloc.get_traced_memory()[1] >> 20} MiB")
        tracemalloc.stop()


def tiny_inputs(count: int = 500) -> None:
    rng = random.Random(0)
    ratios = []
    for _ in range(count):
        ranks, block = rng.randint(2, 5), rng.randint(1, 3)
        shapes = {
            f"t{i}": (rng.randint(1, 9), rng.choice([1, 3, 8, 16, 24, 32, 48, 80]))
            for i in range(rng.randint(2, 5))
        }
        optimum = optimal_single_lane(tensors_of(shapes, block), ranks)
        ratios.append(plan(shapes, ranks, BlockAtomic(block), 1).shard_numel / optimum)
    print(
        f"One lane over the brute-force optimum, {count} tiny inputs: equal on {ratios.count(1)}, "
        f"mean {mean(ratios):.3f}, worst {max(ratios):.2f}"
    )


@click.command(help=__doc__)
@click.option("--each-case", is_flag=True, help="Also print every case of cases.json.")
def main(each_case: bool) -> None:
    real_layers(each_case)
    many_tensors()
    tiny_inputs()


if __name__ == "__main__":
    main()
