"""`WeightSync` between devices: the right bits, in stream order, and no weights on the host."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from device_harness import DEVICE, DevicePool, device_mesh, gpu, on_devices
from device_training import twins_on_device
from fsdp_harness import whole
from mfsdp_comm import BlockFP8
from mfsdp_reshard import ReshardError, TensorParallel, WeightSync
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

SHAPES = {"q.w": (256, 256), "k.w": (128, 256), "o.w": (200, 256)}
QK = {"qk": ["q", "k"]}


def same_bits(left, right):
    return torch.equal(*(each.cpu().contiguous().view(torch.uint8) for each in (left, right)))


def weights_at(step):
    generator = torch.Generator().manual_seed(0)
    drawn = {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}
    return {name: (each + 1e-4 * step).to(DEVICE) for name, each in drawn.items()}


def sharded(weights):
    return {
        name: distribute_tensor(each, device_mesh(), [Shard(0)], src_data_rank=None)
        for name, each in weights.items()
    }


def served(weights):
    rank, size = dist.get_rank(), dist.get_world_size()
    joined = torch.cat([weights["q.w"].chunk(size)[rank], weights["k.w"]])
    return {"qk.w": joined, "o.w": weights["o.w"].chunk(size, 1)[rank].contiguous()}


def server_options():
    slices = TensorParallel(dist.get_rank(), dist.get_world_size(), {"qk": 0, "o": 1}, {"k": 1})
    return {"fused": QK, "tensor_parallel": slices}


class HostBytes(TorchDispatchMode):
    """Counts the bytes of every operation that has tensors on both the host and the device."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        leaves = torch.utils._pytree.tree_leaves((args, result))
        tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
        if len({each.device.type for each in tensors}) > 1:
            self.count += sum(each.nbytes for each in tensors if each.is_cpu)
        return result


@pytest.mark.parametrize("deltas, atomic", [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("quantize", [None, BlockFP8()], ids=["bf16", "fp8"])
@on_devices(2)
def test_a_servers_layout_on_a_side_stream(deltas, atomic, quantize):
    def expected_of(weights):
        if quantize is None:
            return {name: each.bfloat16() for name, each in served(weights).items()}
        pairs = {name: quantize.quantize(each) for name, each in served(weights).items()}
        return {n + s: t for n in pairs for s, t in zip(["", "_scale_inv"], pairs[n], strict=True)}

    destination = expected_of(weights_at(1000))
    options = server_options() | {"deltas": deltas, "atomic": atomic, "quantize": quantize}
    sync = WeightSync(sharded(weights_at(0)), destination, staging_bytes=1 << 20, **options)
    side, moved = gpu.Stream(), []
    for step in range(3):
        gpu.synchronize()
        with gpu.stream(side):
            source = sharded(weights_at(step))
            with HostBytes() as host:
                moved.append(sync.run(source, destination).bytes_moved)
        assert host.count < 2000
        # On the default stream, with no wait of our own.
        copies = {name: each.clone() for name, each in destination.items()}
        for name, each in expected_of(weights_at(step)).items():
            assert same_bits(copies[name], each), name
    assert moved[2] < moved[0] or not deltas or dist.get_world_size() == 1


@on_devices(2)
def test_a_model_trains_on_between_runs():
    twins = twins_on_device()
    destination = {name: each.bfloat16() for name, each in twins.plain.state_dict().items()}
    sync = WeightSync(twins.model.state_dict(), destination, deltas=True)
    for _ in range(3):
        twins.train(1)
        sync.run(twins.model.state_dict(), destination)
        for name, each in twins.model.state_dict().items():
            assert same_bits(destination[name], whole(each).bfloat16()), name


def train_apart(address):
    sync = WeightSync(sharded(weights_at(0)), {}, address=address, deltas=True)
    for step in range(2):
        source = sharded(weights_at(step))
        with HostBytes() as host:
            sync.run(source, {})
        assert host.count < 2000
    with pytest.raises(ReshardError, match="server at"):
        sync.run(source, {})
    sync.close()
    assert same_bits(source["q.w"].full_tensor(), weights_at(1)["q.w"])


def serve_apart(address):
    destination = {name: each.bfloat16() for name, each in served(weights_at(1000)).items()}
    sync = WeightSync({}, destination, address=address, **server_options())
    for step in range(2):
        sync.run({}, destination)
        for name, each in served(weights_at(step)).items():
            assert same_bits(destination[name], each.bfloat16()), name
    sync.close()


@pytest.mark.simulated  # NCCL refuses two ranks on one GPU, and each pool starts at the first.
def test_two_jobs_send_from_device_to_device():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with (
        DevicePool(2) as trainer,
        DevicePool(2) as server,
        ThreadPoolExecutor() as pool,
    ):
        serving = pool.submit(server.run, serve_apart, address)
        trainer.run(train_apart, address)
        serving.result()
