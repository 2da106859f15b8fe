"""`mfsdp-comm preflight` on two nodes of MORI's stand-in, each with two simulated GPUs."""

import functools
import json
import os
import sys
import time
from unittest import mock

import pytest
import torch.distributed as dist
from click.testing import CliRunner
from device_harness import DEVICE
from mfsdp_comm._tools import job
from mfsdp_comm._tools.preflight import command, probe
from mfsdp_comm.testing import RankPool
from mfsdp_comm_mori import _drivers
from mori_node_stand_in import CREATE_CCQE, LINK_LOCAL, Nic
from mori_stand_in import HierAllGather, installed

pytestmark = [
    pytest.mark.simulated,
    pytest.mark.skipif(sys.platform != "linux", reason="only a fork inherits the stand-in"),
]


@functools.cache
def leave_the_group():
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    return rank


def run_rank(line, folder, ranks_per_node, change, environment):
    """`change` is applied to the last node."""
    rank = leave_the_group()
    node, local_rank = divmod(rank, ranks_per_node)
    ours = job.Job(rank, 4, local_rank, f"node {node}", DEVICE, folder / "store")
    with (
        installed(**environment) as mori,
        pytest.MonkeyPatch.context() as patch,
        mock.patch.object(probe, "_USUAL_BYTES", 64 << 10),  # As little for each of many ranks.
        mock.patch.object(command, "launch", lambda main, *_: main(ours)),
        mock.patch.object(probe, "start_method", lambda _: "fork"),
    ):
        mori.node, mori.machine.cache = node, folder / f"jit-{node}"
        if change is not None and node == 3 // ranks_per_node:
            change(mori.machine, patch)
        result = CliRunner().invoke(command.preflight, line.split(), catch_exceptions=False)
    return result.exit_code, result.stdout


@pytest.fixture(scope="module")
def pool():
    with RankPool(4, timeout=200) as pool:
        yield pool


@pytest.fixture
def preflight(pool, tmp_path):
    def run(arguments="--size 64K", change=None, ranks_per_node=2, **environment):
        (tmp_path / "store").unlink(missing_ok=True)
        line = f"--backend mori --json --device {DEVICE} {arguments}"
        results = pool.run(run_rank, line, tmp_path, ranks_per_node, change, environment)
        report = json.loads(results[0][1])
        assert {status for status, _ in results} == {int(not report["ok"])}
        return report

    return run


def causes(report):
    return "\n".join(failure["cause"] for failure in report["failures"])


@pytest.mark.parametrize("workspace", ["auto", "compact", "plain"])
def test_passes_with_every_workspace(preflight, workspace):
    report = preflight(MFSDP_MORI_WORKSPACE=workspace)
    assert report["passed"][1:] == [
        "collectives within the node, on mori: node 0",
        "collectives within the node, on mori: node 1",
        "collectives across nodes, on mori: all nodes",
    ], causes(report)


def break_the_sliced_path(node, patch):
    real = HierAllGather.__call__

    def call(self, shard, output, count, stream):
        done = real(self, shard, output, count, stream)
        if shard.nbytes >= _drivers.SLICE_MIN_BYTES:
            output[:4].zero_()
        return done

    patch.setattr(HierAllGather, "__call__", call)


def test_runs_the_path_of_large_layers(preflight):
    (failure,) = preflight("--timeout 180", break_the_sliced_path)["failures"]
    assert (failure["check"], failure["ranks"]) == ("collectives across nodes", [2, 3])
    assert "gave wrong bits" in failure["cause"]


@pytest.mark.parametrize(
    "environment, cause",
    [
        ({"MFSDP_MORI_WORKSPACE": "compact"}, "on a single node"),
        ({"MFSDP_MORI_MODE": "host_proxy"}, "only a whole job"),
    ],
)
def test_refuses_what_training_under_hsdp_would(preflight, environment, cause):
    assert cause in causes(preflight("--size 64K --hsdp", **environment))


def test_refuses_a_shard_group_on_the_upper_gpus(preflight):
    (failure,) = preflight("--size 64K --shard-ranks 2", ranks_per_node=4)["failures"]
    assert failure["ranks"] == [2, 3] and "must use GPU 0, but it uses GPU 2" in failure["cause"]


def compile_slowly(node, patch):
    node.while_compiling = lambda: time.sleep(600)


def test_running_out_of_time_while_compiling_leaves_no_lock(preflight, tmp_path):
    report = preflight("--size 64K --timeout 5", compile_slowly, ranks_per_node=4)
    assert "did not finish within 5 s" in causes(report)
    assert list(tmp_path.rglob("*.flock")) and not list(tmp_path.rglob("*.lock"))
    assert preflight(ranks_per_node=4)["ok"]


def test_names_a_stale_lock(preflight, tmp_path):
    lock = tmp_path / "jit-1" / ".shmem_kernels.hsaco.lock"
    lock.parent.mkdir()
    lock.touch()
    os.utime(lock, (0, 0))
    (failure,) = preflight()["failures"]
    assert failure["node"] == "node 1" and str(lock) in failure["cause"]


DIFFERENCES = {
    "amd-mori": lambda node: setattr(node, "mori_version", "1.2.5"),
    "ROCm": lambda node: (node.folder / ".info" / "version").write_text("7.1.1"),
    "NIC firmware": lambda node: node.plug_in(Nic(firmware="1.117.5-a-77")),
    "NIC library": lambda node: setattr(node, "ionic_build", b"another"),
    "GID type": lambda node: node.plug_in(Nic(gids=(LINK_LOCAL,))),
    "CCQE": lambda node: setattr(node, "ionic_symbols", node.ionic_symbols - {CREATE_CCQE}),
}


def differ_in(fact, node, patch):
    DIFFERENCES[fact](node)


@pytest.mark.parametrize("fact", DIFFERENCES)
def test_fails_if_nodes_differ(preflight, fact):
    (failure,) = preflight(change=functools.partial(differ_in, fact))["failures"]
    assert failure["node"] == "node 1" and f"Its mori: {fact} is" in failure["cause"]


def test_fails_if_all_nodes_have_the_same_bad_gid(preflight):
    assert "has no GID 2" in causes(preflight(MORI_IB_GID_INDEX="2"))


@pytest.mark.parametrize("visible, expected", [(8, list(range(8))), (4, [0, 0, 1, 1, 2, 2, 3, 3])])
def test_ranks_that_see_only_their_groups_gpus_take_them_in_order(visible, expected, monkeypatch):
    for module in (job, command):
        monkeypatch.setattr(module, "device_count", lambda _: visible)
    jobs = [job.Job(rank, 8, rank, "node", DEVICE, None) for rank in range(8)]
    assert [command.Shards(4, 2).place(each, 8).device.index for each in jobs] == expected
