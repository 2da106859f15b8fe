"""The real `mori` backend on MORI's stand-in and the simulated GPU."""

import os
import sys
import warnings
from datetime import timedelta
from unittest import mock

import mori_stand_in
import pytest
import torch
import torch.distributed as dist
from device_harness import DEVICE, device_mesh, device_ranks, gpu, on_devices
from fsdp_harness import BF16, WIDTH, Net
from mfsdp_comm import Backend, CommunicationError, open_backend, shared_backend
from mfsdp_comm.testing import check_contract
from mfsdp_comm_mori import _drivers, _gatherer, _sizes, _topology
from mfsdp_fsdp2 import fully_shard, summary
from mori_node_stand_in import IONIC_SYMBOLS, NO_GID, OLDER_FIRMWARE, Nic
from mori_stand_in import MIB, installed
from vendor_suite import (
    Trainer,
    check_registered_collectives,
    shard_stock,
    start_gather,
    two_lane_net,
)

pytestmark = pytest.mark.simulated
simulated_gpu = sys.modules.get("simulated_gpu")

GIB = 1 << 30
SETUPS = {
    "one node": {},
    "plain": {"ranks_per_node": 1, "MFSDP_MORI_WORKSPACE": "plain"},
    "compact": {"ranks_per_node": 1, "MFSDP_MORI_WORKSPACE": "compact"},
    "host proxy": {"ranks_per_node": 1, "MFSDP_MORI_MODE": "host_proxy"},
    "host proxy on one node": {"MFSDP_MORI_MODE": "host_proxy"},
}
every_setup = pytest.mark.parametrize("setup", SETUPS)


def on_two_nodes(setup):
    """The same set-up for four ranks."""
    return SETUPS[setup] | ({"ranks_per_node": 2} if "ranks_per_node" in SETUPS[setup] else {})


def small_slices():
    """Sends the shards of a tiny model down the path for large ones."""
    return mock.patch.object(_drivers, "SLICE_MIN_BYTES", 64)


def gather_once(backend, shard_bytes=64):
    memory = torch.empty(shard_bytes * backend.world_size, dtype=torch.uint8, device=DEVICE)
    start_gather(backend, memory, shard_bytes)()


@pytest.mark.parametrize("setup", ["one node", "plain", "compact", "host proxy"])
@on_devices(2)
def test_keeps_the_contract(setup):
    with installed(**SETUPS[setup]) as mori, small_slices():
        check_contract("mori")
        check_registered_collectives("mori")
    assert mori.calls["gather"] > 30
    assert (mori.calls["init"], len(mori.workspaces)) == (1, 1)


@on_devices(1)
def test_a_lone_rank_leaves_mori_alone():
    with installed() as mori:
        check_contract("mori")
    assert not mori.calls


@every_setup
@pytest.mark.parametrize("wait", ["host", "device"])
@on_devices(2, 4)
def test_training_matches_an_unsharded_run(setup, wait):
    options = on_two_nodes(setup) if dist.get_world_size() == 4 else SETUPS[setup]
    with installed(**options, MFSDP_MORI_WAIT=wait) as mori, small_slices():
        trainer = Trainer("mori", device_mesh()).train(1)
        gathers = mori.calls["gather"]
        trainer.train(1).twins.evaluate(torch.inference_mode)
        assert mori.calls["gather"] >= gathers + 8
        x = torch.ones(3, WIDTH, device=DEVICE)
        step = simulated_gpu.measure(lambda: trainer.model(x).sum().backward())
        assert (step["host_waits"] > 0) == (wait == "host")
        assert (summary(trainer.model).backend, summary(trainer.model).registered) == ("mori", True)


@on_devices(4)
def test_the_host_proxy_trains_two_lanes_in_bf16():
    with installed(2, MFSDP_MORI_MODE="host_proxy") as mori:
        Trainer("mori", device_mesh(), two_lane_net, mp_policy=BF16).train(2)
    assert mori.calls["gather"]


@pytest.mark.parametrize("setup", ["one node", "compact", "host proxy"])
@on_devices(2)
def test_stock_fsdp2_trains_through_attach(setup):
    with installed(**SETUPS[setup]) as mori, small_slices():
        Trainer("mori", device_mesh(), shard=shard_stock, mp_policy=BF16).train(2)
    assert mori.calls["gather"] >= 14


@on_devices(2)
def test_the_engines_shards_need_no_staging():
    with installed(), mock.patch.object(_gatherer.Gatherer, "_empty") as staging:
        Trainer("mori", device_mesh(), mp_policy=BF16).train(1)
    assert not staging.called


@pytest.mark.parametrize("ranks_per_node", [1, 2])
@on_devices(4)
def test_serves_the_shard_group_of_an_hsdp_mesh(ranks_per_node):
    # The launcher's variables describe the job, not the group.
    with installed(ranks_per_node, WORLD_SIZE="4", LOCAL_WORLD_SIZE="4") as mori:
        Trainer("mori", device_mesh(2, 2)).train(2)
    assert mori.place == (dist.get_rank() % 2, 2)
    expected = {1: mori_stand_in.HierAllGather, 2: mori_stand_in.AllgatherSdma}[ranks_per_node]
    assert [type(each) for each in mori.workspaces] == [expected]


@pytest.mark.parametrize("setup, registrations", [("plain", 0), ("compact", 4)])
@on_devices(4)
def test_a_steady_step_registers_nothing(setup, registrations):
    with installed(**on_two_nodes(setup)) as mori, small_slices():
        trainer = Trainer("mori", device_mesh(), two_lane_net).train(2)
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


@on_devices(2)
def test_compact_workspace_serves_shards_on_both_sides_of_the_threshold():
    with installed(**SETUPS["compact"]) as mori, open_backend("mori") as backend:
        memory = backend.allocate(18 * MIB, torch.uint8)
        for shard_bytes in (9 * MIB, 8 * MIB - 16, 8 * MIB - 2):
            start_gather(backend, memory, shard_bytes)()
    # The first goes straight into `memory`. The last is padded to the threshold, and staged.
    assert (mori.calls["direct gather"], mori.calls["register"]) == (2, 2)


@pytest.mark.parametrize(
    "setup, buffers, heap",
    [
        ("one node", (512 * MIB, 2 * GIB), 4),  # 2.5 in use, and a quarter more
        ("plain", (512 * MIB, 2 * GIB), 5),
        ("compact", (8 * MIB, GIB), 3),
        ("host proxy", (None, 2 * GIB), 4),
    ],
)
@pytest.mark.parametrize("largest", [2 * GIB - 20, 40 * GIB], ids=["whole", "in pieces"])
@on_devices(4)
def test_workspace_and_heap_follow_the_largest_reservation(setup, buffers, heap, largest):
    with installed(**on_two_nodes(setup)) as mori, open_backend("mori") as backend:
        assert mori.place is None
        backend.reserve([MIB, largest])
        backend.reserve([MIB])
        gather_once(backend)
    assert (mori.workspaces[0].sizes, mori.heap) == (buffers, heap * GIB)


@every_setup
@on_devices(2)
def test_a_gather_beyond_the_workspace_runs_in_pieces_and_says_so(setup):
    with installed(**SETUPS[setup]) as mori, small_slices(), open_backend("mori") as backend:
        gather_once(backend)
        with pytest.warns(UserWarning, match="MFSDP_MORI_LARGEST_GATHER=5M"):
            gather_once(backend, 2 * MIB + 6)
    assert (mori.calls["gather"], len(mori.workspaces)) == (4, 1)


@every_setup
@on_devices(2, 4)
def test_a_shard_too_long_for_one_packet_arrives_whole(setup):
    """Scaled down. test_vendor_mori_wheel.py has the real sizes."""
    with (
        installed(**on_two_nodes(setup) if dist.get_world_size() == 4 else SETUPS[setup]),
        small_slices(),
        mock.patch.object(mori_stand_in, "PACKET_BYTES", 512),
        mock.patch.object(_sizes, "LARGEST_PIECE", 256),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", "MORI's workspace")  # No setting would avoid the pieces.
        with open_backend("mori") as backend:
            for shard_bytes in (256, 528, 1030):
                gather_once(backend, shard_bytes)
        Trainer("mori", device_mesh()).train(1)


@on_devices(2)
def test_between_nodes_mori_writes_large_shards_without_a_compute_kernel():
    staging = mock.patch.object(_gatherer.Gatherer, "_empty", side_effect=AssertionError)
    with installed(1) as mori, small_slices(), staging:
        Trainer("mori", device_mesh(), lambda: Net(4), mp_policy=BF16).train(3)
    assert mori.calls["direct gather"] and not mori.calls["copy by a compute kernel"]


@on_devices(2)
def test_ranks_may_gather_into_different_allocations_and_into_many():
    with installed(1) as mori, small_slices(), open_backend("mori") as backend:
        slots = [backend.allocate(256, torch.uint8) for _ in range(6)]
        for memory in [*slots, slots[dist.get_rank()], slots[0][16 * dist.get_rank() :], *slots]:
            start_gather(backend, memory, 64)()
    assert mori.calls["register"] == 4


@pytest.mark.parametrize("variables", [{"PYTORCH_ALLOC_CONF": "expandable_segments:True"}, {}])
@on_devices(2)
def test_expandable_segments_are_never_registered(variables):
    with installed(1, **variables) as mori, small_slices():
        mori.gpu.allocator_settings["expandable_segments"] = not variables
        with pytest.warns(UserWarning, match="a compute kernel copies"):
            backend = open_backend("mori")
        gather_once(backend)
    assert mori.calls["copy by a compute kernel"] == 1


@pytest.mark.parametrize("heap", ["100M", "100MB", "100MiB"])
@on_devices(2)
def test_the_users_sizes_are_respected(heap):
    with installed(MFSDP_MORI_LARGEST_GATHER="5M", MORI_SHMEM_HEAP_SIZE=heap) as mori:
        with open_backend("mori") as backend:
            gather_once(backend)
            gather_once(backend, 2 * MIB + 6)
        assert os.environ["MORI_SHMEM_HEAP_SIZE"] == heap
    assert (mori.calls["gather"], mori.heap) == (2, 100 * MIB)


@every_setup
@on_devices(2)
def test_a_gather_is_asynchronous(setup):
    with installed(**SETUPS[setup]), open_backend("mori") as backend:
        backend.register()
        output, shard = torch.zeros(8, device=DEVICE), torch.ones(4, device=DEVICE)
        host_waits = simulated_gpu.native.host_waits()
        handle = backend.all_gather(output, shard)
        with pytest.raises(RuntimeError, match="races with"):
            output.isnan()
        assert simulated_gpu.take_faults() and simulated_gpu.native.host_waits() == host_waits
        handle.wait()
        assert simulated_gpu.native.host_waits() == host_waits + 2  # A poll, then MORI's wait.
        assert output.tolist() == [1] * 8


@on_devices(4)
def test_a_second_group_is_refused_when_it_is_sharded():
    with installed(2) as mori:
        fully_shard(torch.nn.Linear(4, 4), mesh=device_mesh(2, 2)["shard"], backend="mori")
        with pytest.raises(CommunicationError, match=r"one group in a process.*backend='torch'"):
            fully_shard(torch.nn.Linear(4, 4), mesh=device_mesh(), backend="mori")
        assert mori.place is None


@on_devices(4)
def test_a_group_holds_the_process_only_once_mori_has_started():
    with installed(2):
        open_backend("mori").close()
        with open_backend("mori", device_mesh(2, 2).get_group("shard")) as backend:
            gather_once(backend)
        with pytest.raises(CommunicationError, match="one group in a process"):
            open_backend("mori")
        os.environ["MFSDP_MORI_LARGEST_GATHER"] = "1G"
        with pytest.raises(CommunicationError, match="cannot change"):
            open_backend("mori", device_mesh(2, 2).get_group("shard"))


@pytest.mark.parametrize(
    "fault, message",
    [
        ({"init_status": -1}, r"rank 1 on node1: shmem_init_attr returned -1.*MORI_SOCKET_IFNAME"),
        ({"free_bytes": GIB}, r"rank 1 on node1: MORI's heap needs 2048 MiB.*1024 MiB free"),
    ],
)
@on_devices(2)
def test_a_failure_to_start_on_one_rank_raises_on_all(fault, message):
    with installed(1) as mori:
        if dist.get_rank() == 1:
            vars(mori.gpu if "free_bytes" in fault else mori).update(fault)
        with pytest.raises(CommunicationError, match=message):
            Trainer("mori", device_mesh()).train(1)
        assert not mori.workspaces
        if "init_status" in fault:
            with pytest.raises(CommunicationError, match="Restart the job"):
                shared_backend("mori")


@on_devices(2)
def test_a_heap_too_small_for_the_model_is_refused():
    with installed(MORI_SHMEM_HEAP_SIZE="1G") as mori, open_backend("mori") as backend:
        backend.reserve([2 * GIB])
        with pytest.raises(CommunicationError, match=r"MORI_SHMEM_HEAP_SIZE is 1024 MiB.* to 2G"):
            gather_once(backend)
    assert not mori.calls


@on_devices(2)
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
        ({"MORI_SHMEM_HEAP_SIZE": "6GIB"}, "512M or 6G"),  # To MORI, that is 6 bytes.
        ({"MORI_SOCKET_IFNAME": "eth"}, "MORI_SOCKET_IFNAME=eth matches no interface.*eth0"),
        ({"NCCL_SOCKET_IFNAME": "ib"}, "NCCL_SOCKET_IFNAME=ib matches no interface"),
        (
            {"MFSDP_MORI_WORKSPACE": "compact", "PYTORCH_ALLOC_CONF": "expandable_segments:True"},
            "Turn that off, or set MFSDP_MORI_WORKSPACE=plain",
        ),
        ({"MFSDP_MORI_WAIT": "1"}, "'host' or 'device'"),
        ({"MFSDP_MORI_MODE": "host_proxy", "MFSDP_MORI_WORKSPACE": "compact"}, "no compact"),
        ({"MFSDP_MORI_MODE": "host_proxy"}, r"(?s)disagree.*mode=host_proxy"),
    ],
)
@on_devices(2)
def test_a_bad_setting_on_one_rank_is_refused_on_all(environment, message):
    ours = environment if dist.get_rank() else {}
    with installed(**ours), pytest.raises(CommunicationError, match=message):
        open_backend("mori")


@on_devices(4)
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
            open_backend("mori", device_mesh(2, 2).get_group("shard"))


@pytest.mark.parametrize("groups", [[[0, 1], [2, 3]], [[0, 2], [1, 3]]], ids=["halves", "strided"])
@on_devices(4)
def test_a_group_must_use_the_first_gpus_that_it_sees(groups):
    group, _ = dist.new_subgroups_by_enumeration(groups)
    with installed():
        if dist.get_process_group_ranks(group) != [0, 1]:
            refusal = r"rank \d on node0 must use GPU \d, but it uses GPU \d.*HIP_VISIBLE_DEVICES"
            with pytest.raises(CommunicationError, match=refusal):
                gather_once(open_backend("mori", group))
        gpu.set_device(group.rank())  # What the cure comes to.
        gather_once(open_backend("mori", group))


@on_devices(2)
def test_a_rank_that_cannot_see_its_peers_gpu_is_refused():
    with installed() as mori, pytest.raises(CommunicationError, match=r"see them all.*GPU 0 of 1"):
        mori.gpu.device_count = lambda: 1 + dist.get_rank()
        gather_once(open_backend("mori"))


@on_devices(4)
def test_more_ranks_than_the_barrier_has_slots_are_refused():
    """Scaled down. The package's own tests have the real number."""
    with (
        installed(2),
        mock.patch.object(mori_stand_in, "BARRIER_SLOTS", 2),
        mock.patch.object(_topology, "MOST_RANKS", 2),
    ):
        with pytest.raises(CommunicationError, match=r"at most 2 ranks.*HSDP"):
            gather_once(open_backend("mori"))
        gather_once(open_backend("mori", device_mesh(2, 2).get_group("shard")))


@on_devices(2)
def test_nodes_are_told_apart_as_mori_does():
    rank = dist.get_rank()
    for options, host_name, expected in [
        ({}, f"container{rank}", mori_stand_in.AllgatherSdma),
        ({"ranks_per_node": 1}, "localhost", mori_stand_in.HierAllGather),
        ({"MORI_NODE_ID": str(rank)}, "localhost", mori_stand_in.HierAllGather),
    ]:
        with installed(**options) as mori:
            mori.machine.host_name = host_name
            gpu.set_device(rank if expected is mori_stand_in.AllgatherSdma else 0)
            gather_once(open_backend("mori"))
        assert [type(each) for each in mori.workspaces] == [expected]


@on_devices(2)
def test_mori_connects_over_rccls_interface():
    with installed(1, NCCL_SOCKET_IFNAME="^docker,lo") as mori:
        gather_once(open_backend("mori"))
    assert mori.interface == "eth0"


def leave_a_lock(node):
    node.lock_of("ccl_kernels").touch()
    os.utime(node.lock_of("ccl_kernels"), (0, 0))


def having(*nics, **environment):
    return lambda node: (node.plug_in(*nics), os.environ.update(environment))


def setting(**attributes):
    return lambda node: vars(node).update(attributes)


FAULTY_NODES = {
    r"compile lock .*ccl_kernels.hsaco.lock is \d+ s old": leave_a_lock,
    "amd-mori is 1.2.4 on node0 and 1.2.5 on node1": setting(mori_version="1.2.5"),
    "node1: MORI needs an active RDMA port": having(Nic(state="1: DOWN")),
    "none that MORI_RDMA_DEVICES allows": having(Nic(), MORI_RDMA_DEVICES="^ionic_0"),
    "ionic_1 has no valid GID": having(Nic(), Nic("ionic_1", gids=(NO_GID,))),
    "has no GID 2. Unset .* among 0, 1": having(Nic(), MORI_IB_GID_INDEX="2"),
    "MORI_IB_GID_INDEX is 'auto'": having(Nic(), MORI_IB_GID_INDEX="auto"),
    "libionic.so, which does not load": setting(ionic_symbols=None),
    "lacks ionic_dv_get_qp,": setting(ionic_symbols=IONIC_SYMBOLS - {"ionic_dv_get_qp"}),
    "Set MORI_DEVICE_NIC=ionic": having(Nic(), Nic("mlx5_0"), MORI_RDMA_DEVICES="ionic_0"),
    "without CCQE, and hang on ionic_0": having(Nic(), Nic("ionic_1", OLDER_FIRMWARE)),
    "or set MORI_DISABLE_IONIC_CCQE=1": having(Nic(), MORI_DISABLE_IONIC_CCQE="true"),
}


@pytest.mark.parametrize("message", FAULTY_NODES)
@on_devices(2)
def test_one_faulty_node_is_refused_on_all(message):
    with installed(1) as mori:
        if dist.get_rank() == 1:
            FAULTY_NODES[message](mori.machine)
        with pytest.raises(CommunicationError, match=f"(?s)Cannot open.*{message}"):
            gather_once(open_backend("mori"))


@on_devices(2)
def test_one_node_needs_no_nic():
    with installed() as mori:
        mori.machine.plug_in()
        gather_once(open_backend("mori"))


def hang_in_a_gather(fault):
    group = dist.new_group(backend="simcl")
    with installed() as mori:
        backend = open_backend("mori", group)
        mori.hangs = True
        finish = start_gather(backend, torch.empty(64, dtype=torch.uint8, device=DEVICE), 32)
        backend.exchange(b"")
        if fault == "stall":
            group._get_backend(backend.device).options._timeout = timedelta(seconds=0.3)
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
    error, _ = device_ranks(2).run_each(hang_in_a_gather, fault)
    assert isinstance(error, CommunicationError) and message in str(error)


@on_devices(2)
def test_a_group_without_rccl_is_refused():
    with installed(), pytest.raises(CommunicationError, match="does not use RCCL"):
        open_backend("mori", dist.new_group(backend="gloo"), device=DEVICE)


@on_devices(2)
def test_the_stand_in_catches_a_missing_barrier_and_missing_padding():
    with installed(), pytest.raises(AssertionError, match="barrier between calls"):
        sys.modules["mori.shmem"].shmem_barrier_on_stream = lambda stream: None
        gather_once(open_backend("mori"))
    unpadded = mock.patch.object(_gatherer, "ALIGNMENT", 4)
    with installed(), unpadded, pytest.raises(AssertionError, match="alignment"):
        gather_once(open_backend("mori"), 12)


@on_devices(2)
def test_the_stand_in_truncates_a_shard_that_is_too_long():
    short_packets = mock.patch.object(mori_stand_in, "PACKET_BYTES", 512)
    with installed(), short_packets, pytest.raises(AssertionError, match="shards of 528 bytes"):
        gather_once(open_backend("mori"), 528)
