"""What runs in a rank's process: it carries out the parent's requests, one at a time."""

import gc
import os
import signal
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from mfsdp_comm.bench_support import LOOPBACK, TIME_LIMIT_SECONDS, cable, meters
from mfsdp_comm.bench_support import Job as Place

from .. import _compat as compat
from .engines import Engine, Trainer
from .workloads import Workload

REHEARSAL = Workload("rehearsal", hidden=64, ffn=64, layers=2, vocabulary=64, tokens=16)


@dataclass(frozen=True)
class Job:
    engine: Engine
    workload: Workload
    backend: str | None
    is_on_cable: bool = False  # Whether each rank has one of `cable`'s hosts.


@dataclass(frozen=True)
class Step:
    seconds: float
    loss: float
    memory: meters.DeviceMemory | None


class Rank:
    """Its methods are requests that the parent may send."""

    trainer: Trainer

    def __init__(self, job: Job, place: Place, group_name: str, *, has_fake_peers: bool) -> None:
        self.job = job
        self.place = place
        self._group_name = group_name
        self._has_fake_peers = has_fake_peers
        self._steps_taken = 0

    def start(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
        place = self.place
        if self.job.is_on_cable:
            cable.move_to(place.rank)
        elif place.store_file is not None:  # Every rank is on this host.
            os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
        torch.set_num_threads(1)
        if self._has_fake_peers:
            join_fake_group(place.device, place.world_size)
        else:
            place.join_group(range(place.world_size), self._group_name, TIME_LIMIT_SECONDS)
        if place.device_type == "cpu":
            # Train a toy, so that loading code counts as start-up memory.
            self.job.engine.build(REHEARSAL, self.job.backend).step(REHEARSAL.batch(0, place.rank))
            gc.collect()

    def build(self) -> str | None:
        self.trainer = self.job.engine.build(self.job.workload, self.job.backend)
        return self.trainer.backend

    def drop_model(self) -> None:
        vars(self).pop("trainer", None)
        gc.collect()

    def forget_memory(self) -> None:
        meters.forget_memory(self.place.device)

    def step(self) -> Step:
        tokens = self.job.workload.batch(self._steps_taken, self.place.rank)
        self._steps_taken += 1
        return self.measure(lambda: self.trainer.step(tokens))

    def measure(self, compute_loss: Callable[[], torch.Tensor]) -> Step:
        device = self.place.device
        meters.reset_peaks(device)
        seconds, loss = meters.timed(device, compute_loss)
        return Step(seconds, loss.item(), meters.read_memory(device))


def combine(steps: list[Step]) -> Step:
    """The slowest rank's time, the mean loss, and the fullest rank's memory."""
    return Step(
        max(step.seconds for step in steps),
        statistics.fmean(step.loss for step in steps),
        meters.highest(step.memory for step in steps),
    )


def join_fake_group(device: torch.device, ranks: int) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
    compat.init_fake_process_group(ranks)
