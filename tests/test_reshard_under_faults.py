"""Wherever a fault lands in `reshard`, the old model trains on, or all ranks have the new one."""

import contextlib
import functools
import gc
import os
import signal
import threading
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import WIDTH, Twins, batch, on_ranks, square_loss
from mfsdp_comm import _selection, shared_backend
from mfsdp_comm._shm.backend import ShmBackend
from mfsdp_comm._torch_backend import TorchBackend
from mfsdp_comm.control import Decision, Opening
from mfsdp_comm.testing import RankDied, RankPool, ranks
from mfsdp_fsdp2 import _live_state, fully_shard, relayout
from mfsdp_fsdp2._state.gradient import Gradient
from mfsdp_fsdp2._state.parameter import ManagedParameter
from mfsdp_fsdp2._state.unit import Unit
from mfsdp_fsdp2.relayout import Relayout
from mfsdp_layout import EvenChunks, RowAtomic
from mfsdp_reshard import ReshardError, _live, _signals, _transfer, reshard
from mfsdp_reshard._coordinator import Coordinator
from mfsdp_reshard._copier import Copier
from reshard_faults import (
    FAULTS,
    SWEEP_SECONDS,
    attempt,
    check_outcome,
    fail_at,
    failing,
    raising_handlers,
    sweep,
)
from torch import nn
from torch.distributed.device_mesh import DeviceMesh


def new_mesh(members):
    return DeviceMesh("cpu", torch.tensor(members))


known_mesh = functools.cache(new_mesh)


class Job:
    """A model in the middle of accumulating, whose gradients wait to be reduced.

    By default rank 0 leaves, rank 1 stays and rank 2 joins.
    """

    def __init__(self, old=(0, 1), new=(1, 2), backend="shm", placement=None, mesh_of=known_mesh):
        self._old, self.mesh = known_mesh(old), mesh_of(new)
        self._backend, self._placement = backend, placement
        self.twins = Twins(self._build, self._shard)
        self.backward()
        self.step()
        self.backward()

    @property
    def is_new(self):
        [mesh] = {each.device_mesh for each in self.twins.model.parameters()}
        return mesh == self.mesh

    def reshard(self):
        reshard(self.twins.model, self.twins.optimizer, self.mesh, self._placement)

    def backward(self):
        twins, members = self.twins, self._members()
        twins.size = twins.divisor = len(members)
        if dist.get_rank() in members:
            twins.rank = members.index(dist.get_rank())
            twins.backward()
        else:
            twins._seed += twins.size
            for rank in range(twins.size):
                square_loss(twins.plain, batch(twins._seed + rank), rank).backward()

    def step(self):
        if dist.get_rank() in self._members():
            self.twins.step()
        else:
            self.twins.plain_optimizer.step()
            self.twins.plain_optimizer.zero_grad()

    def train(self):
        self.backward()
        self.step()

    def go_on(self):
        self.train()
        if not self.is_new:
            self.reshard()
            self.train()
        if self.mesh.ndim == 1 and self.mesh.get_coordinate():  # So that the next job opens it.
            backend = shared_backend(self._backend, self.mesh.get_group())
            dist.barrier(backend.group)
            backend.close()

    def _members(self):
        return (self.mesh if self.is_new else self._old).mesh.flatten().tolist()

    def _build(self):
        return nn.Sequential(nn.Linear(WIDTH, 9), nn.Tanh(), nn.Linear(9, 5))

    def _shard(self, model):
        for part in (model[0], model):
            fully_shard(part, mesh=self._old, strategy="zero1", backend=self._backend)


# Where a fault lands, and the ranks that come by there.
ALL = (0, 1, 2)
STAGES = {
    "checks": ((Relayout, "__init__", 1), ALL),
    "between votes": ((_live, "_share", 0), ALL),
    "before reducing": ((Relayout, "reduce_gradients", 1), ALL),
    "between two units": ((relayout, "run_for", 2), ALL),
    "connecting groups": ((Opening, "__init__", 1), ALL),
    "before opening": ((Relayout, "connect", 1), ALL),
    "choosing a backend": ((_selection, "_agree", 0), (1, 2)),
    "in the backend": ((ShmBackend, "_open", 1), (1, 2)),
    "layouts": ((relayout, "meta_group", 2), ALL),
    "allocating": ((Relayout, "allocate", 0), ALL),
    "planning": ((_transfer, "plan_rank", 1), ALL),
    "transfer": ((Copier, "keep", 1), ALL),
    "freeing": ((Coordinator, "release", 1), ALL),
    "parameters switched": ((ManagedParameter, "take_over", 3), ALL),
    "units switched": ((Unit, "move_to", 2), ALL),
    "all switched": ((_live_state.StateToTransfer, "commit", 0), ALL),
    "before consenting": ((Decision, "consent", 2), ALL),
    "after consenting": ((Decision, "settle", 2), ALL),
}
NAMES = list(STAGES)


@pytest.mark.parametrize("stage", STAGES)
@on_ranks(3)
def test_a_fault_at_each_stage(stage):
    where, candidates = STAGES[stage]
    at = NAMES.index(stage)
    choices = [candidates[:1], candidates[-1:], candidates]
    for turn, fault in enumerate(("memory", "SIGINT", "SIGTERM")):
        job, culprits = Job(), choices[(at + turn) % 3]
        outcome = fail_at(job, where, fault, culprits)
        first_new = "after consenting" if fault == "memory" else "parameters switched"
        assert job.is_new == (at >= NAMES.index(first_new))
        if not job.is_new and dist.get_rank() not in culprits:
            cause = "injected" if fault == "memory" else FAULTS[fault][1].__name__
            assert cause in outcome[1]
        job.go_on()


@pytest.mark.parametrize(
    "backend, stage",
    [
        ("shm", (Relayout, "connect", 1)),
        ("torch", (Opening, "__init__", 1)),
        ("torch", (TorchBackend, "_open", 2)),
        ("torch", (TorchBackend, "_find_ranks_per_node", 1)),
    ],
    ids=lambda each: each if isinstance(each, str) else each[1],
)
@on_ranks(4)
def test_a_failure_on_one_axis_of_a_mesh_never_used_reaches_all_ranks(backend, stage):
    job = Job((0, 1, 2, 3), ((0, 1), (2, 3)), backend, mesh_of=new_mesh)
    assert "injected" in fail_at(job, stage, "memory", [3])[1]
    job.go_on()


@pytest.mark.parametrize("backend", ["shm", "torch"])
@on_ranks(2)
def test_a_failed_opening_spares_the_old_backend_on_the_same_group(backend):
    job = Job((0, 1), ((0,), (1,)), backend)
    assert job.mesh.get_group(0) is job._old.get_group()
    fail_at(job, (Relayout, "connect", 1), "memory", [1])
    job.go_on()


class JoinsFromMeta(Job):
    def _shard(self, model):
        super()._shard(model.to("meta") if dist.get_rank() == 2 else model)


@pytest.mark.parametrize("kind", [Job, JoinsFromMeta])
@pytest.mark.parametrize("is_stock", [False, True])
@on_ranks(3)
def test_a_commit_that_changes_the_parameters_class_is_undone(kind, is_stock):
    def forms():
        model, state = job.twins.model, job.twins.optimizer.state
        return [(type(p), p.placements, p.device, p in state) for p in model.parameters()]

    job = kind(placement=RowAtomic() if is_stock else EvenChunks())
    if is_stock:
        reshard(job.twins.model, job.twins.optimizer, placement=EvenChunks())
    before = forms()
    fail_at(job, (Relayout, "commit", 0), "memory", [1])
    assert forms() == before
    job.go_on()


@on_ranks(3)
def test_a_failure_frees_the_new_shards_at_once():
    job, made, commit = Job(), [], Relayout.commit

    def fail(move):
        made.extend(weakref.ref(each._local_tensor) for each in move._state.destination.values())
        commit(move)
        raise MemoryError

    gc.disable()
    try:
        with mock.patch.object(Relayout, "commit", fail):
            assert attempt(job.reshard)[0] is ReshardError
        assert made and not any(each() is not None for each in made)
    finally:
        gc.enable()


def lose_a_reduction(backend):
    job = Job(backend=backend)
    _, message = fail_at(job, (Gradient, "start_reduction", 2), "memory", [1])
    assert "Clear the gradients" in message and "injected" in message
    job.twins.zero_grad()
    job.reshard()
    job.train()


@pytest.mark.parametrize("backend", ["shm", "torch"])
def test_the_advice_after_a_failure_inside_a_reduction_works(backend):
    with RankPool(3) as pool:
        pool.run(lose_a_reduction, backend)


def die_at(stage, victim):
    job = Job(mesh_of=new_mesh)
    kill = failing(*stage, lambda: os.kill(os.getpid(), signal.SIGKILL))
    with kill if dist.get_rank() == victim else contextlib.nullcontext():
        outcome = attempt(job.reshard)
    if victim == 2 and not job.is_new:
        job.train()
    return outcome and outcome[0], job.is_new


@pytest.mark.parametrize(
    "stage, victim",
    [
        ((Gradient, "start_reduction", 1), 0),
        ((Opening, "__init__", 1), 2),
        ((ShmBackend, "_open", 1), 2),
        ((Relayout, "commit", 1), 2),
        ((Decision, "consent", 2), 2),
    ],
    ids=lambda each: str(each) if isinstance(each, int) else each[1],
)
def test_a_killed_rank_is_noticed_and_the_others_keep_the_old_layout(stage, victim):
    outcomes = RankPool(3).run_each(die_at, stage, victim)

    assert outcomes.pop(victim) == RankDied(-signal.SIGKILL)
    assert outcomes == [(ReshardError, False)] * 2


@on_ranks(3)
def test_handlers_that_do_not_raise_run_once_and_the_call_goes_on():
    job, seen = Job(), []
    before = signal.signal(signal.SIGUSR2, lambda *_: seen.append(job.is_new))
    send = functools.partial(signal.raise_signal, signal.SIGUSR2)
    with failing(Relayout, "allocate", 1, send), failing(ManagedParameter, "take_over", 2, send):
        job.reshard()
    signal.signal(signal.SIGUSR2, before)
    assert seen == [False, True]
    job.go_on()


def wait_for_a_late_rank(is_connected):
    job = Job()
    if is_connected:
        reshard(job.twins.model, job.twins.optimizer)
    with raising_handlers():
        if dist.get_rank() == 0:
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            assert attempt(job.reshard)[0] is KeyboardInterrupt
        dist.barrier()
        if dist.get_rank() != 0:
            assert "KeyboardInterrupt" in attempt(job.reshard)[1]
    job.go_on()


@pytest.mark.parametrize("is_connected", [False, True])
def test_ctrl_c_ends_a_wait_for_ranks_that_have_not_called(is_connected):
    with RankPool(3) as pool:
        pool.run(wait_for_a_late_rank, is_connected)


@on_ranks(3)
def test_a_later_ctrl_c_gets_through_to_a_rank_that_is_stuck():
    def stick():
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
            time.sleep(0.02)
        os._exit(1)

    job, stuck = Job(), failing(Relayout, "allocate", 1, stick)
    with (
        raising_handlers(),
        mock.patch.object(_signals, "_PATIENCE_SECONDS", 0.01),
        stuck if dist.get_rank() == 1 else contextlib.nullcontext(),
    ):
        outcome = attempt(job.reshard)
    check_outcome(outcome, "SIGINT", dist.get_rank() == 1, job.is_new)
    job.go_on()


def is_reshards_own(file, function):
    """An exception from nowhere is tried on these; a signal, on the engine and backends too."""
    own = "_live _transaction _coordinator _transfer relayout _live_state decision opening"
    return file.removesuffix(".py") in own.split() or function in ("take_over", "become")


def sweep_lines(fault, culprits, sample):
    wanted = (lambda *_: True) if fault.startswith("SIG") else is_reshards_own
    return sweep(Job, fault, culprits, sample, wanted)


@pytest.mark.timeout(SWEEP_SECONDS + 20)
@pytest.mark.parametrize(
    "fault, culprits", [("SIGINT", [1]), ("SIGTERM", [0, 1, 2]), ("interrupt", [2])], ids=str
)
def test_a_fault_at_any_line(fault, culprits):
    [are_new, *_] = ranks(3).run(sweep_lines, fault, culprits, 12, timeout=SWEEP_SECONDS)
    assert not all(are_new)
