"""The manual's script loses ranks at seeded moments, while hosts come and go.

The test stands in for torchrun, because forked ranks start in a fraction of the time.
MFSDP_WHOLE_SWEEP=1 runs all 100 kills.
"""

import itertools
import os
import random
import shutil
import signal
import socket
import sys
from collections import Counter
from functools import partial
from typing import NamedTuple

import pytest
import torch
from mfsdp_comm.bench_support import LOOPBACK, RankDied, Returned, Workers
from mfsdp_reshard import Snapshots
from restarted_job import Rank, check_against_an_unbroken_run, read_journal

JOBS = 10 if os.environ.get("MFSDP_WHOLE_SWEEP") else 2  # Of ten kills each.
PHASES = ["start", *["restore"] * 3, *["step"] * 2, *["save"] * 3]
PRELOADED = ["torch._dynamo", "torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp"]
PRELOADED += ["mfsdp_fsdp2", "mfsdp_reshard", "pytest"]
NEVER = 1000  # A step that no attempt reaches.


class Kill(NamedTuple):
    """`rank` dies so many function calls after it has entered `phase` for the n-th time, from 0."""

    rank: int
    phase: str
    occurrence: int
    calls: int


class MortalRank(Rank):
    """It counts calls, not time, so that a seed means the same moment on a busy machine."""

    def __init__(self, root, host, attempt, kill, measures):
        super().__init__(root, host, attempt)
        self._kill, self._measures = kill, measures
        self._entered, self._phase, self._calls, self._last_call = Counter(), None, 0, None
        for phase in ("restore", "save"):
            setattr(Snapshots, phase, self._as_phase(phase, getattr(Snapshots, phase)))
        self._enter("start")

    def _as_phase(self, phase, method):
        def call(*arguments):
            self._enter(phase)
            result = method(*arguments)
            self.note(f"returned from {phase}", result)
            self._enter("step")
            return result

        return call

    def _enter(self, phase):
        if self._measures and self._phase:
            self.note("calls", self._phase, self._entered[self._phase] - 1, self._calls)
            self._calls = 0
        if self._kill and (phase, self._entered[phase]) == self._kill[1:3]:
            self._last_call = self._calls + self._kill.calls
        if self._measures or self._last_call is not None:
            sys.setprofile(self._count)
        self._phase = phase
        self._entered[phase] += 1

    def _count(self, frame, event, _):
        module = frame.f_globals.get("__name__", "")
        # Leaves out mfsdp_comm, which polls more often the longer a peer takes.
        if event in ("call", "c_call") and module.startswith(("mfsdp_reshard", "mfsdp_fsdp2")):
            self._calls += 1
            if self._last_call is not None and self._calls > self._last_call:
                self.note("killed", self._phase)
                os.kill(os.getpid(), signal.SIGKILL)


def run_rank(root, hosts, attempt, port, kill, measures, options, rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(len(hosts)), MFSDP_NODE=hosts[rank])
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME=LOOPBACK)
    torch.set_num_threads(1)
    own = kill if kill and kill.rank == rank else None
    MortalRank(root, hosts[rank], attempt, own, measures).train(**options)


def run_attempt(root, hosts, kill=None, *, lag=0.0, measures=False, steps=NEVER, **options):
    """`hosts` has each rank's. The others outlive a killed rank by `lag` seconds."""
    with socket.socket() as held, Workers(range(len(hosts)), "forkserver", PRELOADED) as workers:
        # Rank 0 can serve the store at this port, but no other program is given it.
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        place = (root, hosts, len(read_journal(root)), held.getsockname()[1])
        program = partial(run_rank, *place, kill, measures, options | {"steps": steps})
        outcomes = workers.call(program, seconds=150, seconds_after_failure=lag, then_exit=True)
    report = "\n".join(getattr(each, "traceback", repr(each)) for each in outcomes)
    if kill:
        assert outcomes[kill.rank] == RankDied(-signal.SIGKILL), report
    else:
        assert outcomes == [Returned(None)] * len(hosts), report
    return read_journal(root)[-1]


@pytest.fixture(scope="module")
def lengths(tmp_path_factory):
    """The calls in each occurrence of each phase, on two ranks that have a snapshot to restore."""
    root = tmp_path_factory.mktemp("measuring")
    run_attempt(root, ["a", "b"], Kill(0, "step", 3, 0), lag=1)
    measured = run_attempt(root, ["a", "b"], measures=True, steps=8).noted("calls")
    return {(phase, occurrence): calls for phase, occurrence, calls in sorted(measured)[::-1]}


class Cluster:
    """Two or three hosts, each of which is a folder."""

    def __init__(self, root, chance):
        self._root, self._chance = root, chance
        self._new = (f"host{number}" for number in itertools.count())
        self._hosts, self._away = list(itertools.islice(self._new, 3)), []

    def place_ranks(self):
        self._chance.shuffle(self._hosts)
        each = self._chance.randint(1, 4 // len(self._hosts))
        return [host for host in self._hosts for _ in range(each)]

    def lose(self, host):
        """It is wiped, or may come back later with its old snapshots."""
        self._hosts.remove(host)
        self.grow_to(2)
        if self._chance.random() < 0.7:
            shutil.rmtree(self._root / host, ignore_errors=True)
        else:
            self._away.append(host)

    def grow_to(self, count):
        while len(self._hosts) < count:
            self._hosts.append(self._away.pop() if self._away else next(self._new))


@pytest.mark.parametrize("seed", range(JOBS))
def test_each_kill_costs_at_most_two_steps(seed, lengths, tmp_path):
    chance = random.Random(seed)
    cluster, has_two_copies, kills = Cluster(tmp_path, chance), True, []
    # The first kill leaves a snapshot for the others to find.
    for phase in ["step", *chance.sample(PHASES, len(PHASES))]:
        hosts = cluster.place_ranks()
        if len(kills) == len(PHASES) and {size for _, _, size, _ in kills} == {len(hosts)}:
            # Chance has kept one size so far, so a host gains or loses a rank.
            hosts = hosts[1:] if len(hosts) == 4 else [hosts[0], *hosts]
        occurrence = chance.randint(0 if kills else 2, 3) if phase in ("step", "save") else 0
        length = lengths[phase, occurrence] * (2 / len(hosts) if phase == "step" else 1)
        rank = chance.choice([0, *range(len(hosts))])
        kill = Kill(rank, phase, occurrence, int(chance.random() * length))
        replicas = chance.choice([1, 2]) if len(hosts) == 4 else 1
        lag = chance.choice([0, 0, 0.02, 0.3])

        attempt = run_attempt(tmp_path, hosts, kill, lag=lag, replicas=replicas)

        # Two copies cover one lost host, until a restore has made them again.
        has_two_copies |= bool(attempt.noted("returned from restore"))
        if loses_host := (chance.random() < 0.6 and has_two_copies):
            cluster.lose(hosts[rank])
            has_two_copies = False
        cluster.grow_to(chance.choice([2, 2, 3]))
        kills.append((attempt.noted("killed")[0][0], rank, len(hosts), loses_host))
    steps = max(step for each in read_journal(tmp_path) for step in each.steps) + 3
    run_attempt(tmp_path, cluster.place_ranks(), steps=steps)

    redone = check_against_an_unbroken_run(read_journal(tmp_path), steps)
    print(f"(phase, rank, size, host lost): {kills}; steps redone: {redone}")
    assert all(0 <= count <= 2 for count in redone)
    assert len({size for _, _, size, _ in kills}) > 1
    assert {"save", "restore", "step"} <= {phase for phase, *_ in kills}


@pytest.mark.parametrize("wiped", ["ab", "abc"])
def test_losing_two_hosts_at_once_goes_back_to_the_checkpoint(tmp_path, wiped):
    run_attempt(tmp_path, ["a", "b", "c"], Kill(1, "step", 7, 0), checkpoint_every=4)
    for host in wiped:
        shutil.rmtree(tmp_path / host)
    second = run_attempt(tmp_path, ["c", "d"], Kill(0, "step", 3, 0))
    third = run_attempt(tmp_path, ["c", "d"], steps=10)

    assert second.steps[0] == 5
    assert third.steps[0] in (7, 8), "Snapshots work again."
    check_against_an_unbroken_run(read_journal(tmp_path), 10)
    assert not (tmp_path / "c").exists()


def test_the_last_checkpoint_is_written_before_a_snapshot_can_end_the_job(tmp_path):
    """A restart from the last step's snapshot takes no step, and removes the snapshots."""
    run_attempt(tmp_path, ["a", "b"], Kill(0, "save", 2, 0), steps=3)

    assert (tmp_path / "checkpoints/3/.metadata").exists()
