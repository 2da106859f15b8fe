"""DeepSpeed's ZeRO-3 in `mfsdp-fsdp2 bench`. `./nox -s deepspeed` installs it and runs these."""

import importlib.util
import json
import subprocess
import sys

import pytest
from click.testing import CliRunner
from mfsdp_fsdp2._cli import main

SMALL = ["bench", "--workload=many-small", "--layers=2", "--steps=3"]


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="run ./nox -s deepspeed")
def test_zero3_runs_by_default_and_has_the_losses_of_ddp():
    command = [sys.executable, "-m", "mfsdp_fsdp2", *SMALL, "--json"]

    done = subprocess.run(command, capture_output=True, text=True, timeout=240)

    assert done.returncode == 0, done.stderr
    assert "left out" not in done.stderr
    (comparison,) = json.loads(done.stdout)["workloads"]  # None of DeepSpeed's logs are in it.
    rows = {row["engine"]: row for row in comparison["engines"]}
    assert rows["zero3"]["backend"] == "gloo"
    assert len(rows["zero3"]["losses"]) == 4
    assert rows["zero3"]["losses"] == pytest.approx(rows["ddp"]["losses"], rel=1e-5)


def test_naming_zero3_without_deepspeed_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)

    result = CliRunner().invoke(main, [*SMALL, "--engine=zero3"])

    assert result.exit_code == 2
    assert "pip install deepspeed" in result.stderr


@pytest.mark.parametrize("other", ["--fake-ranks=8", "--workload=llama-8b"])
def test_zero3_is_refused_where_it_would_be_no_fair_peer(other):
    result = CliRunner().invoke(main, ["bench", "--engine=zero3", other])

    assert result.exit_code == 2
    assert "only for fp32 workloads on real CPU ranks" in result.stderr
