"""The `torch` backend, buffers and `attach` on a device."""

import contextlib
import os
import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from device_harness import DEVICE, IS_SIMULATED, gpu, on_devices
from device_training import train_unwatched, twins_on_device
from fsdp_harness import stock_blocks
from mfsdp_comm import (
    MXFP8,
    CommunicationError,
    DBuffer,
    QuantizedDBuffer,
    State,
    TorchBackend,
    open_backend,
)
from mfsdp_comm.testing import check_contract
from mfsdp_fsdp2 import attach
from mfsdp_layout import plan
from torch.distributed import fsdp
from vendor_suite import shard_stock, unequal_net

if IS_SIMULATED:
    import simulated_gpu


class OwnReduceScatter(TorchBackend):
    calls = 0

    def _reduce_scatter(self, shard, full, op):
        self.calls += 1
        return super()._reduce_scatter(shard, full, op)


@on_devices()
def test_all_to_all_and_dropped_handles():
    for check in ("all_to_all", "a_dropped_handle_frees_its_buffers"):
        check_contract("torch", check)


@on_devices()
def test_all_to_all_is_preferred_only_in_place_of_the_plain_reduce_scatter():
    def prefers(name="torch", group=None):
        with open_backend(name, group, device=DEVICE) as backend:
            return backend.prefers_all_to_all

    assert prefers() == (dist.get_world_size() > 1)
    assert not prefers(OwnReduceScatter)
    assert not prefers(group=dist.new_group(backend="gloo"))
    with mock.patch.dict(os.environ, MFSDP_ALL_TO_ALL="off"):
        assert not prefers()


FAKE_JOB = """
import torch.distributed as dist
from mfsdp_comm import open_backend

dist.init_process_group("fake", rank=0, world_size=32)
for ranks in (range(32), range(8), range(0, 32, 8), range(0, 32, 2), range(12)):
    backend = open_backend("torch", dist.new_group(list(ranks)), device="sim")
    print(backend.ranks_per_node, backend.prefers_all_to_all, end=", ")
"""


@pytest.mark.simulated
def test_a_fake_group_has_a_rank_for_each_device():
    output = subprocess.check_output([sys.executable, "-c", FAKE_JOB], text=True, timeout=120)

    assert output == "8 False, 8 True, 1 False, 4 False, 4 False, "


@contextlib.contextmanager
def on_side_stream(priority=-1):
    side = gpu.Stream(priority=priority)
    side.wait_stream(gpu.current_stream())
    with contextlib.ExitStack() as stack:
        if not hasattr(side, "priority"):
            told = property(lambda stream: priority * (stream == side))
            stack.enter_context(mock.patch.object(type(side), "priority", told, create=True))
        with gpu.stream(side):
            yield side


@on_devices()
def test_the_contract_holds_on_a_stream_of_raised_priority():
    with on_side_stream():
        for check in ("unequal_counts", "all_to_all", "waits_in_any_order", "dtypes"):
            check_contract("torch", check)


@pytest.mark.simulated
@pytest.mark.parametrize("priority", [0, -1])
@on_devices()
def test_only_a_stream_of_raised_priority_runs_the_collective_itself(priority):
    with open_backend("torch") as backend, mock.patch.object(simulated_gpu.cost, "latency", 1):
        tensor = torch.ones(4, device=DEVICE)
        start, end = gpu.Event(enable_timing=True), gpu.Event(enable_timing=True)
        with on_side_stream(priority):
            start.record()
            handle = backend.all_reduce(tensor)
            end.record()
        for reader in (gpu.Stream(), gpu.current_stream()):
            with gpu.stream(reader):
                handle.wait()
                total = tensor.sum()
        assert total.item() == 8
        assert (start.elapsed_time(end) > 900) == (priority < 0)


@on_devices()
def test_a_handle_on_the_current_stream_lets_go_of_its_buffers_safely():
    with open_backend("torch") as backend:
        for waits in (True, False):
            tensor = torch.ones(4, device=DEVICE)
            storage = weakref.ref(tensor.untyped_storage())
            with on_side_stream():
                handle = backend.all_reduce(tensor)
            del tensor
            assert storage() is not None
            if waits:
                handle.wait()
            else:
                del handle
            assert not IS_SIMULATED or storage() is None
            torch.zeros(4, device=DEVICE)  # The simulator reports a reuse that comes too soon.


TWO_LANES = plan({"wide": (8, 40016), "tall": (800, 31)}, 8)


def count_launches(work):
    return simulated_gpu.measure(work)["collectives"]


@pytest.mark.simulated
@pytest.mark.parametrize("name", ["torch", OwnReduceScatter])
@on_devices()
def test_lanes_go_out_as_one_launch(name):
    layout = TWO_LANES
    lanes = len(layout.lanes)
    assert lanes > 1
    with open_backend(name) as backend:
        values = torch.arange(float(DBuffer.numel(layout, (), ())), device=DEVICE)
        expected = DBuffer(layout, (), (), 3 * values)

        def launches(*moves):
            buffer = DBuffer(layout, [backend], [State.PARTIAL], values * (backend.rank + 1))
            steps = [buffer]
            counts = [
                count_launches(lambda to=to: steps.append(steps[-1].redistribute([to]).wait()))
                for to in moves
            ]
            assert all(map(torch.equal, steps[-1].lanes, expected.lanes))
            return counts

        for stream in (contextlib.nullcontext(), on_side_stream()):
            with stream:
                assert launches(State.REPLICATED) == [1]
                assert launches(State.SHARDED, State.REPLICATED) == [
                    1 if name == "torch" else lanes,
                    1,
                ]
        assert name == "torch" or backend.calls == 2 * lanes


@on_devices()
def test_a_mismatch_in_one_launch_is_named():
    layout = TWO_LANES
    with open_backend("torch") as backend:
        storage = torch.zeros(DBuffer.numel(layout, (), ()), device=DEVICE)
        buffer = DBuffer(layout, [backend], [State.REPLICATED], storage)
        buffer.all_gather(tag=f"layer {backend.rank}").wait()
        if backend.world_size > 1:
            with pytest.raises(CommunicationError, match=r"rank 1: layer 1 \[all_gather"):
                backend.exchange(b"")


@pytest.mark.simulated
@on_devices()
def test_values_and_scales_go_out_as_one_launch():
    shapes = {"a": (5, 96), "b": (3, 32), "c": (1, 64)}
    weights = {name: torch.arange(1.0, 1 + a * b).view(a, b) for name, (a, b) in shapes.items()}
    with open_backend("torch") as backend:
        contents = MXFP8(), plan(shapes, 2), [backend], [State.REPLICATED]
        storage = backend.allocate(QuantizedDBuffer.storage_nbytes(*contents), torch.uint8)
        whole = QuantizedDBuffer.in_storage(*contents, storage)
        for name, weight in weights.items():
            rows = whole.shard.values.rows(name)
            whole.shard.quantize_(name, weight[rows.start : rows.stop])

        assert count_launches(lambda: whole.shard.redistribute([State.REPLICATED]).wait()) == 1
        for name, weight in weights.items():
            expected = MXFP8().dequantize(*MXFP8().quantize(weight))
            assert torch.equal(whole.dequantize(name).cpu(), expected)


@pytest.mark.simulated
@on_devices()
def test_attach_lets_the_next_gather_overlap_a_copy_out():
    def shard_plainly(model, backend, **options):
        stock_blocks(model, **options)

    def seconds_of_forward(shard):
        twins = train_unwatched(twins_on_device(unequal_net, shard=shard, backend="torch").train(1))
        x = twins.batch(0)
        with mock.patch.multiple(simulated_gpu.cost, latency=1e-2, kernel=1e-3), torch.no_grad():
            return simulated_gpu.measure(lambda: twins.model(x))["seconds"]

    assert seconds_of_forward(shard_stock) < 1.001 * seconds_of_forward(shard_plainly)


@on_devices()
def test_attach_keeps_the_weights_of_a_module_that_is_called_twice_in_a_row():
    def build():
        net = unequal_net()
        net.blocks.insert(1, net.blocks[1])
        return net

    def shard(model, backend, **options):
        for module in (*dict.fromkeys(model.blocks), model):
            fsdp.fully_shard(module, **options)
        attach(model, backend)

    train_unwatched(twins_on_device(build, shard=shard, backend="torch").train(1))
