"""Starts the ranks of one benchmark case, in a process group of its own.

Note [Cases on two hosts]
Such a case is a module with `measure(job, repeats, shrink)`, which every rank calls and which
returns a dataclass; `table(result)`, its text; and `BYTES_PER_SECOND`, the link's rate or None.
On CPU without torchrun the hosts are network namespaces, with half of the ranks each. Otherwise
the case runs on the hosts that it is given, over their own network.
"""

import pickle
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import click
import torch.distributed as dist
from mfsdp_comm.bench_support import Cluster, Job, cable, launch

T = TypeVar("T")

_TIME_LIMIT_SECONDS = 1800


def on_ranks(
    name: str,
    measure: Callable[[Job], T],
    cluster: Cluster,
    ranks: int | None,
    *,
    is_on_cable: bool = False,
) -> T | None:
    """Rank 0's result, which only the first process gets. Exits if a rank fails."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "result")
        if launch(partial(_run_rank, name, measure, file, is_on_cable), ranks, cluster.device_type):
            raise click.exceptions.Exit(1)
        result: T | None = pickle.loads(file.read_bytes()) if cluster.is_first else None
    return result


def on_two_hosts(
    name: str,
    measure: Callable[[Job], T],
    cluster: Cluster,
    ranks: int | None,
    bytes_per_second: float | None,
) -> T | None:
    if cluster.job is not None or cluster.device_type != "cpu":
        return on_ranks(name, measure, cluster, ranks)
    call = partial(_on_cable, name, measure, cluster, ranks, bytes_per_second)
    return cable.call_with_hosts(call, f"--case {name}")


def _on_cable(
    name: str,
    measure: Callable[[Job], T],
    cluster: Cluster,
    ranks: int | None,
    bytes_per_second: float | None,
) -> T | None:
    if bytes_per_second:
        cable.limit(bytes_per_second)
    return on_ranks(name, measure, cluster, ranks, is_on_cable=True)


def _run_rank(
    name: str, measure: Callable[[Job], object], file: Path, is_on_cable: bool, job: Job
) -> int:
    if is_on_cable:
        cable.move_to(2 * job.rank // job.world_size)
    job.join_group(range(job.world_size), f"reshard {name}", _TIME_LIMIT_SECONDS)
    result = measure(job)
    if job.rank == 0:
        file.write_bytes(pickle.dumps(result))
    dist.destroy_process_group()
    return 0
