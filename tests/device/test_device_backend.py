"""The `torch` backend on a device."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch.distributed as dist
from device_harness import DEVICE, on_devices
from mfsdp_comm import TorchBackend, open_backend
from mfsdp_comm.testing import check_contract


class OwnReduceScatter(TorchBackend):
    def _reduce_scatter(self, shard, full, op):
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
