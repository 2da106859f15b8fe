"""`mfsdp-layout plan` predicts the simulated GPU's peak and traffic, on models of four blocks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.simulated

# Between them they peak in the loss, in a block and in the last reduction.
CASES = ["8b-node", "8b-node-short", "8b-hsdp", "70b-256", "llama", "llama-zero1"]


def test_the_peak_is_within_a_tenth_and_the_traffic_within_a_hundredth():
    script = Path(__file__).with_name("plan_cases.py")
    done = subprocess.run(
        [sys.executable, script, "--layers=4", *CASES],
        env=os.environ | {"SIMULATED_GPU_DRY": "1"},
        capture_output=True,
        text=True,
        timeout=250,
    )
    assert done.returncode == 0, done.stderr
    rows = list(map(json.loads, done.stdout.splitlines()))

    assert [row["case"] for row in rows] == CASES
    for row in rows:
        assert row["planned_peak"] == pytest.approx(row["peak"], rel=0.1), row
        assert row["planned_sent"] == pytest.approx(row["sent"], rel=0.01), row
