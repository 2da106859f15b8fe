"""The example and the benchmark, as users start them."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from bench_commands import TORCHRUN, output_of, run_alone
from manual import ROOT
from sync_harness import free_address


def test_the_example_generates_from_each_new_version():
    address = free_address()

    def start(role, ranks):
        options = f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --nproc-per-node {ranks} --"
        launcher = [*TORCHRUN, *options.split()]
        line = f"{ROOT / 'examples' / 'weight_sync.py'} {role} {address} --steps 35"
        return output_of(run_alone(line, launcher))

    with ThreadPoolExecutor(2) as threads:
        trained, served = threads.map(start, ("train", "serve"), (2, 1))
    steps = re.findall(r"step (\d+): loss \S+ sent", trained)
    texts = dict(re.findall(r"version (\d+): (.*)", served))
    assert steps == list(texts) == ["10", "20", "30", "35"]
    # Of an untrained model's bytes, more than half are not ASCII.
    assert texts["35"].count("\\") < 10, texts


def test_the_benchmark_runs_on_two_hosts():
    probe = ["unshare", "--map-root-user", "--net", "true"]
    if sys.platform != "linux" or subprocess.run(probe, check=False).returncode:
        pytest.skip("Needs user namespaces.")
    line = "mfsdp-reshard bench --case weight-sync --ranks 4 --shrink 30 --repeats 1 --json"
    result = json.loads(output_of(run_alone(line)))["weight-sync"]
    sent = {name: row["bytes_moved"] for name, row in result["rows"].items()}
    assert sent["dense"] == sent["full_tensor + broadcast"] == 2 * result["parameters"]
    assert 0 < sent["deltas, lr 1e-6"] < 0.15 * sent["dense"] < sent["deltas, lr 1e-4"]
