"""A trainer and a server that were started apart. Each pool of ranks is a world of its own."""

import contextlib
import itertools
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import manual
import pytest
import torch
import torch.distributed as dist
from mfsdp_comm.testing import RankDied, RankError, RankPool
from mfsdp_reshard import LayoutError, ReshardError, WeightSync
from mfsdp_reshard._coordinator import Coordinator
from mfsdp_reshard._weight_sync import bridge, heartbeat
from sync_harness import (
    assert_same_bits,
    blank,
    free_address,
    fused,
    layer_shapes,
    random,
    sharded,
    vllm_options,
)
from test_sync_versions import die, failing, interrupt

SECONDS = 8  # Far less than any timeout here, with room for a busy machine.
here = SimpleNamespace(sync=None, destination=None)  # What a rank keeps between calls.


def weights(seed):
    return random(layer_shapes(hidden=64, head=8), seed)


def served(seed):
    return fused(weights(seed), dist.get_rank(), dist.get_world_size(), 2, 40)


def make_trainer(address, deltas=True, **options):
    here.destination = None
    here.sync = WeightSync(sharded(weights(0)), {}, deltas=deltas, address=address, **options)


def make_server(address, **options):
    here.destination = blank(served(0))
    options = vllm_options(dist.get_rank(), dist.get_world_size()) | options
    here.sync = WeightSync({}, here.destination, address=address, staging_bytes=16384, **options)


def run(seed):
    if here.destination is None:
        return here.sync.run(sharded(weights(seed)), {}).bytes_moved
    here.sync.run({}, here.destination)
    assert_same_bits(here.destination, served(seed))
    return here.sync.version


def start_and_run(make, address, seed, **options):
    make(address, **options)
    return run(seed)


def fail_to_run(seed, words):
    """Returns how long the error took."""
    start = time.monotonic()
    with pytest.raises(ReshardError, match=words):
        run(seed)
    seconds = time.monotonic() - start
    assert_world_works()
    return seconds


def die_in_run(rank, seed):
    with failing(rank, die, method="in_place" if here.destination is None else "unpack", after=30):
        run(seed)


def assert_world_works():
    total = torch.ones(())
    dist.all_reduce(total)
    dist.all_reduce(total, group=dist.new_group())
    assert total == dist.get_world_size() ** 2


def ready():
    return here.sync.ready()


def state(seed):
    holds = all(torch.equal(here.destination[name], each) for name, each in served(seed).items())
    return here.sync.version, here.sync.incomplete, holds


def close():
    if here.sync is not None:
        here.sync.close()


def beside(job, *call, **options):
    """Start a call on a job's ranks, and return its future."""
    return ThreadPoolExecutor(1).submit(job, *call, **options)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture(scope="module")
def pools():
    with RankPool(2, timeout=90) as trainer, RankPool(2, timeout=90) as server:
        yield trainer, server


@pytest.fixture
def jobs(pools):
    trainer, server = pools
    address = free_address()

    def connect(deltas=True, **options):
        serving = beside(server.run, start_and_run, make_server, address, 0, **options)
        (dense, _) = trainer.run(start_and_run, make_trainer, address, 0, deltas=deltas)
        assert serving.result() == [1, 1]
        return dense

    yield SimpleNamespace(trainer=trainer, server=server, address=address, connect=connect)
    for pool in pools:
        pool.run(close)


def test_two_worlds_meet_and_stay_usable(jobs):
    dense = jobs.connect()
    assert jobs.server.run(ready) == [False, False]
    training = beside(jobs.trainer.run, run, 0)
    until(lambda: all(jobs.server.run(ready)))
    assert jobs.server.run(run, 0) == [2, 2]
    assert training.result()[0] < dense / 50
    assert jobs.server.run(ready) == [False, False]
    jobs.trainer.run(assert_world_works)
    jobs.server.run(assert_world_works)


@pytest.mark.parametrize(
    "when, deltas", [("between runs", True), ("in a run", True), ("in a run", False)]
)
def test_a_dead_server_costs_one_error_and_may_rejoin(jobs, when, deltas):
    dense = jobs.connect(deltas)
    if when == "between runs":
        jobs.server.close()
    else:
        dying = beside(jobs.server.run_each, die_in_run, 1, 1)
    assert max(jobs.trainer.run(fail_to_run, 1, f"server at {jobs.address} failed")) < SECONDS
    if when == "in a run":
        survivor, dead = dying.result()
        assert isinstance(survivor, ReshardError) and dead == RankDied(-9)
    assert jobs.trainer.run(ready) == [False, False]

    # The new server has another size, and is sent everything although nothing has changed.
    with RankPool(1, timeout=90) as server:
        serving = beside(server.run, start_and_run, make_server, jobs.address, 0)
        until(lambda: all(jobs.trainer.run(ready)))
        assert jobs.trainer.run(run, 0)[0] > dense * 0.9
        assert serving.result() == [2 if when == "between runs" else 3]


@pytest.mark.parametrize("atomic, dead", [(False, 1), (True, 0)])
def test_a_dead_trainer_does_not_hang_the_server_and_may_come_back(jobs, atomic, dead):
    jobs.connect(atomic=atomic)
    dying = beside(jobs.trainer.run_each, die_in_run, dead, 1)
    assert max(jobs.server.run(fail_to_run, 1, f"trainer at {jobs.address} failed")) < SECONDS
    dying.result()
    expected = (1, False, True) if atomic else (None, True, False)
    assert jobs.server.run(state, 0) == [expected] * 2
    assert jobs.server.run(ready) == [False, False]
    serving = beside(jobs.server.run, run, 2)
    jobs.trainer.run(start_and_run, make_trainer, jobs.address, 2)
    assert serving.result() == [3, 3]


def be_impatient():
    heartbeat.SILENCE_SECONDS = 3.0
    return os.getpid()


def freeze_in_run(seed):
    def freeze():
        os.kill(os.getpid(), signal.SIGSTOP)

    method = "in_place" if here.destination is None else "unpack"
    with failing(dist.get_rank(), freeze, method=method, after=30):
        run(seed)


@pytest.mark.parametrize("when", ["between runs", "in a run"])
@pytest.mark.parametrize("silent", ["server", "trainer"])
def test_a_host_that_goes_silent_is_noticed(jobs, silent, when):
    """A stopped process closes no connections, like a host that has lost power."""
    frozen, live = (
        (jobs.server, jobs.trainer) if silent == "server" else (jobs.trainer, jobs.server)
    )
    live.run(be_impatient)
    pids = frozen.run(be_impatient)
    jobs.connect()
    if when == "in a run":
        freezing = beside(frozen.run, freeze_in_run, 1)
    for pid in pids if when == "between runs" else ():
        os.kill(pid, signal.SIGSTOP)
    try:
        assert max(live.run(fail_to_run, 1, "No word from rank")) < 25
    finally:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):  # The pool ends the rest with the first.
                os.kill(pid, signal.SIGKILL)
        if when == "in a run":
            assert isinstance(freezing.exception(), RankError)
        frozen.close()
        live.close()


def test_a_server_that_dies_while_it_waits_is_passed_over(jobs):
    jobs.connect()
    jobs.server.run(close)
    jobs.trainer.run(fail_to_run, 1, "closed|Lost")
    pids = jobs.server.run(os.getpid)
    waiting = beside(jobs.server.run, make_server, jobs.address)
    until(lambda: all(jobs.trainer.run(ready)))
    os.kill(pids[0], signal.SIGKILL)
    assert isinstance(waiting.exception(), RankError)
    assert jobs.trainer.run(ready) == [False, False]
    serving = beside(jobs.server.run, start_and_run, make_server, jobs.address, 1)
    jobs.trainer.run(run, 1)
    assert serving.result() == [2, 2]


def die_on_connecting(address):
    with failing(1, die, bridge.Bridge, "run", 0):
        make_server(address)


def test_a_server_that_dies_just_after_the_meeting(jobs):
    jobs.connect()
    jobs.server.run(close)
    jobs.trainer.run(fail_to_run, 1, "closed|Lost")
    dying = beside(jobs.server.run_each, die_on_connecting, jobs.address)
    until(lambda: all(jobs.trainer.run(ready)))
    assert max(jobs.trainer.run(fail_to_run, 1, f"server at {jobs.address} failed")) < 25
    dying.result()
    serving = beside(jobs.server.run, start_and_run, make_server, jobs.address, 1)
    jobs.trainer.run(run, 1)
    assert serving.result() == [2, 2]


def run_with_ctrl_c(seed, rank, vote):
    """Returns whether the run returned."""
    with (
        failing(rank, interrupt, Coordinator, "exchange", vote),
        contextlib.suppress(ReshardError, KeyboardInterrupt),
    ):
        run(seed)
        return True
    return False


@pytest.mark.parametrize("struck", ["trainer", "server"])
def test_ctrl_c_at_any_vote_leaves_one_version(jobs, struck):
    jobs.connect(atomic=True)
    for vote in itertools.count():
        (before, _), ranks = jobs.server.run(state, 0), {"trainer": None, "server": None}
        ranks[struck] = 1
        serving = beside(jobs.server.run, run_with_ctrl_c, 1, ranks["server"], vote)
        outcomes = jobs.trainer.run(run_with_ctrl_c, 1, ranks["trainer"], vote) + serving.result()
        if all(outcomes):
            break
        old, new = jobs.server.run(state, 0), jobs.server.run(state, 1)
        assert old == [before] * 2 or (new[0] == new[1] and new[0][2] and new[0][0] > before[0])
        # If only one job has noticed, the other hears of it now.
        for job, other in ((jobs.trainer, outcomes[:2]), (jobs.server, outcomes[2:])):
            if all(other):
                job.run(fail_to_run, 0, "failed")
        serving = beside(jobs.server.run, run, 0)
        jobs.trainer.run(run, 0)
        serving.result()
    assert vote >= 5


def expect(kind, words, function, *arguments, **options):
    with pytest.raises(kind, match=words):
        function(*arguments, **options)


def test_a_bad_map_is_refused_in_both_jobs(jobs):
    refusal = (expect, LayoutError, "'embed_tokens.weight' in the destination has shape")
    serving = beside(jobs.server.run, *refusal, make_server, jobs.address, padded=[])
    jobs.trainer.run(*refusal, make_trainer, jobs.address)
    serving.result()
    jobs.connect()


def test_a_bad_server_does_not_keep_a_good_one_from_rejoining(jobs):
    jobs.connect()
    jobs.server.run(close)
    jobs.trainer.run(fail_to_run, 1, "closed|Lost")
    refusal = (expect, LayoutError, "'embed_tokens.weight' in the destination has shape")
    serving = beside(jobs.server.run, *refusal, make_server, jobs.address, padded=[])
    jobs.trainer.run(*refusal, run, 1)
    serving.result()
    serving = beside(jobs.server.run, start_and_run, make_server, jobs.address, 1)
    jobs.trainer.run(run, 1)
    assert serving.result() == [2, 2]


def run_with_a_source():
    here.sync.run(weights(1), here.destination)


def test_a_server_cannot_feed_itself(jobs):
    jobs.connect()
    refusal = (expect, LayoutError, "the server's job passes {} as its source")
    serving = beside(jobs.server.run, *refusal, run_with_a_source)
    jobs.trainer.run(*refusal, run, 0)
    serving.result()
    assert jobs.server.run(state, 0) == [(1, False, True)] * 2


def test_a_server_that_lives_but_never_runs_costs_the_timeout(jobs):
    jobs.server.run(assert_world_works)  # Its start must not count towards the timeout.
    serving = beside(jobs.server.run, start_and_run, make_server, jobs.address, 0)
    jobs.trainer.run(
        start_and_run, partial(make_trainer, timeout=timedelta(seconds=5)), jobs.address, 0
    )
    serving.result()
    assert 5 <= max(jobs.trainer.run(fail_to_run, 1, "rank 2")) < 5 + SECONDS
    assert jobs.server.run(ready) == [True, True]
    jobs.server.run(fail_to_run, 1, f"trainer at {jobs.address} failed")
    assert jobs.server.run(state, 0) == [(1, False, True)] * 2
    serving = beside(jobs.server.run, run, 1)
    until(lambda: all(jobs.trainer.run(ready)))
    jobs.trainer.run(run, 1)
    assert serving.result() == [2, 2]


def test_nobody_comes(jobs):
    timeout = timedelta(seconds=0.5)
    for job, make, other in (
        (jobs.trainer, make_trainer, "server"),
        (jobs.server, make_server, "trainer"),
    ):
        words = f"No {other} came to {jobs.address} in 0.5 s"
        job.run(expect, ReshardError, words, partial(make, timeout=timeout), jobs.address)


def test_the_trainer_listens_only_at_its_address(jobs):
    host, port = jobs.address.split(":")
    with socket.create_server((host, int(port))):
        words = f"cannot listen at {jobs.address}"
        jobs.trainer.run(expect, LayoutError, words, make_trainer, jobs.address)
    jobs.connect()
    with contextlib.ExitStack() as files:
        tables = [files.enter_context(open(f"/proc/net/{name}")) for name in ("tcp", "tcp6")]
        rows = [line.split() for table in tables for line in table]
    listening = [row[1] for row in rows if row[3] == "0A" and row[1].endswith(f":{int(port):04X}")]
    assert listening == [f"0100007F:{int(port):04X}"]


def play_the_manual(words, address):
    model, rounds = torch.nn.Linear(3, 3), []
    torch.nn.init.zeros_(model.weight)
    names = {"WeightSync": WeightSync, "ReshardError": ReshardError, "model": model}
    names |= {"steps": 3, "last_step": 2, "generate": lambda: rounds.append(None)}

    def train_step():
        model.weight.data.add_(1)
        time.sleep(0.5)

    block = manual.find("docs/weight-sync.md", words)
    here.sync = block.run(names | {"train_step": train_step}, **{"trainer-host:29600": address})[
        "sync"
    ]
    return model.weight.unique().tolist(), bool(rounds)


def test_the_manuals_two_loops(jobs):
    serving = beside(jobs.server.run, play_the_manual, "last_step", jobs.address)
    assert jobs.trainer.run(play_the_manual, "while the server", jobs.address) == [([3], False)] * 2
    assert serving.result() == [([3], True)] * 2
