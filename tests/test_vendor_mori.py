"""The real `mori` backend on MORI's stand-in."""

import os
import sys
from datetime import timedelta
from unittest import mock

import mori_stand_in
import pytest
import torch
import torch.distributed as dist
from fsdp_harness import BF16, mesh_2d, on_ranks
from mfsdp_comm import Backend, CommunicationError, open_backend, shared_backend
from mfsdp_comm.testing import check_contract, ranks
from mfsdp_comm_mori import MoriBackend, _drivers, _gatherer, _machine, _torch_compat
from mfsdp_fsdp2 import fully_shard, summary
from mori_stand_in import MIB, installed
from torch.distributed.device_mesh import init_device_mesh
from vendor_suite import (
    Trainer,
    check_registered_collectives,
    shard_stock,
    start_gather,
    two_lane_net,
)

CPU = torch.device("cpu")
GIB = 1 << 30
SETUPS = {
    "one node": {},
    "plain": {"ranks_per_node": 1},
    "compact": {"ranks_per_node": 1, "MFSDP_MORI_WORKSPACE": "compact"},
    "host proxy": {"ranks_per_node": 1, "MFSDP_MORI_MODE": "host_proxy"},
    "host proxy on one node": {"MFSDP_MORI_MODE": "host_proxy"},
}
every_setup = pytest.mark.parametrize("setup", SETUPS)


def world():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def small_slices():
    """Sends the shards of a tiny model down the path for large ones."""
    return mock.patch.object(_drivers, "SLICE_MIN_BYTES", 64)


def gather_once(backend, shard_bytes=64):
    memory = torch.empty(shard_bytes * backend.world_size, dtype=torch.uint8)
    start_gather(backend, memory, shard_bytes)()


@pytest.mark.parametrize("setup", ["one node", "plain", "compact", "host proxy"])
@on_ranks(2)
def test_keeps_the_contract(setup):
    with installed(**SETUPS[setup]) as mori, small_slices():
        check_contract("mori")
        check_registered_collectives("mori")
    assert mori.calls["gather"] > 30
    assert (mori.calls["init"], len(mori.workspaces)) == (1, 1)


@on_ranks(1)
def test_a_lone_rank_leaves_mori_alone():
    with installed() as mori:
        check_contract("mori")
    assert not mori.calls


@every_setup
@pytest.mark.parametrize("wait", ["host", "device"])
@on_ranks(2)
def test_training_matches_an_unsharded_run(setup, wait):
    with installed(**SETUPS[setup], MFSDP_MORI_WAIT=wait) as mori, small_slices():
        trainer = Trainer("mori", world()).train(1)
        gathers, host_waits = mori.calls["gather"], mori.gpu.host_waits
        trainer.train(1).twins.evaluate(torch.inference_mode)
        assert mori.calls["gather"] >= gathers + 8
        assert (mori.gpu.host_waits > host_waits) == (wait == "host")
        assert (summary(trainer.model).backend, summary(trainer.model).registered) == ("mori", True)


@on_ranks(4)
def test_the_host_proxy_trains_two_lanes_in_bf16():
    with installed(2, MFSDP_MORI_MODE="host_proxy") as mori:
        Trainer("mori", world(), two_lane_net, mp_policy=BF16).train(2)
    assert mori.calls["gather"]


@pytest.mark.parametrize("setup", ["one node", "compact", "host proxy"])
@on_ranks(2)
def test_stock_fsdp2_trains_through_attach(setup):
    with installed(**SETUPS[setup]) as mori, small_slices():
        Trainer("mori", world(), shard=shard_stock, mp_policy=BF16).train(2)
    assert mori.calls["gather"] >= 14


@on_ranks(2)
def test_the_engines_shards_need_no_staging():
    with installed(), mock.patch.object(_gatherer.Gatherer, "_empty") as staging:
        Trainer("mori", world(), mp_policy=BF16).train(1)
    assert not staging.called


@pytest.mark.parametrize("ranks_per_node", [1, 2])
@on_ranks(4)
def test_serves_the_shard_group_of_an_hsdp_mesh(ranks_per_node):
    # The launcher's variables describe the job, not the group.
    with installed(ranks_per_node, WORLD_SIZE="4", LOCAL_WORLD_SIZE="4") as mori:
        Trainer("mori", mesh_2d()).train(2)
    assert mori.place == (dist.get_rank() % 2, 2)
    expected = {1: mori_stand_in.HierAllGather, 2: mori_stand_in.AllgatherSdma}[ranks_per_node]
    assert [type(each) for each in mori.workspaces] == [expected]


@pytest.mark.parametrize("setup, registrations", [("plain", 0), ("compact", 1)])
@on_ranks(4)
def test_a_steady_step_registers_nothing(setup, registrations):
    with installed(**SETUPS[setup] | {"ranks_per_node": 2}) as mori, small_slices():
        trainer = Trainer("mori", world(), two_lane_net).train(1)
        assert mori.calls["register"] == registrations
        real = Backend.all_gather
        with mock.patch.object(Backend, "all_gather", autospec=True, side_effect=real) as spy:
            trainer.train(2)
        assert mori.calls["register"] == registrations
        assert (mori.calls["direct gather"] > 10) == (setup == "compact")

    # The test has teeth: some unit has two lanes, and handing MORI the slots would miss its cache.
    outputs = [call.args[1] for call in spy.call_args_list]
    assert len({output.data_ptr() for output in outputs}) > len(
        {output.untyped_storage().data_ptr() for output in outputs}
    )
    cache = mori_stand_in.OutputCache()
    misses = [cache.misses(output.data_ptr(), output.nbytes) for output in outputs]
    assert any(misses[len(misses) // 2 :])


@on_ranks(2)
def test_compact_workspace_serves_shards_on_both_sides_of_the_threshold():
    with installed(**SETUPS["compact"]) as mori, open_backend("mori") as backend:
        memory = backend.allocate(18 * MIB, torch.uint8)
        for shard_bytes in (9 * MIB, 8 * MIB - 16, 8 * MIB - 2):
            start_gather(backend, memory, shard_bytes)()
    assert (mori.calls["direct gather"], mori.calls["register"]) == (2, 1)


@pytest.mark.parametrize(
    "setup, buffers, heap",
    [
        ("one node", (GIB, 4 * GIB), 7),  # 5 in use, and a quarter more
        ("plain", (GIB, 4 * GIB), 10),
        ("compact", (8 * MIB, 2 * GIB), 5),
        ("host proxy", (None, 4 * GIB), 8),
    ],
)
@on_ranks(4)
def test_workspace_and_heap_follow_the_largest_reservation(setup, buffers, heap):
    options = SETUPS[setup] | ({} if setup == "one node" else {"ranks_per_node": 2})
    with installed(**options) as mori, open_backend("mori") as backend:
        assert mori.place is None
        backend.reserve([MIB, 4 * GIB - 20])
        backend.reserve([MIB])
        gather_once(backend)
    assert (mori.workspaces[0].sizes, mori.heap) == (buffers, heap * GIB)


@every_setup
@on_ranks(2)
def test_a_gather_beyond_the_workspace_runs_in_pieces_and_says_so(setup):
    with installed(**SETUPS[setup]) as mori, small_slices(), open_backend("mori") as backend:
        gather_once(backend)
        with pytest.warns(UserWarning, match="MFSDP_MORI_LARGEST_GATHER=5M"):
            gather_once(backend, 2 * MIB + 6)
    assert (mori.calls["gather"], len(mori.workspaces)) == (4, 1)


@on_ranks(2)
def test_the_users_sizes_are_respected():
    with installed(MFSDP_MORI_LARGEST_GATHER="5M", MORI_SHMEM_HEAP_SIZE="100M") as mori:
        with open_backend("mori") as backend:
            gather_once(backend)
            gather_once(backend, 2 * MIB + 6)
        assert os.environ["MORI_SHMEM_HEAP_SIZE"] == "100M"
    assert (mori.calls["gather"], mori.heap) == (2, 100 * MIB)


@every_setup
@on_ranks(2)
def test_a_gather_is_asynchronous(setup):
    with installed(**SETUPS[setup]) as mori, open_backend("mori") as backend:
        backend.register()
        host_waits = mori.gpu.host_waits
        output = torch.zeros(8)
        handle = backend.all_gather(output, torch.ones(4))
        assert output.isnan().all() and mori.gpu.host_waits == host_waits
        handle.wait()
        assert output.tolist() == [1] * 8 and mori.gpu.host_waits == host_waits + 1


@on_ranks(4)
def test_a_second_group_is_refused_when_it_is_sharded():
    with installed() as mori:
        fully_shard(torch.nn.Linear(4, 4), mesh=mesh_2d()["shard"], backend="mori")
        with pytest.raises(CommunicationError, match=r"one group in a process.*backend='torch'"):
            fully_shard(torch.nn.Linear(4, 4), mesh=world(), backend="mori")
        assert mori.place is None


@on_ranks(4)
def test_a_group_holds_the_process_only_once_mori_has_started():
    with installed():
        open_backend("mori").close()
        with open_backend("mori", mesh_2d().get_group("shard")) as backend:
            gather_once(backend)
        with pytest.raises(CommunicationError, match="one group in a process"):
            open_backend("mori")
        os.environ["MFSDP_MORI_LARGEST_GATHER"] = "1G"
        with pytest.raises(CommunicationError, match="cannot change"):
            open_backend("mori", mesh_2d().get_group("shard"))


@pytest.mark.parametrize(
    "fault, message",
    [
        ({"init_status": -1}, r"rank 1 on node1: shmem_init_attr returned -1.*MORI_SOCKET_IFNAME"),
        ({"free_bytes": GIB}, r"rank 1 on node1: MORI's heap needs 2048 MiB.*1024 MiB free"),
    ],
)
@on_ranks(2)
def test_a_failure_to_start_on_one_rank_raises_on_all(fault, message):
    with installed(1) as mori:
        if dist.get_rank() == 1:
            vars(mori.gpu if "free_bytes" in fault else mori).update(fault)
        with pytest.raises(CommunicationError, match=message):
            Trainer("mori", world()).train(1)
        assert not mori.workspaces
        if "init_status" in fault:
            with pytest.raises(CommunicationError, match="Restart the job"):
                shared_backend("mori")


@on_ranks(2)
def test_a_heap_too_small_for_the_model_is_refused():
    with installed(MORI_SHMEM_HEAP_SIZE="1G") as mori, open_backend("mori") as backend:
        backend.reserve([2 * GIB])
        with pytest.raises(CommunicationError, match=r"MORI_SHMEM_HEAP_SIZE is 1024 MiB.* to 4G"):
            gather_once(backend)
    assert not mori.calls


@on_ranks(2)
def test_mori_started_by_other_code_is_refused():
    with installed() as mori, open_backend("mori") as backend:
        mori.place = (dist.get_rank(), 16)
        with pytest.raises(CommunicationError, match="other code has started MORI"):
            gather_once(backend)


@pytest.mark.parametrize(
    "environment, message",
    [
        ({"MORI_ENABLE_SDMA": "0"}, "MORI_ENABLE_SDMA is off"),
        ({"MORI_HIER_FUSE_LOCAL": "1"}, "stale weights"),
        ({"MORI_HIER_FUSE_REMOTE": "off"}, "stale weights"),  # To MORI, that is on.
        ({"MORI_HIER_CUDA_GRAPH": "1"}, "extra gathers"),
        ({"MORI_SHMEM_HEAP_SIZE": "1.5G"}, "512M or 6G"),
        ({"MFSDP_MORI_MODE": "proxy"}, "'device' or 'host_proxy'"),
        ({"MFSDP_MORI_WAIT": "1"}, "'host' or 'device'"),
        ({"MFSDP_MORI_MODE": "host_proxy", "MFSDP_MORI_WORKSPACE": "compact"}, "no compact"),
        ({"MFSDP_MORI_MODE": "host_proxy"}, r"(?s)disagree.*mode=host_proxy"),
    ],
)
@on_ranks(2)
def test_a_bad_setting_on_one_rank_is_refused_on_all(environment, message):
    ours = environment if dist.get_rank() else {}
    with installed(**ours), pytest.raises(CommunicationError, match=message):
        open_backend("mori")


@on_ranks(4)
def test_layouts_that_mori_cannot_serve_are_refused():
    with installed(3), pytest.raises(CommunicationError, match="3 on node0, then 1 on node1"):
        open_backend("mori")
    with installed() as mori, pytest.raises(CommunicationError, match="consecutive"):
        mori.node = dist.get_rank() % 2
        open_backend("mori")
    with installed(MFSDP_MORI_WORKSPACE="compact"), pytest.raises(ValueError, match="single node"):
        open_backend("mori")
    with installed(1, MFSDP_MORI_MODE="host_proxy"):
        with pytest.raises(CommunicationError, match="4 of 4 ranks, on 4 node"):
            open_backend("mori")
        with pytest.raises(CommunicationError, match="2 of 4 ranks, on 2 node"):
            open_backend("mori", mesh_2d().get_group("shard"))


def hang_in_a_gather(fault):
    group = dist.new_group()
    with installed() as mori:
        backend = open_backend("mori", group)
        finish = start_gather(backend, torch.empty(64, dtype=torch.uint8), 32)
        backend.exchange(b"")
        mori.gpu.hangs = True
        if fault == "stall":
            group.set_timeout(timedelta(seconds=0.3))
        if dist.get_rank() == 0:
            finish()
        elif fault == "exit":
            os._exit(1)
        elif fault == "abort":
            backend.abort("the loss is NaN")


@pytest.mark.parametrize(
    "fault, message",
    [("exit", "Lost rank 1"), ("abort", "the loss is NaN"), ("stall", "Waited 0.3 s")],
)
def test_the_host_wait_notices_a_failed_peer(fault, message):
    error, _ = ranks(2).run_each(hang_in_a_gather, fault)
    assert isinstance(error, CommunicationError) and message in str(error)


@on_ranks(2)
def test_a_group_without_rccl_is_refused():
    real = _torch_compat.uses_rccl
    with installed(), mock.patch.object(_torch_compat, "uses_rccl", real):  # noqa: SIM117
        with pytest.raises(CommunicationError, match="does not use RCCL"):
            open_backend("mori")


def test_says_why_it_is_unavailable(tmp_path):
    with mock.patch.object(_torch_compat, "has_amd_gpu", lambda: False):
        assert "needs an AMD GPU" in MoriBackend.unavailable_reason(CPU)
    with installed():
        assert MoriBackend.unavailable_reason(CPU) is None
        assert "serves GPUs" in MoriBackend.unavailable_reason(torch.device("meta"))
        with mock.patch.dict(os.environ, ROCM_PATH=str(tmp_path)):
            assert "ROCM_PATH" in MoriBackend.unavailable_reason(CPU)
        with mock.patch.object(_machine, "shmem", side_effect=OSError("libpci.so.3: not found")):
            assert "libpci.so.3" in MoriBackend.unavailable_reason(CPU)
        sys.modules["mori.ccl"] = None
        assert "pip install 'amd-mori" in MoriBackend.unavailable_reason(CPU)


def test_diagnosis_reports_nics_and_settings(tmp_path, monkeypatch):
    port = tmp_path / "ionic_0" / "ports" / "1"
    port.mkdir(parents=True)
    (port / "state").write_text("1: DOWN\n")
    (port / "rate").write_text("400 Gb/sec\n")
    (tmp_path / "ionic_0" / "fw_ver").write_text("1.117.5-a-58\n")
    monkeypatch.setattr(_machine, "_NICS", tmp_path)
    monkeypatch.setenv("MORI_IB_GID_INDEX", "1")
    facts = MoriBackend.diagnose(CPU)
    assert facts["RDMA device ionic_0"].endswith("firmware 1.117.5-a-58, port 1 DOWN at 400 Gb/sec")
    assert (facts["RDMA devices"], facts["MORI_IB_GID_INDEX"]) == ("1", "1")


@on_ranks(2)
def test_the_stand_in_catches_a_missing_barrier_and_missing_padding():
    with installed(), pytest.raises(AssertionError, match="barrier between calls"):
        sys.modules["mori.shmem"].shmem_barrier_on_stream = lambda stream: None
        gather_once(open_backend("mori"))
    unpadded = mock.patch.object(_gatherer, "ALIGNMENT", 4)
    with installed(), unpadded, pytest.raises(AssertionError, match="alignment"):
        gather_once(open_backend("mori"), 12)
