"""Where a benchmark runs: on which devices and how many ranks, and whether a workload fits."""

import itertools
import os
import pickle
import platform
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import click
import torch

from mfsdp_comm._tools.job import default_ranks, device_count, torchrun_job, under_torchrun

T = TypeVar("T")

TIME_LIMIT_SECONDS = 300


class Cluster:
    """The ranks of a benchmark, as the command's own process sees them.

    Under torchrun there is one such process for each rank, and all must make the same calls.
    With `fake_ranks`, only the first rank is real.
    """

    def __init__(self, device_type: str, ranks: int | None, fake_ranks: int | None = None) -> None:
        if fake_ranks and (ranks or under_torchrun()):
            raise click.UsageError("--fake-ranks runs one process: use no --ranks and no torchrun.")
        self.device_type = device_type
        self.is_fake = fake_ranks is not None
        self.job = torchrun_job(ranks, device_type) if under_torchrun() else None
        if self.job is None:
            self.size = fake_ranks or ranks or default_ranks(device_type)
            self._ranks_here = 1 if fake_ranks else self.size
        else:
            self.size = self.job.world_size
            self._ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            self._store = self.job.connect("cluster", TIME_LIMIT_SECONDS)
        self._serial = itertools.count()
        self._refuse_together(self._device_problem())
        self._device = self.job.device if self.job else torch.device(device_type, 0)

    @property
    def is_first(self) -> bool:
        """Whether this is the process that prints."""
        return self.job is None or self.job.rank == 0

    @property
    def device_name(self) -> str:
        return device_name(self._device)

    def echo(self, text: str, *, err: bool = False) -> None:
        if self.is_first:
            click.echo(text, err=err)

    def unique_name(self) -> str:
        """A name that is new at each call, and the same in every process."""
        return str(next(self._serial))

    def gather(self, values: list[T]) -> list[T]:
        """Every process's `values`, end to end in the order of their ranks."""
        if self.job is None:
            return values
        name = self.unique_name()
        keys = [f"{name}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.job.rank], pickle.dumps(values))  # type: ignore[arg-type]
        return [value for theirs in self._store.multi_get(keys) for value in pickle.loads(theirs)]

    def require_room(self, workload: str, bytes_per_rank: float, cure: str) -> None:
        """Refuse at once what would run out of memory, or be killed for it, minutes later."""
        if self.device_type == "cpu":
            needed, present = bytes_per_rank * self._ranks_here, _host_bytes()
            where = "on this host, which has"
        else:
            module = torch.get_device_module(self._device)
            # Unlike asking for the free memory, this opens no context on the device.
            present = module.get_device_properties(self._device).total_memory
            needed = bytes_per_rank
            where = f"on each device, and {self.device_name} has"
        problem = (
            f"{workload} on {self.size} rank{'s' * (self.size > 1)} needs about "
            f"{needed / 2**30:,.0f} GiB {where} {present / 2**30:,.0f} GiB. {cure}"
        )
        self._refuse_together(problem if needed > present else None)

    def _device_problem(self) -> str | None:
        if self.device_type == "cpu":
            return None
        count = device_count(self.device_type)
        if count == 0:
            return (
                f"torch {torch.__version__} sees no {self.device_type} device. Install a build "
                "of torch for your GPU and make the GPU visible, or use --device cpu."
            )
        # A launcher may show each rank a single GPU.
        if self._ranks_here > count and not (self.job and count == 1):
            return (
                f"{self._ranks_here} ranks on this host need a {self.device_type} device each, "
                f"and it has {count}. Start at most {count}."
            )
        return None

    def _refuse_together(self, problem: str | None) -> None:
        if problem and self.job:
            problem = f"On {self.job.node}: {problem}"
        if problems := self.gather([problem] if problem else []):
            raise click.ClickException(problems[0])


def device_name(device: torch.device) -> str:
    if device.type != "cpu":
        return str(torch.get_device_module(device).get_device_name(device))
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


def _host_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, ValueError):  # A container's limit, or the word "max".
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
