"""With --kill-at, the demo prints the losses of a run that nothing interrupted."""

import os
import re
import subprocess
import sys

import pytest
import train
from test_demo import SMALL, losses_on, models, story  # noqa: F401 (fixtures)


def killed_run(folder, *arguments):
    """What it prints, and its (step, loss) lines."""
    (folder / "temporary").mkdir()
    done = subprocess.run(
        [sys.executable, train.__file__, *SMALL, *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"TMPDIR": str(folder / "temporary")},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stderr
    assert "exitcode: -9" in done.stderr, "torchrun reports the killed rank"
    assert not list(folder.glob("temporary/mfsdp-demo-*"))
    lines = re.findall(r"step +(\d+)/\d+ +loss (\S+)", done.stdout)
    return done.stdout, [(int(step), float(loss)) for step, loss in lines]


def assert_unbroken(lines, expected):
    assert {step for step, _ in lines} == set(range(1, len(expected) + 1))
    assert len(lines) <= len(expected) + 1
    for step, loss in lines:
        assert loss == pytest.approx(expected[step - 1], rel=1e-5), step


def test_the_loss_curve_goes_on_from_a_snapshot(tmp_path):
    options = ["--steps", 8, "--optimizer", "muon", "--quantize", "mxfp8"]

    printed, lines = killed_run(tmp_path, *options, "--kill-at", 5)

    assert re.search("Killing rank 1 at step 5.*restored step [34] from", printed, re.DOTALL)
    assert_unbroken(lines, losses_on(2, *options))


def test_fine_tuning_with_dropout_and_checkpoints(tmp_path, models, story):  # noqa: F811
    options = ["--model", models / "dropout", "--data", story, "--lr", 0.01, "--steps", 8]
    options += ["--optimizer", "adamw8bit"]

    printed, lines = killed_run(tmp_path, *options, "--save-every", 3, "--kill-at", 6)

    assert re.search("Resuming from step 3.*restored step [45] from", printed, re.DOTALL)
    assert_unbroken(lines, losses_on(2, *options, "--checkpoint", tmp_path / "unbroken"))
    assert (tmp_path / "checkpoints/dropout/step-8").is_dir()
