"""What runs in a rank's process: it carries out the parent's requests, one at a time."""

import gc
import os
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from .engines import Engine, Trainer
from .workloads import Workload

TIME_LIMIT = timedelta(minutes=5)
REHEARSAL = Workload("rehearsal", hidden=64, ffn=64, layers=2, vocabulary=64, tokens=16)


@dataclass(frozen=True)
class Job:
    engine: Engine
    workload: Workload
    backend: str | None
    ranks: int


@dataclass(frozen=True)
class Step:
    seconds: float
    loss: float


@dataclass(frozen=True)
class Failure:
    """A rank's exception as text, because not every exception can be pickled."""

    message: str
    trace: str


class Rank:
    """Each public method is a request that the parent may send."""

    _trainer: Trainer

    def __init__(self, job: Job, rank: int, store_path: str) -> None:
        self._job = job
        self._rank = rank
        self._store_path = store_path
        self._steps_taken = 0

    def start(self) -> None:
        """Join the group, then train a toy so that loading code counts as start-up memory."""
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        torch.set_num_threads(1)
        dist.init_process_group(
            "gloo",
            init_method=f"file://{self._store_path}",
            rank=self._rank,
            world_size=self._job.ranks,
            timeout=TIME_LIMIT,
        )
        self._job.engine.build(REHEARSAL, self._job.backend).step(REHEARSAL.batch(0, self._rank))
        gc.collect()

    def build(self) -> str | None:
        self._trainer = self._job.engine.build(self._job.workload, self._job.backend)
        return self._trainer.backend

    def step(self) -> Step:
        tokens = self._job.workload.batch(self._steps_taken, self._rank)
        self._steps_taken += 1
        dist.barrier()
        start = time.perf_counter()
        loss = self._trainer.step(tokens)
        return Step(time.perf_counter() - start, loss)


def serve(rank: Rank, parent: Connection) -> None:
    """Answer requests until the parent ends this process or goes away."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    while True:
        try:
            request = parent.recv()
        except EOFError:
            return
        try:
            answer = request(rank)
        except Exception as error:
            answer = Failure(f"{type(error).__name__}: {error}", traceback.format_exc())
        parent.send(answer)
