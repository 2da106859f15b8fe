"""Rehearses the probes on the simulated GPU, and tests what runs them."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from gpu_probes import ROOT
from gpu_probes.catalog import STAGES, Probe, Stage, on_several_ranks
from gpu_probes.runner import run

pytestmark = [pytest.mark.simulated, pytest.mark.timeout(1800)]
PROBES = [probe for stage in STAGES for probe in stage.probes]
COMMAND = [sys.executable, ROOT / "tests" / "gpu_probes", "--installed"]


def finished(*command, **environment):
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory):
    """The whole command on a machine with one GPU, with limits that suit a CPU."""
    path = tmp_path_factory.mktemp("rehearsal") / "report.json"
    options = ["--simulated", "--patience", "5", "--report", path]
    done = finished(*COMMAND, *options, SIMULATED_GPU_COUNT="1")
    return done, json.loads(path.read_text())


@pytest.mark.parametrize("probe", PROBES, ids=lambda probe: probe.name)
def test_rehearsal(rehearsal, probe):
    result = rehearsal[1]["probes"][probe.name]
    if probe.name == "demo-model" and result["verdict"] == "skipped":
        pytest.skip(result["reason"])
    assert result["verdict"] == "passed", json.dumps(result, indent=1)
    if probe.ranks > 1:
        assert result["figures"]["transport"] == "simcl"
        assert result["figures"]["gpus"] == [0] * probe.ranks


def test_the_report_says_that_it_is_simulated(rehearsal):
    done, report = rehearsal
    lines = done.stdout.splitlines()

    assert (done.returncode, report["verdict"]) == (0, "passed"), done.stdout
    assert all("SIMULATED" in text for text in (lines[0], lines[-1], report["device"]))
    for engine in ("mfsdp", "fsdp2"):
        few, many = (report["probes"][f"llama-8b-{n}"]["figures"][engine] for n in (8, 512))
        assert few["step_ms"] > 0
        assert few["peak_reserved_mib"] >= few["peak_allocated_mib"] > few["idle_allocated_mib"]
        assert few["idle_allocated_mib"] > many["idle_allocated_mib"]


def test_the_time_limits_fit_ten_minutes():
    assert sum(stage.seconds for stage in STAGES) <= 540


def test_the_simulated_gpu_does_not_pass_for_a_real_one(tmp_path):
    done = finished(*COMMAND, "--patience", "5", "--report", tmp_path / "report.json")

    assert done.returncode == 1
    assert "finds no NVIDIA GPU" in done.stdout
    results = json.loads((tmp_path / "report.json").read_text())["probes"]
    assert [name for name in results if results[name]["verdict"] != "not run"] == ["machine"]


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("--only pigeon", "no probe matches 'pigeon'. Choose from machine, "),
        ("--only demo -k contract", "not for pytest"),
        ("--patience 0", "must be a positive number"),
        ("--report /dev/null/report.json", "Give --report another file"),
    ],
)
def test_bad_options_are_refused(arguments, cause):
    done = finished(*COMMAND, *arguments.split())

    assert done.returncode and cause in done.stderr


def test_other_arguments_go_to_pytest():
    done = finished(*COMMAND, "--simulated", "--collect-only", "-q", "-k", "contract")

    assert "test_keeps_the_contract[nvidia-torch]\n\n1/" in done.stdout


def succeed(rank):
    return {"answer": 42}


def fail(rank):
    if rank.index == rank.size - 1:
        raise ValueError("No crows today.")
    time.sleep(1000)


def crash(rank):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(rank):
    child = subprocess.Popen(["sleep", "1000"])
    Path("pids.new").write_text(f"{os.getpid()} {child.pid}")
    Path("pids.new").rename("pids")
    child.wait()


def here(function, name=None, **options):
    return Probe(name or function.__name__, f"{__name__}:{function.__name__}", **options)


MISHAPS = [
    Stage(100, [here(fail, ranks=2), here(crash), here(fail, "transport", counts=False)]),
    Stage(5, [here(hang)]),
    Stage(200, [here(succeed), *on_several_ranks(2, "hsdp", "reshard")]),
]
THEIRS = [Stage(100, [here(fail, counts=False), here(succeed)]), Stage(1000, [here(hang)])]


def run_stages(stages):
    sys.exit(run(stages, Path("report.json"), simulated=True, patience=1))


def start(stages, folder):
    program = f"from {__name__} import *; run_stages({stages})"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen([sys.executable, "-c", program], cwd=folder, env=environment)


def wait_until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def wait_for_the_hang_to_end(folder):
    def has_ended(pid):
        try:
            return "zombie" in Path(f"/proc/{pid}/status").read_text()
        except OSError:
            return True

    wait_until(lambda: all(map(has_ended, (folder / "pids").read_text().split())))


def test_the_run_goes_on_after_a_failure_a_crash_and_a_hang(tmp_path):
    assert start("MISHAPS", tmp_path).wait() == 1

    report = json.loads((tmp_path / "report.json").read_text())
    results = report["probes"]
    assert report["verdict"] == "failed"
    assert results["fail"]["reason"] == "ValueError: No crows today."
    assert results["fail"]["seconds"] < 100
    assert results["crash"]["reason"] == "Rank 0 died with exit code -9"
    assert results["hang"]["verdict"] == "timed out"
    assert any(line.endswith(" in hang") for line in results["hang"]["output"]["rank 0"])
    wait_for_the_hang_to_end(tmp_path)
    assert results["succeed"]["figures"] == {"answer": 42}
    # With `transport` failed they turn to gloo, and with GPUs to spare each rank has its own.
    assert results["hsdp-2"]["figures"] == {"transport": "cpu:gloo,sim:gloo", "gpus": [0, 1]}
    assert results["reshard-2"]["verdict"] == "skipped"


def test_a_failure_that_is_not_ours_is_only_recorded(tmp_path):
    assert start("THEIRS[:1]", tmp_path).wait() == 0

    result = json.loads((tmp_path / "report.json").read_text())["probes"]["fail"]
    assert (result["verdict"], result["counts"]) == ("failed", False)


def test_a_killed_run_leaves_a_report_and_no_process(tmp_path):
    with start("THEIRS", tmp_path) as runner:
        try:
            wait_until((tmp_path / "pids").exists)
        finally:
            runner.kill()

    wait_for_the_hang_to_end(tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["verdict"] == "unfinished"
    assert [each["verdict"] for each in report["probes"].values()] == [
        "failed",
        "passed",
        "not run",
    ]
