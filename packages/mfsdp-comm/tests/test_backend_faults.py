"""Every fault is named, on every surviving rank."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from mfsdp_comm import CommunicationError, TorchBackend, open_backend, shared_backend
from mfsdp_comm.testing import RankDied, RankPool, ranks

BOTH = pytest.mark.parametrize("name", ["torch", "shm"])


class DeferredBackend(TorchBackend):
    """Compares operations as on GPUs."""

    compare_before_issue = False


def gather(backend, tag="weights", dtype=torch.float32, count=4):
    output = torch.zeros(count * backend.world_size, dtype=dtype)
    return backend.all_gather(output, torch.ones(count, dtype=dtype), tag=tag)


def error_of(action):
    with pytest.raises(CommunicationError) as caught:
        action()
    return str(caught.value)


DEVIATIONS = {
    "all_gather of 15 x float32": lambda backend: gather(backend, count=5).wait(),
    "all_gather of 12 x int32": lambda backend: gather(backend, dtype=torch.int32).wait(),
    "biases [all_gather": lambda backend: gather(backend, "biases").wait(),
    "all_reduce of 12": lambda backend: backend.all_reduce(torch.ones(12), tag="weights").wait(),
    "in counts [3, 4, 5]": lambda backend: backend.all_gather(
        torch.zeros(12), torch.ones(4), counts=[3, 4, 5], tag="weights"
    ).wait(),
    "end of step [exchange]": lambda backend: backend.exchange(b"x" * 999, tag="end of step"),
    "allocate of 7 x uint8": lambda backend: backend.allocate(7, torch.uint8),
}


def deviate_on_rank_1(name, deviation):
    with open_backend(name) as backend:
        output = torch.zeros(12)
        if backend.rank == 1:
            first = error_of(lambda: DEVIATIONS[deviation](backend))
        else:
            first = error_of(
                lambda: backend.all_gather(output, torch.ones(4), tag="weights").wait()
            )
        return first, error_of(lambda: gather(backend)), output.sum().item()


@BOTH
@pytest.mark.parametrize("deviation", DEVIATIONS)
def test_mismatch_is_named_before_data_moves(name, deviation):
    for first, later, received in ranks(3).run(deviate_on_rank_1, name, deviation):
        assert "rank 0, rank 2: weights [all_gather of 12 x float32]" in first
        assert deviation in first.split("rank 1: ")[1].splitlines()[0]
        assert first in later
        assert received <= 4  # At most this rank's own shard.


def differ_at_the_end_of_a_long_tag(name):
    with open_backend(name) as backend:
        return error_of(lambda: gather(backend, "é" * 999 + str(backend.rank)).wait())


@BOTH
def test_long_tags_are_compared_in_full(name):
    for message in ranks(2).run(differ_at_the_end_of_a_long_tag, name):
        assert "Ranks disagree" in message


def reorder_without_comparing():
    with open_backend(DeferredBackend) as backend:
        gather(backend, "earlier step").wait()
        backend.exchange(b"")
        for layer in "abc" if backend.rank == 0 else "acb":
            gather(backend, f"layer {layer}").wait()
        return error_of(lambda: backend.exchange(b""))


def test_deferred_comparison_names_the_first_difference_at_the_next_exchange():
    for message in ranks(2).run(reorder_without_comparing):
        assert "rank 0: layer b [" in message
        assert "rank 1: layer c [" in message


def skip_without_comparing():
    with open_backend(DeferredBackend) as backend:
        # As on a GPU, the host of the rank that does not skip runs ahead of the collective.
        handle = gather(backend, "layer a") if backend.rank == 0 else None
        message = error_of(lambda: backend.exchange(b"", tag="end of step"))
        del handle
        return message


def test_deferred_comparison_names_a_skipped_operation():
    for message in RankPool(2).run_each(skip_without_comparing):
        assert "rank 0: layer a [" in message
        assert "rank 1: end of step [exchange]" in message


def set_up_one_more_time_on_rank_1(name):
    with shared_backend(name) as backend:
        if backend.rank == 1:
            return error_of(lambda: shared_backend(name))
        return error_of(lambda: gather(backend).wait())


@BOTH
def test_extra_shared_backend_call_is_a_mismatch(name):
    # New ranks: if an earlier test left a second shared backend, rank 1 would wait on that one.
    with RankPool(2) as pool:
        messages = pool.run(set_up_one_more_time_on_rank_1, name)
    for message in messages:
        assert "rank 0: weights" in message
        assert "rank 1: setting up" in message


def leave_on_rank_1(name, how):
    backend = open_backend(name)
    gather(backend).wait()
    if backend.rank == 1:
        time.sleep(0.1)  # Peers are waiting by now.
        if how == "close":
            return backend.close()
        if how == "abort":
            return backend.abort("out of patience")
        if how == "raise":
            with pytest.raises(KeyError), backend:
                raise KeyError("no such batch")
            return None
        os._exit(0) if how == "exit" else os.kill(os.getpid(), signal.SIGKILL)
    return error_of(lambda: gather(backend, "layer 3").wait())


@BOTH
@pytest.mark.parametrize(
    "how, phrase",
    [
        ("close", "rank 1 closed the backend"),
        ("abort", "rank 1 aborted: out of patience"),
        ("raise", "rank 1 aborted: KeyError: 'no such batch'"),
    ],
)
def test_peer_that_leaves_is_named(name, how, phrase):
    for message in ranks(3).run(leave_on_rank_1, name, how)[::2]:
        assert phrase in message
        assert "layer 3" in message


@BOTH
@pytest.mark.parametrize("how, exit_code", [("exit", 0), ("kill", -signal.SIGKILL)])
def test_dead_peer_is_named(name, how, exit_code):
    outcomes = RankPool(3).run_each(leave_on_rank_1, name, how, timeout=10)

    assert outcomes[1] == RankDied(exit_code)
    for message in outcomes[::2]:
        assert "Lost rank 1, which exited or was killed, in layer 3" in message


def die_inside_a_collective():
    backend = open_backend(DeferredBackend)  # No header stops the peers from starting it.
    if backend.rank == 1:
        time.sleep(0.2)
        os._exit(1)
    return error_of(lambda: gather(backend, "layer 3").wait())


def test_death_inside_a_gloo_collective_is_named():
    for message in RankPool(3).run_each(die_inside_a_collective, timeout=10)[::2]:
        assert "Lost rank 1" in message


def zombie_counts_as_running():
    from mfsdp_comm._shm.faults import Process

    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        os.read(reader, 1)
        os._exit(0)
    process = Process.find(child)
    before = process.is_running()
    os.write(writer, b"x")
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)  # Leaves it unreaped.
    after = process.is_running()
    os.waitpid(child, 0)
    os.close(reader), os.close(writer)
    return before, after


def test_zombie_is_dead():
    assert ranks(1).run(zombie_counts_as_running) == [(True, False)]


def stall_on_rank_1(name):
    group = dist.new_group(timeout=timedelta(seconds=60))
    backend = open_backend(name, group)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.5), group)
    message = None if backend.rank == 1 else error_of(lambda: gather(backend, "layer 3").wait())
    dist.barrier()
    backend.close()
    dist.destroy_process_group(group)
    return message


@BOTH
def test_stalled_peer_is_named_at_the_groups_present_timeout(name):
    for message in ranks(3).run(stall_on_rank_1, name, timeout=10)[::2]:
        assert "Waited 0.5 s, the process group's timeout, for rank 1 in layer 3" in message


def run_an_extra_step_on_rank_1():
    with open_backend("shm") as backend:
        message = error_of(lambda: gather(backend, "layer 0").wait()) if backend.rank else None
        dist.barrier()
        return message


def test_extra_step_against_a_torch_barrier_is_named_long_before_the_timeout():
    message = ranks(2).run(run_an_extra_step_on_rank_1, timeout=10)[1]

    assert "rank 1: layer 0" in message
    assert "rank 0: a torch.distributed collective" in message


def wait_while_a_peer_finishes_a_slow_torch_collective():
    with open_backend("shm") as backend:
        if backend.rank == 2:
            time.sleep(4)
        # Rank 1 blocks in it for seconds while rank 0, which has issued it too, waits for rank 1.
        work = dist.all_reduce(torch.ones(1), async_op=backend.rank == 0)
        gather(backend).wait()
        return work is None or work.wait()


def test_slow_torch_collective_is_no_false_alarm():
    assert all(ranks(3).run(wait_while_a_peer_finishes_a_slow_torch_collective))


def abort_from_another_thread(name):
    with open_backend(name) as backend:
        if backend.rank == 0:
            threading.Timer(0.1, backend.abort, ["the other axis failed"]).start()
        message = error_of(lambda: gather(backend).wait()) if backend.rank < 2 else ""
        dist.barrier()
        return message


@BOTH
def test_abort_ends_waits_that_are_for_another_rank(name):
    for message in ranks(3).run(abort_from_another_thread, name, timeout=10)[:2]:
        assert "the other axis failed" in message


def overwrite_after_aborting():
    with open_backend("shm") as backend:
        output = backend.allocate(8, torch.float32)
        handle = backend.all_gather(output, torch.ones(4))
        if backend.rank == 0:
            handle.wait_readable()
            backend.abort("giving up")
            output.fill_(-1)
        dist.barrier()
        return error_of(handle.wait) if backend.rank else None


def test_buffer_of_an_aborted_peer_is_not_trusted():
    assert "giving up" in ranks(2).run(overwrite_after_aborting)[1]


def allocate_too_much(name):
    with open_backend(name) as backend, pytest.raises((MemoryError, RuntimeError)) as caught:
        backend.allocate(1 << 60, torch.uint8)
    return str(caught.value)


@BOTH
def test_impossible_allocation_raises_on_every_rank(name):
    for message in ranks(2).run(allocate_too_much, name):
        assert "memory" in message
