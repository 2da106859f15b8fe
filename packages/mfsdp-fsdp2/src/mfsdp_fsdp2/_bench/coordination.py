"""What it costs a rank to stay in step with its peers, counted on real processes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from mfsdp_comm import Handle, Operation, TorchBackend
from mfsdp_comm.testing import RankPool
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from .._fully_shard import fully_shard

_IO_COUNTERS = Path("/proc/self/io")
_STEPS = 5


@dataclass(frozen=True)
class Coordination:
    """Each figure is that of the rank with the most."""

    ranks: int
    writes_per_step: int  # System calls.
    descriptors: int  # Beyond those of the job's own process group.


class _Finished(Handle):
    def wait(self) -> None:
        pass


class CoordinationOnly(TorchBackend):
    """Coordinates as on GPUs, and moves no data: NCCL's would not pass through the host either."""

    compare_before_issue = False

    def _allocate(self, nbytes: int, header: bytes) -> torch.Tensor:
        return super()._allocate(nbytes, header).zero_()

    def _issue(self, op: Operation, *arguments: object) -> Handle:
        self._announce(op.header)
        return _Finished()


def measure_coordination(ranks: int) -> Coordination | None:
    """None where the system does not count a process's writes."""
    if not _IO_COUNTERS.exists():
        return None
    with RankPool(ranks, timeout=300) as pool:
        writes, descriptors = zip(*pool.run(count_in_training), strict=True)
    return Coordination(ranks, max(writes), max(descriptors))


def count_in_training() -> tuple[int, int]:
    """This rank's writes in a step, and the descriptors that it has opened by the end."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    before = open_descriptors()
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    for module in (*model, model):
        fully_shard(module, mesh=mesh, backend=CoordinationOnly)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    writes = []
    for _ in range(_STEPS):
        start = _writes()
        model(torch.ones(2, 64)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        writes.append(_writes() - start)
    # The least, since a rank that has to wait long on a crowded host also probes its neighbours.
    return min(writes), open_descriptors() - before


def open_descriptors() -> int:
    return len(os.listdir("/proc/self/fd"))


def format_coordination(figures: Sequence[Coordination | None]) -> str:
    line = "{:<8}{:>16}{:>14}".format
    rows = [line(each.ranks, each.writes_per_step, each.descriptors) for each in figures if each]
    table = [line("ranks", "writes a step", "descriptors"), *rows]
    title = "Coordination on real CPU ranks, for the rank with the most"
    return "\n".join([title, *(table if rows else [f"Not counted: there is no {_IO_COUNTERS}."])])


def _writes() -> int:
    """Of the calling thread and gloo's alike."""
    return int(dict(line.split(": ") for line in _IO_COUNTERS.read_text().splitlines())["syscw"])
