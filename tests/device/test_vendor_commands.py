"""`mfsdp-comm preflight` and `bench` on the vendors' stand-ins, which forked ranks inherit."""

import json
import multiprocessing
import os
import sys
from functools import partial
from unittest import mock

import mori_stand_in
import nccl_stand_in
import pytest
import torch.distributed as dist
from device_harness import DEVICE
from mfsdp_comm._cli import main
from mfsdp_comm.testing import RankPool

pytestmark = [
    pytest.mark.simulated,
    pytest.mark.skipif(sys.platform != "linux", reason="only there are the ranks forked"),
]

STAND_INS = {
    "nccl": partial(nccl_stand_in.for_backend, "nccl"),
    "rccl_sdma": partial(nccl_stand_in.for_backend, "rccl_sdma"),
    "mori": mori_stand_in.installed,
}


def run_command(line, backend, output):
    fork = multiprocessing.get_context("fork")  # Unlike a real GPU, the simulated one survives it.
    options = f"--backend {backend} --device {DEVICE} --ranks 2 --size 64K"
    with (
        STAND_INS[backend](),
        mock.patch("multiprocessing.get_context", return_value=fork),
        output.open("w") as file,
        pytest.raises(SystemExit) as stopped,
    ):
        os.dup2(file.fileno(), 1)
        main(f"{line} {options}".split())
    assert stopped.value.code == 0, output.read_text()
    return output.read_text()


@pytest.fixture(scope="module")
def launcher():
    with RankPool(1) as pool:
        pool.run(dist.destroy_process_group)
        yield pool


@pytest.mark.parametrize("backend", STAND_INS)
def test_preflight_passes(launcher, backend, tmp_path):
    (output,) = launcher.run(run_command, "preflight", backend, tmp_path / "output")
    assert f"ok      collectives within the node, on {backend}" in output


@pytest.mark.parametrize("backend", STAND_INS)
def test_bench_times_both_operations(launcher, backend, tmp_path):
    line = "bench --json --seconds 1e-3"
    (output,) = launcher.run(run_command, line, backend, tmp_path / "output")
    rows = [row for row in json.loads(output)["results"] if row["contender"] == backend]
    assert [row["operation"] for row in rows] == ["all_gather", "reduce_scatter"]
