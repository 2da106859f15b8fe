"""What runs inside each process of a `RankPool`."""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

_OWN_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}


@dataclass(frozen=True)
class Returned:
    value: Any


@dataclass(frozen=True)
class Raised:
    error: BaseException
    traceback: str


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


def serve(
    pipe: Connection, rank: int, world_size: int, group_timeout: float | None, stack_file: Path
) -> None:
    """Join the process group, then answer calls until the pool hangs up."""
    # A daemon may not have children, and tests start data loaders.
    multiprocessing.current_process().daemon = False
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with stack_file.open("w") as stacks:
        faulthandler.register(signal.SIGUSR1, stacks)
        store_file = stack_file.with_name("store")
        pipe.send_bytes(_outcome(partial(_join, store_file, rank, world_size, group_timeout)))
        while True:
            try:
                request = pipe.recv_bytes()
            except EOFError:
                os._exit(0)
            pipe.send_bytes(_outcome(partial(_call, request)))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _join(store_file: Path, rank: int, world_size: int, group_timeout: float | None) -> None:
    os.environ.update(_OWN_ENVIRONMENT)
    torch.set_num_threads(1)
    store = dist.FileStore(str(store_file), world_size)  # type: ignore[attr-defined]
    timeout = None if group_timeout is None else timedelta(seconds=group_timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=timeout)


def _call(request: bytes) -> Any:
    surroundings, call = pickle.loads(request)
    surroundings.adopt()
    fn, args, kwargs = pickle.loads(call)
    return fn(*args, **kwargs)


def _outcome(action: Callable[[], Any]) -> bytes:
    # Plain pickle copies tensors; the pipe's own pickler would put them in shared memory.
    try:
        return pickle.dumps(Returned(action()))
    except BaseException as error:
        return pickle.dumps(Raised(_portable(error), traceback.format_exc()))
    finally:
        sys.stdout.flush()
        sys.stderr.flush()


def _portable(error: BaseException) -> BaseException:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error
