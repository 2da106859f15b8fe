"""A rank's messages and descriptors do not grow with the world, in training or after a transfer."""

import sys

import pytest
import torch
import torch.distributed as dist
from mfsdp_comm import TorchBackend, open_backend
from mfsdp_comm.testing import RankPool, ranks
from mfsdp_fsdp2._bench.coordination import count_in_training, open_descriptors
from mfsdp_reshard import transfer
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor


def train_and_transfer():
    before = open_descriptors()
    writes, _ = count_in_training()
    mesh = DeviceMesh("cpu", list(range(dist.get_world_size())), _init_backend=False)
    full = torch.arange(64.0 * 64).view(64, 64)
    rows, columns = (distribute_tensor(full, mesh, [Shard(d)], src_data_rank=None) for d in (0, 1))
    destination = torch.zeros_like(columns)
    transfer({"w": rows}, {"w": destination})
    assert torch.equal(destination.to_local(), columns.to_local())
    return writes, open_descriptors() - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_from_8_to_32_ranks_writes_at_most_double_and_descriptors_grow_by_at_most_8():
    most = {}
    for size in (8, 32):
        with RankPool(size, timeout=200) as pool:
            most[size] = [max(each) for each in zip(*pool.run(train_and_transfer), strict=True)]

    (few_writes, few_descriptors), (writes, descriptors) = most.values()
    assert 0 < writes <= 2 * few_writes
    assert descriptors <= few_descriptors + 8


class AsOnNccl(TorchBackend):
    compare_before_issue = False

    def __init__(self, group, device):
        super().__init__(group, device)
        self._on_gloo = False


def lines_run_in_collectives():
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return count if frame.f_globals["__name__"].startswith("mfsdp") else None

    with open_backend(AsOnNccl) as backend:
        # Complex, because such counts have to be converted.
        full = torch.zeros(8 * backend.world_size, dtype=torch.complex64)
        shard = torch.zeros(8, dtype=torch.complex64)
        for tracer in (None, count):  # The first round fills caches.
            sys.settrace(tracer)
            backend.all_gather(full, shard).wait()
            backend.reduce_scatter(shard, full).wait()
            backend.all_reduce(full).wait()
            sys.settrace(None)
        backend.exchange(b"")
    return lines


def test_no_even_collective_loops_over_its_peers():
    few, many = (max(ranks(size).run(lines_run_in_collectives)) for size in (2, 4))

    assert 0 < few == many
