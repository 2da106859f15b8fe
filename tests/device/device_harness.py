"""Real ranks on the accelerator: the simulated GPU, or real ones."""

import atexit
import functools
import inspect
import os
import socket
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from mfsdp_comm.testing import RankPool
from torch.distributed.device_mesh import init_device_mesh

DEVICE = torch.accelerator.current_accelerator().type
IS_SIMULATED = DEVICE == "sim"
gpu = torch.get_device_module(DEVICE)


class DevicePool(RankPool):
    """Rank r has device r, and the default group carries its tensors as NCCL would.

    With `bound`, that group is made with `device_id=`.
    """

    def __init__(self, world_size, *, bound=False, timeout=120, **options):
        super().__init__(world_size, timeout=timeout, **options)
        self._bound = bound

    def _start(self):
        super()._start()
        super().run(_join, self._folder / "device-store", self._bound, self._group_timeout)

    def run(self, fn, /, *args, **kwargs):
        return super().run(_checked, fn, *args, **kwargs)


def _join(store_file, bound, group_timeout):
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    _set_nccl_environment(rank, size)
    device = torch.device(DEVICE, rank % gpu.device_count())
    gpu.set_device(device)
    dist.init_process_group(
        f"cpu:gloo,{DEVICE}:{dist.get_default_backend_for_device(DEVICE)}",
        store=dist.FileStore(str(store_file), size),
        rank=rank,
        world_size=size,
        device_id=device if bound else None,
        timeout=group_timeout and timedelta(seconds=group_timeout),
    )


def _set_nccl_environment(rank, size):
    """At each call, since a pool gives its ranks the caller's environment."""
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if size > gpu.device_count():  # NCCL lets ranks share a GPU if it takes them for other hosts
        os.environ.update(NCCL_HOSTID=f"{socket.gethostname()}-{rank}", NCCL_IB_DISABLE="1")


def _checked(fn, *args, **kwargs):
    _set_nccl_environment(dist.get_rank(), dist.get_world_size())
    result = fn(*args, **kwargs)
    gpu.synchronize()
    if IS_SIMULATED:
        faults = sys.modules["simulated_gpu"].take_faults()
        assert not faults, f"The simulated GPU's faults were caught and ignored: {faults}"
    return result


@functools.cache
def device_ranks(world_size, bound=False):
    pool = DevicePool(world_size, bound=bound)
    atexit.register(pool.close)
    return pool


def on_devices(*sizes, bound=False):
    """Runs the test's body on each number of ranks (2 by default).

    With MFSDP_TEST_RANKS=1 it runs on one rank instead, unless it needs four.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            for size in _world_sizes(sizes or (2,)):
                device_ranks(size, bound).run(_run_body, test, arguments)

        return test

    return decorate


def _world_sizes(sizes):
    if os.environ.get("MFSDP_TEST_RANKS") != "1":
        return sizes
    if min(sizes) > 2:
        pytest.skip(f"Needs {min(sizes)} ranks.")
    return (1,)


def _run_body(test, arguments):
    inspect.unwrap(test)(**arguments)


@functools.cache
def device_mesh(*shape, names=("replicate", "shard")):
    """By default, all ranks in a row."""
    shape = shape or (dist.get_world_size(),)
    return init_device_mesh(DEVICE, shape, mesh_dim_names=names[-len(shape) :])
