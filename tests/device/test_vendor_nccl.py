"""The real `nccl` and `rccl_sdma` backends on the stand-in for NCCL and RCCL."""

import functools
import gc
import os
import warnings
from unittest import mock

import nccl_stand_in
import pytest
import torch
import torch.distributed as dist
from device_harness import DEVICE, device_mesh, on_devices
from fsdp_harness import BF16, WIDTH
from mfsdp_comm import CommunicationError, _collectives, open_backend, shared_backend
from mfsdp_comm.testing import check_contract
from mfsdp_comm_nccl import NcclBackend, RcclSdmaBackend, _compat
from mfsdp_fsdp2 import summary
from mfsdp_layout import TensorAtomic
from nccl_stand_in import HOOK
from nccl_stand_in import for_backend as installed
from vendor_suite import Trainer, check_registered_collectives, shard_stock, two_lane_net

pytestmark = pytest.mark.simulated
GPU = torch.device(DEVICE)
both_backends = pytest.mark.parametrize("name", ["nccl", "rccl_sdma"])
SYMMETRIC = {"symmetric all_gather", "symmetric reduce_scatter"}


def count(nccl, kernels):
    return sum(times for call, times in nccl.calls.items() if call.startswith(kernels))


@both_backends
@on_devices(1, 2)
def test_keeps_the_contract(name):
    with installed(name) as nccl:
        check_contract(name)
        check_registered_collectives(name)
    assert nccl.calls["symmetric all_gather"] == 10
    assert nccl.calls["symmetric reduce_scatter"] == 1


@both_backends
@pytest.mark.parametrize("first_mode, slabs", [(torch.enable_grad, 1), (torch.inference_mode, 2)])
@on_devices(2, 4)
def test_training_registers_once_after_the_first_step(name, first_mode, slabs):
    """A model that begins by evaluating gets the slots for its gradients later."""
    with installed(name) as nccl:
        trainer = Trainer(name, device_mesh())
        trials = len(nccl.segments)  # rccl_sdma tries a rendezvous as it opens.
        nccl.calls.clear()
        trainer.twins.evaluate(first_mode)
        assert not summary(trainer.model).registered
        assert summary(trainer.model).registration == "none"
        trainer.train(1)
        assert summary(trainer.model).registered
        assert f"backend {name} (registered: symmetric);" in str(summary(trainer.model))
        assert (nccl.calls["register"], count(nccl, "symmetric")) == (slabs, 0)
        nccl.calls.clear()
        trainer.train(2)
        x = torch.ones(3, WIDTH, device=DEVICE)
        step = nccl_stand_in.simulator().measure(lambda: trainer.model(x).sum().backward())
        assert set(nccl.calls) == SYMMETRIC
        assert (len(nccl.segments) - trials, step["host_waits"]) == (slabs, 0)


@both_backends
@on_devices(2)
def test_the_values_of_nccls_own_reduce_scatter_are_checked(name):
    """On gloo the backend sums for itself, so no run there would notice this mistake."""
    wrong = functools.partial(_collectives.reduce_scatter_single, op=dist.ReduceOp.MAX)
    with installed(name), mock.patch.object(_collectives, "reduce_scatter_single", wrong):
        trainer = Trainer(name, device_mesh())
        with pytest.raises(AssertionError, match=r"\.grad: Tensor-likes are not close"):
            trainer.train(1)


@both_backends
@on_devices(4)
def test_trains_on_uneven_lanes(name):
    with installed(name) as nccl:
        Trainer(name, device_mesh(), two_lane_net).train(2)
        Trainer(name, device_mesh(), placement=TensorAtomic()).train(2)
    assert set(nccl.calls) >= SYMMETRIC


@pytest.mark.parametrize("name, route", [("nccl", "ordinary"), ("rccl_sdma", "unregistered")])
@on_devices(4)
def test_trains_in_bf16_on_an_hsdp_mesh(name, route):
    with installed(name) as nccl:
        trainer = Trainer(name, device_mesh(2, 2), mp_policy=BF16).train(1)
        nccl.calls.clear()
        trainer.train(1)
    assert set(nccl.calls) == SYMMETRIC | {f"{route} all_reduce"}


@both_backends
@on_devices(2, 4)
def test_stock_fsdp2_trains_through_attach(name):
    with installed(name) as nccl:
        trainer = Trainer(name, device_mesh(), shard=shard_stock).train(1)
        nccl.calls.clear()
        trainer.train(1)
        assert set(nccl.calls) == SYMMETRIC


@both_backends
@on_devices(4)
def test_stock_hsdp_trains_through_attach(name):
    """FSDP2 sums over the replicas itself, in the gradient's own memory."""
    with installed(name) as nccl:
        trainer = Trainer(name, device_mesh(2, 2), shard=shard_stock).train(1)
        nccl.calls.clear()
        trainer.train(1)
        assert set(nccl.calls) == SYMMETRIC | {"unregistered all_reduce"}


@both_backends
@on_devices(2)
def test_manual_mode_leaves_registration_to_the_user(name):
    with installed(name, MFSDP_NCCL_REGISTER="manual") as nccl:
        mesh = device_mesh()
        trainer = Trainer(name, mesh)
        nccl.calls.clear()
        trainer.train(2)
        assert nccl.calls["register"] == 0
        for _ in range(2):
            shared_backend(name, mesh.get_group()).register()
        nccl.calls.clear()
        trainer.train(1)
        assert set(nccl.calls) == SYMMETRIC


@both_backends
@on_devices(2)
def test_a_second_model_is_registered_as_it_grows(name):
    with installed(name) as nccl:
        first = Trainer(name, device_mesh()).train(1)
        nccl.calls.clear()
        Trainer(name, device_mesh(), two_lane_net).train(1)  # Too large for the first one's slots.
        first.train(1)
        assert (nccl.calls["register"], count(nccl, "unregistered")) == (1, 0)


@both_backends
@on_devices(2)
def test_a_slab_is_freed_once_every_rank_is_done_with_it(name):
    with installed(name) as nccl, open_backend(name) as backend:
        trials = set(nccl.segments)
        backend.register()
        first = backend.allocate(1024, torch.uint8)
        if backend.rank == 0:
            del first
        kept = [backend.allocate(2048, torch.uint8)]
        assert sorted(segment.nbytes for segment in nccl.segments - trials) == [1024, 2048]
        first = None
        kept.append(backend.allocate(4096, torch.uint8))
        gc.collect()
        assert sorted(segment.nbytes for segment in nccl.segments - trials) == [2048, 4096]
        for tensor in kept:
            backend.all_reduce(tensor.fill_(1)).wait()
            assert tensor.unique().tolist() == [2]
        assert nccl.calls["symmetric all_reduce"] == 2


@on_devices(2)
def test_allocations_do_not_share_a_version_counter():
    with installed("nccl"), open_backend("nccl") as backend:
        backend.reserve([16, 16])
        saved, other = (backend.allocate(4, torch.float32).fill_(2) for _ in range(2))
        weight = torch.ones(4, device=DEVICE, requires_grad=True)
        loss = (weight * saved).sum()
        other.zero_()
        loss.backward()
        assert weight.grad.tolist() == [2] * 4


@pytest.mark.parametrize("kind", ["all_gather", "reduce_scatter", "all_reduce"])
@pytest.mark.parametrize("other", ["at byte 256 of registered slab 0", "in ordinary memory"])
@on_devices(2)
def test_unequal_offsets_in_registered_memory_are_named(kind, other):
    with installed("nccl") as nccl, open_backend("nccl") as backend:
        memory = backend.allocate(128, torch.float32).zero_()
        backend.register()
        theirs = torch.zeros(64, device=DEVICE) if "ordinary" in other else memory[64:]
        whole = theirs if backend.rank else memory[:64]
        shard = whole.chunk(2)[backend.rank]
        buffers = {"all_gather": (whole, shard), "reduce_scatter": (shard, whole)}
        getattr(backend, kind)(*buffers.get(kind, (whole,))).wait()
        with pytest.raises(CommunicationError, match=rf"(?s)rank 0.*at byte 0 .*rank 1.*{other}"):
            backend.exchange(b"")
        assert nccl.undefined.pop() == f"{kind} at offsets that differ between ranks"


@on_devices(2)
def test_unequal_reservations_are_named():
    with installed("nccl"), open_backend("nccl") as backend:  # noqa: SIM117
        with pytest.raises(CommunicationError, match=r"(?s)256 bytes.*512 bytes"):
            backend.reserve([256 << backend.rank])


@both_backends
@on_devices(2)
def test_a_failed_registration_on_one_rank_raises_on_all(name):
    with installed(name) as nccl, open_backend(name) as backend:
        backend.allocate(8, torch.uint8)
        nccl.registration_error = "unhandled system error" if backend.rank else None
        with pytest.raises(CommunicationError, match=r"unhandled system error.*NCCL_DEBUG"):
            backend.register()
        assert not backend.registered


@on_devices(2)
def test_a_rank_out_of_memory_stops_its_peer():
    with installed("nccl") as nccl, open_backend("nccl") as backend:
        backend.register()
        nccl.free_bytes = 0 if backend.rank else 1 << 20
        with pytest.raises(RuntimeError, match="out of memory"):
            backend.allocate(8, torch.uint8)


@pytest.mark.parametrize(
    "name, users, expected",
    [
        ("nccl", {}, {"NCCL_NVLS_ENABLE": "1"}),
        ("nccl", {"NCCL_NVLS_ENABLE": "0"}, {}),
        (
            "rccl_sdma",
            {},
            {"NCCL_CTA_POLICY": "2", "NCCL_CUMEM_ENABLE": "1", "NCCL_LOCAL_REGISTER": "0"},
        ),
        ("rccl_sdma", {"NCCL_CTA_POLICY": "2", "NCCL_LOCAL_REGISTER": "1", HOOK: "0"}, {}),
    ],
)
@on_devices(2)
def test_sets_what_the_user_has_not_before_the_library_reads_it(name, users, expected):
    with installed(name, **users) as nccl, warnings.catch_warnings():
        warnings.simplefilter("error")
        open_backend(name)
    assert (users | expected).items() <= nccl.environment.items()


@on_devices(2)
def test_says_when_it_is_too_late_for_the_environment():
    with installed("nccl") as nccl:
        nccl.start(dist.group.WORLD)
        with pytest.warns(UserWarning, match="too late.*export NCCL_NVLS_ENABLE=1"):
            open_backend("nccl")
        assert "NCCL_NVLS_ENABLE" not in os.environ
        nccl.version = (2, 29, 2)  # Its default is what we would set.
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            open_backend("nccl")
    with nccl_stand_in.installed("AMD"), pytest.warns(UserWarning, match=f"export {HOOK}=true"):
        open_backend("rccl_sdma")
    with installed("rccl_sdma", NCCL_CUMEM_ENABLE="1", NCCL_LOCAL_REGISTER="0") as nccl:
        nccl.start(dist.group.WORLD)
        with pytest.raises(CommunicationError, match=r"too late.*export NCCL_CTA_POLICY=2"):
            open_backend("rccl_sdma")
        nccl.communicator(dist.group.WORLD).options.config.cta_policy = 2
        open_backend("rccl_sdma")


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("nccl", {"version": (2, 26, 5)}, r"NCCL 2\.27 or later, and torch has 2\.26\.5"),
        ("nccl", {"NCCL_CUMEM_ENABLE": "0"}, "NCCL_CUMEM_ENABLE=0 .* do nothing"),
        ("nccl", {"NCCL_WIN_ENABLE": "0"}, "NCCL_WIN_ENABLE=0 .* do nothing"),
        ("nccl", {HOOK: "true"}, "skips the symmetric registration"),
        ("nccl", {"MFSDP_NCCL_REGISTER": "later"}, "'auto' or 'manual'"),
        ("nccl", {"MFSDP_NCCL_REGISTER": "manual"}, "(?s)disagree.*manual registration"),
        ("rccl_sdma", {"version": (2, 27, 7)}, r"RCCL 2\.28 or later"),
        ("rccl_sdma", {"NCCL_CTA_POLICY": "1"}, "off the copy engines"),
    ],
)
@on_devices(2)
def test_a_problem_on_one_rank_is_refused_on_all(name, options, message):
    ours = options if dist.get_rank() else {}
    with installed(name, **ours), pytest.raises(CommunicationError, match=message):
        open_backend(name)


@on_devices(2)
def test_rccl_sdma_says_what_keeps_it_from_the_copy_engines():
    with installed("rccl_sdma") as nccl:
        nccl.symmetric_memory.in_use = True
        with pytest.raises(CommunicationError, match="cannot switch from CUDA to NCCL"):
            open_backend("rccl_sdma")
    for version in (2, 28, 9), (2, 30, 7):
        nodes = installed("rccl_sdma", version=version, node=f"node{dist.get_rank()}")
        with nodes, pytest.warns(UserWarning, match="spans 2 nodes.*on compute units"):
            backend = open_backend("rccl_sdma")
            backend.register()
            assert backend.registration_kind() == "unknown"


@on_devices(2)
def test_a_group_without_nccl_is_refused():
    gloo = dist.new_group(backend="gloo")
    with installed("nccl"), pytest.raises(CommunicationError, match="does not use NCCL"):
        open_backend("nccl", gloo, device=DEVICE)


def test_says_why_it_is_unavailable():
    with nccl_stand_in.installed(None):
        assert "finds none. Use 'auto'" in NcclBackend.unavailable_reason(GPU)
    with nccl_stand_in.installed("AMD"):
        assert "Use 'rccl_sdma' or 'mori'" in NcclBackend.unavailable_reason(GPU)
        with mock.patch.object(_compat, "torch_release", lambda: (2, 11)):
            assert "torch 2.12" in RcclSdmaBackend.unavailable_reason(GPU)
    with nccl_stand_in.installed("NVIDIA"):
        assert "Use 'nccl'" in RcclSdmaBackend.unavailable_reason(GPU)
        assert "serves GPUs" in NcclBackend.unavailable_reason(torch.device("meta"))


def test_diagnosis_reports_the_library_and_its_environment():
    assert "NCCL" in NcclBackend.diagnose(GPU)  # Whatever this machine has.
    with nccl_stand_in.installed(NCCL_NVLS_ENABLE="0"):
        facts = NcclBackend.diagnose(GPU)
    assert (facts["NCCL"], facts["NCCL_NVLS_ENABLE"]) == ("2.28.9", "0")
    assert facts["peer access between all GPUs"] == "yes"
