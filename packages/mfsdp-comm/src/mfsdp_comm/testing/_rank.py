"""What runs inside each process of a `RankPool`."""

import faulthandler
import os
import pickle
import signal
import sys
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mfsdp_comm._launcher import LOOPBACK

_OWN_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Surroundings:
    """The caller's state that a function expects to find on a rank."""

    path: list[str]
    environment: dict[str, str]
    directory: str

    @classmethod
    def current(cls) -> "Surroundings":
        return cls(list(sys.path), dict(os.environ), os.getcwd())

    def adopt(self) -> None:
        sys.path[:] = self.path
        os.chdir(self.directory)
        wanted = self.environment | _OWN_ENVIRONMENT
        for name in os.environ.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update(wanted.items() - os.environ.items())


def stack_file(folder: Path, rank: int) -> Path:
    """Where a rank writes its threads' stacks when it gets SIGUSR1."""
    return folder / f"stack-{rank}"


def join_group(folder: Path, world_size: int, group_timeout: float | None, rank: int) -> None:
    faulthandler.register(signal.SIGUSR1, stack_file(folder, rank).open("w"))
    os.environ.update(_OWN_ENVIRONMENT)
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), world_size)  # type: ignore[attr-defined]
    timeout = None if group_timeout is None else timedelta(seconds=group_timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=timeout)


def call(surroundings: Surroundings, pickled_call: bytes, rank: int) -> Any:
    """The call is pickled apart, since its function may be importable only after `adopt`."""
    surroundings.adopt()
    fn, args, kwargs = pickle.loads(pickled_call)
    return fn(*args, **kwargs)
