"""Never a silent mix of versions, and a source that is never touched."""

import contextlib
import itertools
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from mfsdp_comm.testing import RankDied, RankPool
from mfsdp_reshard import ReshardError, WeightSync
from mfsdp_reshard._coordinator import Coordinator
from mfsdp_reshard._copier import Copier
from sync_harness import assert_same_bits, bits, mesh_of, on_ranks, random, sharded

SHAPES = dict.fromkeys("abcdef", (64, 64))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_out_of_memory():
    raise MemoryError("out of memory")


def interrupt():
    signal.raise_signal(signal.SIGINT)


def failing(rank, fault, owner=Copier, method="in_place", after=10):
    """On `rank`, `fault` strikes at a later call of a method that every message passes."""
    original, calls = getattr(owner, method), itertools.count()

    def patched(*arguments):
        if next(calls) == after:
            fault()
        return original(*arguments)

    is_struck = dist.get_rank() == rank
    return mock.patch.object(owner, method, patched) if is_struck else contextlib.nullcontext()


class Job:
    """Ranks 0 and 1 train, and 2 and 3 serve, each on a node of its own."""

    def __init__(self, **options):
        os.environ["MFSDP_NODE"] = str(dist.get_rank())
        self.destination = self.served(seed=9)
        self.sync = WeightSync(self.trained(0), self.destination, staging_bytes=16384, **options)
        self.run(0)

    def trained(self, seed):
        return sharded(random(SHAPES, seed), mesh_of(0, 1))

    def served(self, seed):
        return sharded(random(SHAPES, seed), mesh_of(2, 3))

    def run(self, seed, **options):
        source = self.trained(seed)
        versions = [each.to_local()._version for each in source.values()]
        try:
            return self.sync.run(source, self.destination, **options)
        finally:
            assert_same_bits(source, self.trained(seed))
            assert versions == [each.to_local()._version for each in source.values()]

    def holds(self, seed):
        pairs = zip(self.destination.values(), self.served(seed).values(), strict=True)
        return all(torch.equal(bits(left), bits(right)) for left, right in pairs)


@pytest.mark.parametrize("atomic", [False, True])
@on_ranks(4)
def test_versions_count_up_or_are_the_trainers(atomic):
    job = Job(atomic=atomic)
    assert (job.sync.version, job.sync.incomplete, job.sync.ready()) == (1, False, True)
    counters = [each._version for each in job.destination.values()]
    job.run(1, version=70 if dist.get_rank() < 2 else None)
    assert job.sync.version == 70 and job.holds(1)
    assert all(t._version > n for t, n in zip(job.destination.values(), counters, strict=True))
    job.run(2)
    assert job.sync.version == 71 and job.holds(2)


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("deltas", [False, True])
@pytest.mark.parametrize(
    "rank, fault", [(0, run_out_of_memory), (3, run_out_of_memory), (2, interrupt)]
)
@on_ranks(4)
def test_a_failure_leaves_the_old_weights_or_says_so(rank, fault, deltas, atomic):
    job = Job(deltas=deltas, atomic=atomic)
    method = "unpack" if deltas and rank > 1 else "in_place"
    with failing(rank, fault, method=method), pytest.raises((ReshardError, KeyboardInterrupt)):
        job.run(1)
    if atomic:
        assert (job.sync.version, job.sync.incomplete) == (1, False) and job.holds(0)
    else:
        assert (job.sync.version, job.sync.incomplete) == (None, True)
        assert dist.get_rank() != max(rank, 2) or not (job.holds(0) or job.holds(1))
    assert job.run(1).bytes_moved == 6 * 64 * 64 * 4
    assert (job.sync.version, job.sync.incomplete) == (3, False) and job.holds(1)


@on_ranks(4)
def test_one_rank_that_cannot_switch_keeps_all_on_the_old_weights():
    job = Job(deltas=True, atomic=True)
    with failing(3, run_out_of_memory, Coordinator, "decide", 0), pytest.raises(ReshardError):
        job.run(1)
    assert job.sync.version == 1 and job.holds(0)
    job.run(1)
    assert job.holds(1)


@on_ranks(4)
def test_ctrl_c_while_switching_waits_for_the_switch():
    job = Job(atomic=True)
    is_struck = dist.get_rank() == 3
    with (
        failing(3, interrupt, Coordinator, "decide", 0),
        pytest.raises(KeyboardInterrupt) if is_struck else contextlib.nullcontext(),
    ):
        job.run(1)
    assert job.sync.version == 2 and job.holds(1)
    job.run(2)
    assert job.holds(2)


def lose_a_trainer():
    job = Job(deltas=True, atomic=True)
    with failing(1, die), pytest.raises(ReshardError):
        job.run(1)
    return job.sync.version, job.holds(0)


def test_a_death_keeps_the_old_weights_whole():
    with RankPool(4, timeout=120) as pool:
        assert pool.run_each(lose_a_trainer) == [(1, True), RankDied(-9), (1, True), (1, True)]
