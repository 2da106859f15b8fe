"""Ranks of one host read each other's messages in shared memory."""

import contextlib
import os
import platform
import signal
import sys
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from mfsdp_comm.testing import RankDied, RankPool, ranks
from mfsdp_reshard import ReshardError, _coordinator, _copier, _outboxes, transfer

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86-64"
)

VALUES = torch.arange(2.0**14)


def send_to_rank_1(cap=2**15):
    """Whether the values arrived, on the rank that gets them. By default, in 32 messages."""
    source, destination = {"w": VALUES}, {"w": torch.zeros_like(VALUES)}
    transfer(*(({}, destination) if dist.get_rank() else (source, {})), staging_bytes=cap)
    return not dist.get_rank() or torch.equal(destination["w"], VALUES)


def before_unpacking(action):
    real = _copier.Copier.unpack
    return mock.patch.object(_copier.Copier, "unpack", lambda *call: (action(), real(*call)))


def bytes_posted(nodes):
    os.environ["MFSDP_NODE"] = nodes[dist.get_rank()]
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as post:
        assert send_to_rank_1()
    return sum(each.tensor.nbytes for call in post.call_args_list for each in call.args[0])


def test_only_ranks_of_different_nodes_put_the_values_on_the_wire():
    assert ranks(2).run(bytes_posted, "ab") == [VALUES.nbytes] * 2
    assert max(ranks(2).run(bytes_posted, "aa")) < VALUES.nbytes / 100


def read_slowly(sender_waits):
    no_wait = mock.patch.object(_coordinator.Coordinator, "wait_for", lambda *_: None)
    with (
        before_unpacking(lambda: time.sleep(0.01)),
        contextlib.nullcontext() if sender_waits else no_wait,
    ):
        return send_to_rank_1()


@pytest.mark.parametrize("sender_waits", [True, False])
def test_a_slow_reader_gets_the_right_values_because_the_sender_waits(sender_waits):
    assert all(ranks(2).run(read_slowly, sender_waits)) == sender_waits


def stop_reading(signal_number):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    with before_unpacking(lambda: (time.sleep(0.3), os.kill(os.getpid(), signal_number))):
        try:
            send_to_rank_1()
        except (ReshardError, KeyboardInterrupt) as error:
            return type(error)


@pytest.mark.parametrize(
    "signal_number, fate",
    [(signal.SIGKILL, RankDied(-signal.SIGKILL)), (signal.SIGINT, KeyboardInterrupt)],
)
def test_a_sender_does_not_wait_for_a_reader_that_has_left(signal_number, fate):
    assert RankPool(2).run_each(stop_reading, signal_number) == [ReshardError, fate]


def stall():
    with before_unpacking(lambda: time.sleep(3)):
        try:
            send_to_rank_1()
        except ReshardError as error:
            return str(error)


def test_a_reader_that_stalls_is_named_at_the_timeout():
    for message in RankPool(2, group_timeout=2).run_each(stall):
        assert "Timed out waiting for rank 1" in message


def held():
    with open("/proc/self/maps") as maps:
        return sum("memfd:mfsdp" in line for line in maps), len(os.listdir("/proc/self/fd"))


REFUSALS = {
    "offer": (_outboxes.host_memory, "offer", PermissionError("denied")),
    "open": (os, "readlink", PermissionError("denied")),
    "map": (torch, "from_file", RuntimeError("unable to mmap")),
}


def without_shared_memory(step):
    owner, name, error = REFUSALS[step]
    refusal = mock.patch.object(owner, name, side_effect=error)
    transfer({}, {})
    before = held()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with refusal if dist.get_rank() else contextlib.nullcontext():
            assert send_to_rank_1() and send_to_rank_1()
    assert held() == before
    return [str(each.message) for each in caught]


@pytest.mark.parametrize("step", REFUSALS)
def test_ranks_that_cannot_share_memory_say_so_once_and_use_gloo(step):
    for (warning,) in RankPool(2).run_each(without_shared_memory, step):
        assert "so they send over gloo" in warning


def warn_with_an_error():
    warnings.simplefilter("ignore" if dist.get_rank() else "error")
    refusal = mock.patch.object(_outboxes.host_memory, "offer", side_effect=PermissionError)
    with refusal if dist.get_rank() else contextlib.nullcontext():
        with pytest.raises(ReshardError, match="rank 0: UserWarning"):
            send_to_rank_1()
        return send_to_rank_1()


def test_a_rank_that_makes_the_warning_an_error_leaves_nobody_waiting():
    assert RankPool(2).run_each(warn_with_an_error) == [True, True]


def repeat():
    transfer({}, {})
    before, sizes = held(), []
    for cap in (2**12, 2**15):
        assert send_to_rank_1(cap)
        assert held() == before
    for cap in (2**12, 2**15, 2**12):
        assert send_to_rank_1(cap)
        sizes.append(len(_coordinator.coordinator_of(None).outboxes._own.messages))
    return sizes


def test_only_a_repeated_transfer_keeps_its_outbox_and_that_follows_the_cap():
    assert RankPool(2).run_each(repeat)[0] == [2**11, 2**14, 2**11]
