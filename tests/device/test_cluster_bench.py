"""The cluster benchmark, on models of two blocks."""

import json
import subprocess
import sys

import pytest
import torch

simulated_gpu = pytest.importorskip("simulated_gpu")
pytestmark = pytest.mark.simulated

BLOCK, EMBEDDING = 218_112_000, 525_336_576
SHARD = (2 * BLOCK + 2 * EMBEDDING) // 8


def bench(*arguments):
    command = [sys.executable, "-m", "cluster_bench", "--layers=2", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def test_offload_is_counted_for_both_engines_and_touches_no_large_memory():
    done = bench("8b-offload", "--engine=fsdp2", "--engine=mfsdp", "--profile", "--json")
    assert done.returncode == 0, done.stderr
    theirs, ours = json.loads(done.stdout)

    assert ours["speed_up"] == theirs["seconds"] / ours["seconds"]
    assert ours["peak_ratio"] == ours["peak_bytes"] / theirs["peak_bytes"]
    for row in (theirs, ours):
        profile = row["profile"]
        work = [pair for stream in profile["streams"].values() for pair in stream.items()]
        busy = sum(each["seconds"] for each in profile["streams"]["0"].values())
        assert busy + sum(profile["idle"].values()) == pytest.approx(row["seconds"])
        assert sum(each["count"] for _, each in work) == row["kernels"] + row["collectives"]
        blocks = profile["peak"]["blocks"]
        assert sum(each["count"] * each["bytes"] for each in blocks) == row["peak_bytes"]
        gradients = sum(each["bytes"] for name, each in work if name.startswith("copy to p"))
        assert gradients == pytest.approx(4 * SHARD, rel=0.01)
        assert profile["host_bytes"]["_fused_adamw_"] == pytest.approx(28 * SHARD, rel=0.01)
        assert row["host_waits"] > 0
        assert row["resident_bytes"] < 8 * SHARD  # half of the weights, gradients and moments


def test_a_failed_engine_is_named_and_the_others_still_report():
    engines = ["--engine=floor", "--engine=mfsdp"]
    done = bench("8b-node-short", *engines, "--profile", '--root-options={"unknown": 1}')

    _, floor, ours, *profile = done.stdout.splitlines()
    assert done.returncode == 1
    assert floor.split()[:2] == ["8b-node-short", "floor"] and float(floor.split()[2]) > 0
    assert "mfsdp   failed: TypeError" in ours and "unknown" in ours
    assert any("memory peaks at" in line for line in profile)


def test_kernel_bytes_count_side_streams_and_both_directions_of_an_update():
    x, y = torch.ones(1000, device="sim"), torch.ones(1000, device="sim")
    pinned = torch.ones(1000, dtype=torch.float64, pin_memory=True)
    torch.sim.synchronize()

    def moved(work):
        with torch.sim.Stream():
            return simulated_gpu.measure(work)["kernel_bytes"] / 1000

    assert moved(lambda: x.copy_(y)) == moved(x.neg_) == 8
    assert moved(lambda: x + y) == moved(lambda: x.add_(y)) == 12
    assert moved(lambda: x.copy_(pinned, non_blocking=True)) == 8 + 8 + 4
