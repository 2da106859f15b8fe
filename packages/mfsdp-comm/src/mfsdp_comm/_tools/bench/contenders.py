"""The ways to run a collective that the benchmark compares. Each call returns when it is done."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from mfsdp_comm._backend import Backend
from mfsdp_comm._compat import all_gather_single, reduce_scatter_single
from mfsdp_comm._tools.trial import Trial

Call = Callable[[], object]


class Contender(NamedTuple):
    name: str
    prepare: Callable[[Trial], Call]
    communicates: bool = True  # If not, there is no result to check.


def of_backend(backend: Backend) -> Contender:
    return Contender(backend.name, lambda trial: lambda: trial.start(backend).wait())


def _plain_torch(trial: Trial) -> Call:
    if trial.kind == "all_gather":
        return partial(all_gather_single, trial.whole, trial.shard)
    if trial.kind == "reduce_scatter":
        return partial(reduce_scatter_single, trial.shard, trial.whole)
    return partial(dist.all_reduce, trial.whole)


def _local(trial: Trial) -> Call:
    """The copies and additions that the collective needs, with no peer to read or wait for."""
    parts = trial.whole.chunk(trial.world_size)
    own = parts[trial.rank]
    total = trial.shard if trial.kind == "reduce_scatter" else own
    # These stand for the peers' memory.
    theirs = {rank: torch.zeros_like(own) for rank in range(len(parts)) if rank != trial.rank}
    calls: list[Call] = []
    if trial.kind != "all_gather":
        for index, term in enumerate(theirs.values()):
            calls.append(partial(torch.add, total if index else own, term, out=total))
    if trial.kind != "reduce_scatter":
        calls += [partial(parts[rank].copy_, part) for rank, part in theirs.items()]
    if trial.kind == "all_gather":
        calls.append(partial(own.copy_, trial.shard))
    return lambda: [call() for call in calls]


LOCAL = Contender("local", _local, communicates=False)
PLAIN_TORCH = Contender("torch.distributed", _plain_torch)
