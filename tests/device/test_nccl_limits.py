"""`nccl` and `rccl_sdma` at the limits of their libraries, which the stand-in enforces."""

import gc
import subprocess
import sys
import warnings
from pathlib import Path

import nccl_stand_in
import pytest
import torch
import torch.distributed as dist
from device_harness import DEVICE, device_mesh, on_devices
from mfsdp_comm import CommunicationError, open_backend, shared_backend
from mfsdp_fsdp2 import summary
from nccl_stand_in import for_backend as installed
from vendor_suite import Trainer, shard_stock, two_lane_net

pytestmark = pytest.mark.simulated
both_backends = pytest.mark.parametrize("name", ["nccl", "rccl_sdma"])
EXAMPLE = Path(__file__).parents[2] / "examples" / "manual_registration.py"
RCCL_EXPORTS = {"NCCL_CTA_POLICY": "2", "NCCL_CUMEM_ENABLE": "1", "NCCL_LOCAL_REGISTER": "0"}


def routes(nccl, trainer):
    """How a step's collectives travel after the first, which registers."""
    trainer.train(1)
    nccl.calls.clear()
    trainer.train(1)
    return set(nccl.calls)


def sharding(route):
    return {f"{route} all_gather", f"{route} reduce_scatter"}


def own_node():
    return f"node{dist.get_rank()}"


def torchrun(ranks, arguments, environment):
    launch = f"--nproc-per-node {ranks} --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [sys.executable, "-m", "torch.distributed.run", *launch.split()]
    command += ["--local-addr", "127.0.0.1", *arguments]
    environment = environment | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)


@pytest.mark.parametrize(
    "version, nvlink, kind",
    [
        ((2, 28, 9), False, "ordinary"),
        ((2, 30, 7), False, "ordinary"),
        ((2, 30, 7), True, "symmetric"),
    ],
)
@on_devices(2)
def test_between_nodes_the_registration_takes_effect_and_is_named(version, nvlink, kind):
    with installed("nccl", version=version, node=own_node(), nvlink_between_nodes=nvlink) as nccl:
        trainer = Trainer("nccl", device_mesh())
        assert routes(nccl, trainer) == sharding(kind)
        state = summary(trainer.model)
        assert (state.registered, state.registration) == (True, kind)


@on_devices(2)
def test_an_nccl_that_cannot_be_asked_keeps_its_windows_on_nvlink_between_nodes():
    with installed("nccl", node=own_node(), nvlink_between_nodes=True) as nccl:
        assert routes(nccl, Trainer("nccl", device_mesh())) == sharding("symmetric")


@pytest.mark.parametrize(
    "options, between_replicas",
    [
        ({}, {"ordinary all_reduce"}),
        ({"spread_optimizer": True}, sharding("ordinary")),
    ],
)
@on_devices(4)
def test_traffic_between_replicas_is_registered(options, between_replicas):
    with installed("nccl", version=(2, 30, 7), node=f"node{dist.get_rank() // 2}") as nccl:
        trainer = Trainer("nccl", device_mesh(2, 2), **options)
        assert summary(trainer.model).replica_registration == "none"
        assert routes(nccl, trainer) == sharding("symmetric") | between_replicas
        assert "(registered: symmetric; between replicas: ordinary)" in str(summary(trainer.model))
        grown = Trainer("nccl", device_mesh(2, 2), two_lane_net, **options)
        assert routes(nccl, grown) == sharding("symmetric") | between_replicas


@on_devices(4)
def test_replicas_join_memory_that_is_registered_already():
    mesh = device_mesh(2, 2)
    with installed("nccl") as nccl:
        first = Trainer("nccl", mesh["shard"], group=mesh.get_group("shard")).train(1)
        nccl.calls.clear()
        Trainer("nccl", mesh).train(1)  # In the first model's slots.
        assert nccl.calls["ordinary all_reduce"] == 4
        first.train(1)


@on_devices(4)
def test_replicas_that_come_with_unequal_registrations_do_without():
    mesh = device_mesh(2, 2)
    with installed("nccl") as nccl:
        backend = shared_backend("nccl", mesh.get_group("shard"))
        if mesh.get_local_rank("replicate"):
            backend.register()
        trainer = Trainer("nccl", mesh)
        assert "unregistered all_reduce" in routes(nccl, trainer)
        assert summary(trainer.model).replica_registration == "none"


@on_devices(4)
def test_a_replica_that_registers_alone_is_named():
    mesh = device_mesh(2, 2)
    with installed("nccl", MFSDP_NCCL_REGISTER="manual") as nccl:
        trainer = Trainer("nccl", mesh).train(1)
        if mesh.get_local_rank("replicate"):
            shared_backend("nccl", mesh.get_group("shard")).register()
        with pytest.raises(CommunicationError, match="registration of the nccl backend's memory"):
            trainer.train(1)
        assert set(nccl.undefined) == {"all_reduce at offsets that differ between ranks"}
        nccl.undefined.clear()


@on_devices(4)
def test_without_local_registration_only_windows_are_claimed():
    with installed("nccl", NCCL_LOCAL_REGISTER="0") as nccl:
        trainer = Trainer("nccl", device_mesh(2, 2))
        assert routes(nccl, trainer) == sharding("symmetric") | {"unregistered all_reduce"}
        assert summary(trainer.model).replica_registration == "none"
    for options in {"node": own_node()}, {"version": (2, 27, 5)}:
        refused = pytest.raises(CommunicationError, match=r"NCCL_LOCAL_REGISTER=0 .* Unset it")
        with installed("nccl", NCCL_LOCAL_REGISTER="0", **options), refused:
            open_backend("nccl")


@pytest.mark.parametrize("options", [{}, {"shard": shard_stock}], ids=["mfsdp", "attach"])
@pytest.mark.parametrize("old_gpus", [(0, 1), (1,)])
@on_devices(2)
def test_a_gpu_without_multicast_trains_on_ordinary_kernels(old_gpus, options):
    multicast = dist.get_rank() not in old_gpus
    with installed("nccl", multicast=multicast) as nccl:
        with pytest.warns(UserWarning, match="only to GPUs with multicast"):
            trainer = Trainer("nccl", device_mesh(), **options)
        assert routes(nccl, trainer) == sharding("unregistered")
        assert ("NCCL_NVLS_ENABLE" in nccl.environment) == multicast
        if not options:
            state = summary(trainer.model)
            assert (state.registered, state.registration) == (False, "none")


@on_devices(2)
def test_the_process_group_of_torch_2_16_serves_both_and_a_gpu_without_multicast():
    newest = {"version": (2, 32, 3), "torch_release": (2, 16), "multicast": False}
    for name, exports in ("nccl", {}), ("rccl_sdma", RCCL_EXPORTS):
        with installed(name, **newest, **exports) as nccl, warnings.catch_warnings():
            warnings.simplefilter("error")
            assert routes(nccl, Trainer(name, device_mesh())) == sharding("symmetric")
    with installed("rccl_sdma", **newest), pytest.raises(CommunicationError, match="too late"):
        open_backend("rccl_sdma")


@both_backends
@on_devices(2)
def test_memory_in_torchs_cache_counts_as_free(name):
    with installed(name) as nccl, open_backend(name) as backend:
        nccl.free_bytes, nccl.cached_bytes = 0, 4096
        assert backend.allocate(4096, torch.uint8).fill_(1).sum() == 4096
        with pytest.raises(RuntimeError, match=r"out of memory.* 8,192 bytes .* 4,096 are free"):
            backend.allocate(8192, torch.uint8)


@pytest.mark.parametrize(
    "everywhere, options, message",
    [
        (True, {"torch_release": (2, 14)}, r"communicator for group .* not found.* torch 2\.12"),
        (False, {"torch_release": (2, 13)}, r"(?s)disagree.*torch 2\.12.*torch 2\.13"),
        (False, {"linux": "5.15.0-91-generic"}, r"rank 1: .*Linux 6\.8.*5\.15\.0-91.*Upgrade"),
    ],
)
@on_devices(2)
def test_rccl_sdma_refuses_what_would_crash_or_hang_later(everywhere, options, message):
    ours = options if everywhere or dist.get_rank() else {}
    with installed("rccl_sdma", **ours), pytest.raises(CommunicationError, match=message):
        open_backend("rccl_sdma")


@on_devices(2)
def test_rccl_sdma_leaves_no_stale_error_for_the_next_kernel():
    with installed("rccl_sdma", linux="6.11.0") as nccl, open_backend("rccl_sdma") as backend:
        for call in (lambda: None, lambda: backend.allocate(8, torch.uint8), backend.register):
            call()
            torch.ones(1, device=DEVICE)
            nccl.check_stale_error()


@pytest.mark.parametrize(
    "version, policy, works",
    [
        ((2, 28, 9), "2", True),
        ((2, 28, 9), "3", False),
        ((2, 28, 9), "ZERO", False),
        ((2, 29, 7), "3", False),
        ((2, 29, 7), "6", False),
        ((2, 29, 7), "efficiency|zero", True),
        # A number is the group's option rather than the variable.
        ((2, 28, 9), 3, False),
        ((2, 29, 7), 3, True),
        ((2, 29, 7), 6, False),
    ],
)
@on_devices(2)
def test_a_policy_gathers_on_the_copy_engines_or_is_refused(version, policy, works):
    exports = RCCL_EXPORTS | {"NCCL_CTA_POLICY": policy if isinstance(policy, str) else ""}
    with installed("rccl_sdma", version=version, **exports) as nccl:
        nccl.start(dist.group.WORLD)
        communicator = nccl.communicator(dist.group.WORLD)
        if isinstance(policy, int):
            communicator.options.config.cta_policy = policy
        assert communicator.uses_copy_engines() == works
        if works:
            Trainer("rccl_sdma", device_mesh()).train(2)
            assert nccl.gathers_on_copy_engines == nccl.calls["symmetric all_gather"] > 0
        else:
            with pytest.raises(CommunicationError, match="NCCL_CTA_POLICY"):
                open_backend("rccl_sdma")


@both_backends
@pytest.mark.parametrize("closes", ["before", "after", "never"])
@on_devices(2)
def test_memory_is_not_freed_through_a_destroyed_group(name, closes):
    group = dist.new_group()
    with installed(name):
        backend = open_backend(name, group)
        memory = backend.allocate(8, torch.uint8)
        backend.register()
        if closes == "before":
            backend.close()
        dist.destroy_process_group(group)
        if closes == "after":
            backend.close()
        assert memory.fill_(1).sum() == 8
        del backend, memory
        gc.collect()  # The stand-in ends the process if that frees the memory.


@both_backends
@on_devices(2)
def test_closing_frees_what_nobody_uses(name):
    with installed(name) as nccl, open_backend(name) as backend:
        trials = set(nccl.segments)
        backend.allocate(8, torch.uint8)
        backend.register()
        backend.close()
        assert set(nccl.segments) == trials


@on_devices(4)
def test_memory_outlasts_the_replicas_group():
    shards, replicas = (
        dist.new_subgroups_by_enumeration(rows)[0] for rows in ([[0, 1], [2, 3]], [[0, 2], [1, 3]])
    )
    with installed("nccl") as nccl, open_backend("nccl", shards) as backend:
        with open_backend("torch", replicas) as borrower:
            backend.lend_memory(borrower)
            memory = backend.allocate(8, torch.float32).fill_(1)
            backend.register()
            borrower.all_reduce(memory).wait()
            assert (memory.tolist(), nccl.calls["ordinary all_reduce"]) == ([2] * 8, 1)
            borrower.exchange(b"")
        dist.destroy_process_group(replicas)
        del memory
        backend.allocate(4096, torch.uint8)
    gc.collect()


@pytest.mark.parametrize(
    "name, replicas, after",
    [
        ("nccl", 2, "shards symmetric, replicas ordinary"),
        ("rccl_sdma", 1, "shards symmetric, replicas none"),
    ],
)
def test_the_example_of_manual_registration_runs_and_exits_cleanly(name, replicas, after, tmp_path):
    arguments = [EXAMPLE, "--backend", name, "--replicas", str(replicas)]
    done = torchrun(2 * replicas, arguments, nccl_stand_in.subprocess_environment(tmp_path, name))
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == ["before: shards none, replicas none", f"after: {after}"]


@pytest.mark.parametrize(
    "name, options, status, words",
    [
        ("rccl_sdma", {"linux": "5.15.0"}, 1, "needs Linux 6.8 or later"),
        ("rccl_sdma", {"torch_release": (2, 14)}, 1, "Use the build that AMD uses"),
        ("nccl", {"multicast": False}, 0, "ok collectives within the node, on nccl"),
    ],
)
def test_preflight_gives_the_backends_verdict(name, options, status, words, tmp_path):
    line = f"-m mfsdp_comm preflight --backend {name} --device {DEVICE} --ranks 2 --size 64K"
    environment = nccl_stand_in.subprocess_environment(tmp_path, name, **options)
    command = [sys.executable, *line.split()]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == status, done.stdout + done.stderr
    assert words in " ".join(done.stdout.split())
