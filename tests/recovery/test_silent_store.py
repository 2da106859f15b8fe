"""A store whose host has lost power closes no connection. Ranks must still raise in time."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from mfsdp_comm import CommunicationError, _compat
from mfsdp_comm._control import group as control_groups
from mfsdp_comm.bench_support import Workers
from mfsdp_comm.control import GroupChannel
from mfsdp_comm.testing import RankPool

_served = []


def serve(_):
    _served.append(dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False))
    return _served[0].port


def use_a_store_that_falls_silent(port, server):
    store = dist.TCPStore("127.0.0.1", port)
    _compat.store_of = lambda _: store
    used, unused = dist.new_group(), dist.new_group()
    channel = GroupChannel(used)
    channel.exchange(b"")
    control_groups._STORE_SECONDS = 1
    _compat.timeout_seconds = lambda _: 1
    if dist.get_rank() == 0:
        os.kill(server, signal.SIGSTOP)
        while "stopped" not in Path(f"/proc/{server}/status").read_text():
            time.sleep(0.01)
        time.sleep(0.2)  # Its other threads stop a moment later.
    dist.barrier()

    assert channel.first_failure(f"rank {dist.get_rank()}") == f"rank {dist.get_rank()}"
    assert channel.new_decision().settle() is False
    for connect in (lambda: GroupChannel(unused), lambda: channel.connect([], "data")):
        with pytest.raises(CommunicationError, match="store did not answer in 3 s"):
            connect()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_call_waits_for_ever():
    with RankPool(2) as pool:
        pool.run(dist.barrier)
        with Workers([0], "forkserver") as server:
            (port,) = server.call(serve, seconds=60)
            pool.run(use_a_store_that_falls_silent, port.value, *server.pids)
