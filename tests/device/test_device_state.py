"""Our optimizers, checkpoints and resharding, with state on the device."""

import functools
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from device_harness import DEVICE, DevicePool, device_mesh, gpu, on_devices
from device_training import no_host_wait, train_unwatched, twins_on_device
from fsdp_harness import Net, assert_same_rows, seeded, shard_blocks
from mfsdp_comm.testing import RankDied
from mfsdp_fsdp2 import CPUOffloadPolicy, load_safetensors, save_safetensors
from mfsdp_fsdp2.optim import AdamW8bit, Muon
from mfsdp_layout import BlockAtomic, TensorAtomic
from mfsdp_reshard import ReshardError, _copier, plan_transfer, reshard, transfer
from test_checkpoints import adam, restore, state_of
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

FULL = torch.arange(256.0 * 96).view(256, 96)
OPTIMIZERS = {
    "adamw8bit": (AdamW8bit, AdamW8bit),
    "muon": (functools.partial(Muon, lr=0.02), functools.partial(torch.optim.Muon, lr=0.02)),
}


@pytest.mark.parametrize("placement", [None, TensorAtomic()], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
@on_devices(2, 4)
def test_our_optimizers_equal_an_unsharded_run_without_a_host_wait(name, placement):
    """Given the same gradients, since both round in ways that amplify a last bit."""
    plain = seeded(lambda: Net(1)).to(DEVICE)
    model = shard_blocks(seeded(lambda: Net(1)), mesh=device_mesh(), placement=placement)
    ours, theirs = ([p for p in each.parameters() if p.ndim == 2] for each in (model, plain))
    optimizer, oracle = OPTIMIZERS[name][0](ours), OPTIMIZERS[name][1](theirs)
    for step in range(3):
        for actual, expected in zip(ours, theirs, strict=True):
            expected.grad = torch.randn(expected.shape).to(DEVICE)
            actual.grad = torch.empty_like(actual).copy_(expected.grad)
        oracle.step()
        if step:
            with no_host_wait():
                optimizer.step()
        else:
            optimizer.step()
    for actual, expected in zip(ours, theirs, strict=True):
        assert_same_rows(actual, expected, "weight", rtol=0, atol=2e-7)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("options", [{}, {"offload_policy": CPUOffloadPolicy()}], ids=str)
@on_devices(2, 4)
def test_a_checkpoint_resumes_in_another_layout(tmp_path, options, is_async):
    folder = tmp_path / str(dist.get_world_size())
    old = twins_on_device(lambda: Net(1), optimizer=adam, **options).train(1)
    state = state_of(old.model, old.optimizer)
    if is_async:
        dcp.async_save(state, checkpoint_id=folder).result()
    else:
        dcp.save(state, checkpoint_id=folder)

    new = twins_on_device(lambda: Net(1), optimizer=adam, placement=TensorAtomic())
    state = state_of(new.model, new.optimizer)
    dcp.load(state, checkpoint_id=folder)
    restore(new.model, new.optimizer, state)
    new.plain.load_state_dict(old.plain.state_dict())
    new.plain_optimizer.load_state_dict(old.plain_optimizer.state_dict())
    new.train(2)


@on_devices(2)
def test_safetensors_round_trip(tmp_path):
    old, new = (twins_on_device(lambda: Net(1)) for _ in range(2))
    save_safetensors(old.train(1).model, tmp_path)
    load_safetensors(new.model, tmp_path)
    new.plain.load_state_dict(old.plain.state_dict())
    new.assert_weights()


def spread(full, placement, device=DEVICE):
    mesh = DeviceMesh(device, list(range(dist.get_world_size())), _init_backend=False)
    return distribute_tensor(full.to(device, copy=True), mesh, [placement], src_data_rank=None)


@pytest.mark.parametrize("to", [DEVICE, "cpu"])
@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Replicate()], ids=str)
@on_devices(2, 4)
def test_transfer(placement, to):
    source = {"w": spread(FULL, Shard(0)), "b": spread(FULL[0], Shard(0))}
    destination = {
        "w": spread(torch.zeros_like(FULL), placement, to),
        "b": spread(torch.zeros(96, dtype=torch.float64), Replicate(), to),
    }
    transfer(source, destination, staging_bytes=8192)
    assert torch.equal(destination["w"].to_local(), spread(FULL, placement, to).to_local())
    assert destination["b"].to_local().tolist() == FULL[0].tolist()


@pytest.mark.parametrize("planned_on", [None, DEVICE, "cpu"])
@on_devices(2, 4)
def test_a_transfer_fills_a_quarter_of_its_cap_for_all_peers_at_once(planned_on):
    size, cap = dist.get_world_size(), 12 * 4096
    fulls = {str(n): FULL + n for n in range(4)}

    def sides(device):
        source = {name: spread(full, Shard(0), device) for name, full in fulls.items()}
        return source, {name: spread(-FULL, Shard(1), device) for name in fulls}

    run = functools.partial(transfer, staging_bytes=cap)
    if planned_on:
        run = plan_transfer(*sides(planned_on), staging_bytes=cap).run
    for device in ("cpu", DEVICE) if planned_on != DEVICE else (DEVICE, "cpu"):
        source, destination = sides(device)
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as post:
            report = run(source, destination)
        extra = torch.accelerator.max_memory_allocated() - before
        for name, full in fulls.items():
            assert torch.equal(
                destination[name].to_local(), spread(full, Shard(1), device).to_local()
            )
        assert report.staging_bytes <= cap
        if device == DEVICE and size > 1:
            assert extra <= cap + 512  # the element that connects the group
            assert post.call_count == 8
            assert {len(call.args[0]) for call in post.call_args_list} == {2 * (size - 1)}
        post.reset_mock()  # It holds the staging buffers.


@on_devices(2, 4)
def test_reshard_to_other_placements_in_the_middle_of_accumulating():
    twins = twins_on_device(lambda: Net(2), optimizer=adam).train(1)
    for placement in (TensorAtomic(), BlockAtomic(8)):
        twins.backward()
        reshard(twins.model, twins.optimizer, placement=placement)
        train_unwatched(twins.train(1), 1)


@on_devices(4)
def test_reshard_from_fsdp_to_hsdp_and_back():
    twins = twins_on_device(lambda: Net(2), optimizer=adam).train(1)
    for mesh in (device_mesh(2, 2), device_mesh()):
        reshard(twins.model, twins.optimizer, mesh)
        train_unwatched(twins.train(1), 1)


def lose_a_peer(to, after_messages):
    source, destination = spread(FULL, Shard(0)), spread(torch.zeros_like(FULL), Shard(1), to)
    pack, packed = _copier.Copier.pack, []

    def pack_then_die(*arguments):
        if dist.get_rank() == 1 and len(packed) == after_messages:
            os.kill(os.getpid(), signal.SIGKILL)
        packed.append(pack(*arguments))

    with (
        mock.patch.object(_copier.Copier, "pack", pack_then_die),
        pytest.raises(ReshardError, match="closed connection") as raised,
    ):
        transfer({"w": source}, {"w": destination}, staging_bytes=8192)
    assert "simulated GPU" not in str(raised.value)
    gpu.synchronize()  # The device must be free to save what this rank holds.
    assert torch.equal(source.to_local(), spread(FULL, Shard(0)).to_local())


@pytest.mark.simulated
@pytest.mark.parametrize("to, after_messages", [(DEVICE, 0), (DEVICE, 3), ("cpu", 3)])
def test_a_dead_peer_wakes_a_transfer_that_waits_for_the_device(to, after_messages):
    survivor, victim = DevicePool(2).run_each(lose_a_peer, to, after_messages)
    assert victim == RankDied(-signal.SIGKILL)
    assert survivor is None
