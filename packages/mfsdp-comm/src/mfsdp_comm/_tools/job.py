"""A command's ranks: those that torchrun started, or else a few of our own on this host."""

import functools
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import click
import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from mfsdp_comm._compat import FileStore, PrefixStore, Store, TCPStore
from mfsdp_comm._launcher import LOOPBACK, Raised, RankDied, Returned, StartMethod, Workers

_SECONDS_AFTER_FAILURE = 10.0


@dataclass(frozen=True)
class Job:
    """One rank's place among the others."""

    rank: int
    world_size: int
    local_rank: int
    node: str
    device_type: str
    store_file: Path | None  # None under torchrun, which serves a store itself.
    device_stride: int = 1  # How many neighbouring ranks see different GPUs under one number.

    @property
    def device(self) -> torch.device:
        if self.device_type == "cpu":
            return torch.device("cpu")
        # A launcher may show each rank a single GPU.
        count = max(1, device_count(self.device_type))
        return torch.device(self.device_type, self.local_rank // self.device_stride % count)

    def connect(self, purpose: str, seconds: float) -> Store:
        """A new connection to the job's store, with keys of its own for `purpose`."""
        store: Store
        if self.store_file is not None:
            store = FileStore(str(self.store_file))
        else:
            host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            store = TCPStore(host, port, timeout=timedelta(seconds=seconds))
        store.set_timeout(timedelta(seconds=seconds))
        # Only the agents' store outlasts a restart. Each agent counts its own restarts, so in a
        # new store the count could only keep nodes apart.
        is_kept = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") if is_kept else "0"
        return PrefixStore(f"mfsdp-comm/{attempt}/{purpose}", store)

    def join_group(self, ranks: Sequence[int], purpose: str, seconds: float) -> None:
        """Make `ranks` this process's default process group."""
        transports = "gloo"
        if self.device_type != "cpu":
            torch.get_device_module(self.device).set_device(self.device)
            native = dist.get_default_backend_for_device(self.device)
            transports = f"cpu:gloo,{self.device_type}:{native}"
        dist.init_process_group(
            transports,
            store=self.connect(f"{purpose}/{ranks[0]}", seconds),
            rank=ranks.index(self.rank),
            world_size=len(ranks),
            timeout=timedelta(seconds=seconds),
        )


Main = Callable[[Job], int]  # Runs on every rank, and returns the exit status.


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def launch(main: Main, ranks: int | None, device_type: str) -> int:
    if not under_torchrun():
        return _run_here(main, ranks or default_ranks(device_type), device_type)
    return main(torchrun_job(ranks, device_type))


def torchrun_job(ranks: int | None, device_type: str) -> Job:
    """This process's place among those that torchrun started. `ranks` is the option's value."""
    if ranks is not None:
        raise click.UsageError("torchrun has started the ranks already. Leave out --ranks.")
    _, rank, world_size = _rendezvous()
    node = f"node {os.environ.get('GROUP_RANK', 0)} ({socket.gethostname()})"
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    return Job(rank, world_size, local_rank, node, device_type, None)


@functools.cache
def _rendezvous() -> tuple[Store, int, int]:
    """Kept until the end, because with some launchers the first rank serves the store."""
    store, rank, world_size = next(rendezvous("env://"))
    return store, rank, world_size


def device_count(device_type: str) -> int:
    """How many accelerators of this type the process sees."""
    module = torch.get_device_module(device_type)
    return int(module.device_count()) if module.is_available() else 0


def default_ranks(device_type: str) -> int:
    return 2 if device_type == "cpu" else max(1, device_count(device_type))


def local_job(rank: int, world_size: int, device_type: str, folder: Path) -> Job:
    """Set this process up as torchrun would, except that nothing leaves the loopback device."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)
    node = f"node 0 ({socket.gethostname()})"
    return Job(rank, world_size, rank, node, device_type, folder / "store")


def start_method(device_type: str) -> StartMethod:
    """Forking saves importing torch again, but a forked child cannot use a GPU."""
    return "fork" if device_type == "cpu" and sys.platform == "linux" else "spawn"


def _run_here(main: Main, world_size: int, device_type: str) -> int:
    with (
        tempfile.TemporaryDirectory(prefix="mfsdp-comm-") as folder,
        Workers(range(world_size), start_method(device_type)) as workers,
    ):
        outcomes = workers.call(
            functools.partial(_run_rank, main, world_size, device_type, Path(folder)),
            seconds_after_failure=_SECONDS_AFTER_FAILURE,
            then_exit=True,
        )
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, RankDied):
            click.echo(f"Rank {rank} died with status {outcome.exit_code}.", err=True)
        elif isinstance(outcome, Raised) and not isinstance(outcome.error, SystemExit):
            click.echo(outcome.traceback, err=True)
    return int(not all(isinstance(outcome, Returned) for outcome in outcomes))


def _run_rank(main: Main, world_size: int, device_type: str, folder: Path, rank: int) -> None:
    if status := main(local_job(rank, world_size, device_type, folder)):
        sys.exit(status)  # It has printed why.
