"""The demo on two ranks of the simulated GPU. The probes in gpu_probes/ run it on real ones."""

import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import train
from demo.job import prepare
from demo.options import parse_options
from device_harness import DEVICE, device_ranks
from mfsdp_comm.testing import ranks

pytestmark = pytest.mark.simulated
SMALL = ["--batch-size", "4", "--context", "16", "--sample", "2"]


def run_demo(arguments):
    options = parse_options([*SMALL, "--ranks", str(dist.get_world_size()), *map(str, arguments)])
    index = None if options.device == "cpu" else dist.get_rank()
    return train.train(prepare(options), torch.device(options.device, index))


def unsharded_cpu_losses(*arguments):
    return ranks(1).run(run_demo, ["--unsharded", "--steps", 4, *arguments])[0]


def test_the_script_trains_saves_and_resumes(tmp_path):
    def output(steps):
        options = ["--device", DEVICE, "--checkpoint", "state", "--steps", str(steps)]
        command = [sys.executable, train.__file__, *SMALL, *options]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr
        return done.stdout

    before, after = output(2), output(4)

    assert re.match(r"Training .* on sim \(.*[Ss]imulated.*\), sharded over 2 ranks", before)
    assert "Resuming from step 2" in after
    assert re.search(r"per rank \(allocated on sim\): [1-9]\d* MiB, [1-9]\d* MiB\nSample:", after)
    losses = [float(loss) for loss in re.findall(r"loss (\S+) .* tokens/s", before + after)]
    assert losses == pytest.approx(unsharded_cpu_losses(), rel=1e-5)


@pytest.mark.parametrize(
    "option",
    [
        "--optimizer adamw8bit",
        "--optimizer muon",
        "--quantize mxfp8",
        "--quantize fp8",
        "--backend torch",
    ],
)
def test_each_option_resumes_with_the_losses_of_a_run_on_the_cpu(option, tmp_path):
    saving = ["--device", DEVICE, "--checkpoint", tmp_path, *option.split(), "--steps"]

    before, after = (device_ranks(2).run(run_demo, [*saving, steps])[0] for steps in (2, 4))

    if option.startswith("--optimizer"):
        expected = unsharded_cpu_losses(*option.split())
    else:
        expected = ranks(2).run(run_demo, ["--steps", 4, *option.split()])[0]
    assert before + after == pytest.approx(expected, rel=1e-4)
