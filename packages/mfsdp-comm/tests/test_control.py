"""Agreement over the control group.

On 8 ranks the tree is 0-1, with 2 to 5 under 0, and 6 and 7 under 1.
"""

import contextlib
import itertools
import os
import signal
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import mfsdp_comm
import pytest
import torch
import torch.distributed as dist
from mfsdp_comm import CommunicationError, TorchBackend, _compat, open_backend, shared_backend
from mfsdp_comm._control.address import Endpoint
from mfsdp_comm._control.link import Link
from mfsdp_comm._control.rendezvous import Rendezvous
from mfsdp_comm.control import Control
from mfsdp_comm.testing import RankPool, ranks


class DeferredBackend(TorchBackend):
    """Compares operations as on GPUs."""

    compare_before_issue = False


# Interrupting at every line takes minutes, so by default the tests take a sample.
STRIDE = int(os.environ.get("MFSDP_TEST_INTERRUPT_STRIDE", "19"))
LIMIT = 60 + 100 / STRIDE
EACH_KIND = pytest.mark.parametrize("name", ["torch", DeferredBackend, "shm"])


@pytest.fixture(scope="module")
def eight():
    with RankPool(8) as pool:
        yield pool


def error_of(action, kind=CommunicationError):
    with pytest.raises(kind) as caught:
        action()
    return str(caught.value)


def check_agreement(control):
    rank = dist.get_rank()
    for spacing in (1, 2_800, 50_000):
        expected = sum(1 << spacing * each for each in range(8))
        assert control.union(1 << spacing * rank, "masks", digest=-(2**70)) == expected
    assert control.union(0, "nothing") == 0
    assert control.union(1, "one differs", digest=rank == 7) is None
    assert control.union(1, "halves differ", digest=rank // 4) is None
    assert control.gather({"odd": rank % 2}, "values") == [
        ({"odd": 0}, [0, 2, 4, 6]),
        ({"odd": 1}, [1, 3, 5, 7]),
    ]
    assert control.gather(str(rank) * 5000, "long") == [(str(r) * 5000, [r]) for r in range(8)]

    control.agree([("depth", "2")], "facts", "Mend it.")
    facts = [("depth", "2"), ("width", "4" if rank == 6 else "8")]
    assert error_of(lambda: control.agree(facts, "facts", "Mend it.", OSError), OSError) == (
        "Ranks disagree on width: rank 0 (like 6 more) has 8, rank 6 has 4. Mend it."
    )
    control.raise_together(None, "errors")
    error = ValueError("no such file") if rank == 5 else None
    message = error_of(lambda: control.raise_together(error, "errors"), ValueError)
    assert message == "On rank 5: no such file"
    error_of(lambda: control.raise_together(KeyError("all"), "errors"), KeyError)


def agree_on_one_axis(name):
    with open_backend(name) as backend:
        check_agreement(Control(backend))


@EACH_KIND
def test_agreement_on_one_axis(eight, name):
    eight.run(agree_on_one_axis, name)


def agree_on_two_axes_and_without_a_backend():
    rows, _ = dist.new_subgroups_by_enumeration([[0, 1, 2, 3], [4, 5, 6, 7]])
    columns, _ = dist.new_subgroups_by_enumeration([[rank, rank + 4] for rank in range(4)])
    with open_backend("shm", rows) as first, open_backend("torch", columns) as second:
        check_agreement(Control(first, second))
    check_agreement(Control.of())
    assert Control().gather("alone", "tag") == [("alone", [dist.get_rank()])]


def test_agreement_on_two_axes_and_without_a_backend(eight):
    eight.run(agree_on_two_axes_and_without_a_backend)


def deviate_on_rank_7(name):
    with open_backend(name) as backend:
        if backend.rank == 7:
            return error_of(lambda: backend.exchange(b"x" * 5000, tag="evaluation"))
        return error_of(lambda: Control(backend).union(1, "end of backward"))


@pytest.mark.parametrize("name", ["torch", DeferredBackend])
def test_a_distant_mismatch_is_named(eight, name):
    for message in eight.run(deviate_on_rank_7, name):
        assert "rank 5, rank 6: end of backward [exchange]\n  rank 7: evaluation" in message


def wait_for_files(*paths):
    while not all(path.exists() for path in paths):
        time.sleep(0.05)


def leave_on_rank_7_while_rank_1_is_busy(how, folder):
    """Rank 1, through which all news of rank 7 must pass, makes no call until the rest raise."""
    backend = open_backend(DeferredBackend)
    backend.exchange(b"")
    dist.barrier()
    if backend.rank == 7:
        leave = {"close": backend.close, "abort": lambda: backend.abort("the loss is NaN")}
        return leave[how]() if how in leave else os.kill(os.getpid(), signal.SIGKILL)
    if backend.rank == 1:
        wait_for_files(*(folder / str(rank) for rank in (0, 2, 3, 4, 5, 6)))
    message = error_of(lambda: backend.exchange(b"", tag="end of step"))
    (folder / str(backend.rank)).touch()
    return message


@pytest.mark.parametrize(
    "how, phrase",
    [
        ("close", "rank 7 closed the backend"),
        ("abort", "rank 7 aborted: the loss is NaN"),
        ("kill", "Lost rank 7, which exited or was killed, in end of step"),
    ],
)
def test_a_distant_rank_that_leaves_is_named_past_a_busy_one(eight, tmp_path, how, phrase):
    run = eight.run_each if how == "kill" else eight.run
    for message in run(leave_on_rank_7_while_rank_1_is_busy, how, tmp_path)[:7]:
        assert phrase in message


def die_on_rank_0(in_collective):
    backend = open_backend(DeferredBackend)
    dist.barrier()
    if backend.rank == 0:
        time.sleep(0.2)
        os._exit(1)
    if in_collective:
        return error_of(lambda: backend.all_reduce(torch.ones(64)).wait())
    return error_of(lambda: backend._poll(lambda: False, b"a vendor's gather"))


@pytest.mark.parametrize("in_collective", [True, False])
def test_a_death_that_cuts_the_tree_into_pieces_is_named_in_each(eight, in_collective):
    for message in eight.run_each(die_on_rank_0, in_collective)[1:]:
        assert "Lost rank 0," in message


def stall_on(culprit, how, folder):
    group = dist.new_group(timeout=timedelta(seconds=60))
    backend = open_backend(DeferredBackend, group)
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), group)
    others = [folder / str(rank) for rank in range(8) if rank != culprit]
    if backend.rank == culprit:
        if how == "frozen":
            (folder / "pid").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
        return wait_for_files(*others)
    if how == "collective":
        message = error_of(lambda: backend.all_reduce(torch.ones(64)).wait())
    else:
        message = error_of(lambda: backend.exchange(b"", tag="end of step"))
    (folder / str(backend.rank)).touch()
    if how == "frozen":
        wait_for_files(*others)
        os.kill(int((folder / "pid").read_text()), signal.SIGCONT)
    return message


@pytest.mark.parametrize(
    "culprit, how, phrase",
    [
        (7, "busy", "timeout, for rank 7 in end of step"),
        (1, "frozen", "timeout, for rank 1 in end of step"),
        (7, "collective", "with no word from rank 7:"),
    ],
)
def test_a_distant_rank_that_stalls_is_named(eight, tmp_path, culprit, how, phrase):
    messages = eight.run(stall_on, culprit, how, tmp_path)
    del messages[culprit]
    for message in messages:
        assert phrase in message


def open_without_rank_2():
    group = dist.new_group()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), group)
    return dist.get_rank() == 2 or error_of(lambda: open_backend("torch", group))


def test_a_rank_that_never_connects_is_named():
    for message in RankPool(3).run_each(open_without_rank_2)[:2]:
        assert "waiting for rank 2." in message


def use_groups_in_threads(name):
    def use(number, group):
        for step in range(5):
            backend = shared_backend(name, group)
            assert Control(backend).union(1 << backend.rank + number, "step") == 7 << number
            total = torch.full((3,), number + step)
            backend.all_reduce(total).wait()
            assert total.tolist() == [3 * (number + step)] * 3
            backend.close()

    groups = [dist.new_group() for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(use, range(3), groups))
    for group in groups:
        dist.destroy_process_group(group)


@pytest.mark.parametrize("name", ["torch", "shm"])
def test_each_thread_may_use_a_group_of_its_own(name):
    ranks(3).run(use_groups_in_threads, name)


def send_to_a_closed_link():
    rank, world = dist.get_rank(), dist.group.WORLD
    store = dist.PrefixStore("late message", _compat.store_of(world))
    gloo = Rendezvous(world, store).connect(Endpoint(address="127.0.0.1"), [1 - rank])
    link = Link(gloo, 1 - rank)
    if rank == 0:
        link.receive(0, 4)
        link.close()
    dist.barrier()
    if rank == 1:
        link.send(0, b"late")
    time.sleep(0.3)
    dist.barrier()
    link.close()
    ended = weakref.ref(gloo)
    del gloo  # This joins gloo's thread.
    return ended() is None


def test_a_message_that_crosses_a_close_does_not_keep_the_process_alive():
    with RankPool(2) as pool:
        assert pool.run(send_to_a_closed_link, timeout=20) == [True, True]


@contextlib.contextmanager
def interrupt_at(count):
    """Raise KeyboardInterrupt at the package's `count`th distinct line, if it gets so far."""
    package, seen = str(Path(mfsdp_comm.__file__).parent), set()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(package):
            return None
        if event == "line":
            seen.add((frame.f_code, frame.f_lineno))
            if len(seen) == count:
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def step(backend, number):
    rank = backend.rank
    assert Control(backend).union(1 << rank + number, "step") == 7 << number
    payloads = [b"%d" % (each + number) * 4000 for each in range(3)]
    assert backend.exchange(payloads[rank]) == payloads
    total = torch.full((3,), rank + number)
    backend.all_reduce(total).wait()
    assert total.tolist() == [3 + 3 * number] * 3


def reopen(name, group):
    try:
        return shared_backend(name, group)
    except CommunicationError as error:
        # An interrupt between two calls breaks nothing, but leaves the peers in the second.
        if "Ranks disagree" not in str(error):
            raise
    return shared_backend(name, group)


def interrupt_each_line(name, victims):
    """Returns how many interrupts there were, and how many of them cost the process group."""
    group, spoilt = dist.new_group(), 0
    for count in itertools.count(1, STRIDE):
        backend, interrupted = shared_backend(name, group), False
        try:
            with interrupt_at(count if backend.rank in victims else -1):
                step(backend, count)
        except KeyboardInterrupt:
            interrupted = True
        except CommunicationError as error:
            assert "KeyboardInterrupt" in str(error) or "Ranks disagree" in str(error)
        try:
            step(reopen(name, group), count + 1)
        except CommunicationError as error:
            assert "a collective that only some ranks have issued" in str(error)
            group, spoilt = dist.new_group(), spoilt + 1
        if not Control.of().union(interrupted, "any interrupt"):
            return count // STRIDE, spoilt


@EACH_KIND
@pytest.mark.parametrize("victims", [(0,), (0, 1, 2)])
def test_an_interrupt_in_a_call_gives_no_wrong_data_and_no_hang(name, victims):
    with RankPool(3) as pool:
        (interrupts, spoilt), *_ = pool.run(interrupt_each_line, name, victims, timeout=LIMIT)

    assert interrupts > 5
    assert spoilt < (1 if name == "shm" else interrupts)


def interrupt_opening(name, victim):
    def attempt(count):
        with contextlib.suppress(CommunicationError):
            with interrupt_at(count):
                backend = shared_backend(name)
            step(backend, 0)
            return backend

    shared_backend(name).close()
    for count in itertools.count(1, 2 * STRIDE - 1):
        backend, interrupted = None, False
        try:
            backend = attempt(count if dist.get_rank() == victim else -1)
        except KeyboardInterrupt:
            interrupted = True
        (backend or attempt(-1) or attempt(-1)).close()
        if not Control.of().union(interrupted, "any interrupt"):
            return count


@pytest.mark.parametrize("name, victim", [("torch", 0), ("shm", 2)])
def test_opening_can_be_repeated_after_an_interrupt(name, victim):
    with RankPool(3) as pool:
        assert min(pool.run(interrupt_opening, name, victim, timeout=LIMIT)) > 100
