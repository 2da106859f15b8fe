"""The options and output of `mfsdp-comm bench`."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import click
import torch

from mfsdp_comm._backend import Backend
from mfsdp_comm._errors import CommunicationError
from mfsdp_comm._selection import open_backend
from mfsdp_comm._tools import options
from mfsdp_comm._tools.bench import llama_8b
from mfsdp_comm._tools.bench.cluster import TIME_LIMIT_SECONDS, Cluster, device_name
from mfsdp_comm._tools.bench.contenders import LOCAL, PLAIN_TORCH, of_backend
from mfsdp_comm._tools.bench.measure import Row, WrongResultError, measure
from mfsdp_comm._tools.bench.messages import Message, of_llama_8b, of_sizes
from mfsdp_comm._tools.bench.meters import with_memory
from mfsdp_comm._tools.bench.mpich import MPICH, launch_with_mpiexec
from mfsdp_comm._tools.bench.timing import Gemm
from mfsdp_comm._tools.job import Job, launch, under_torchrun
from mfsdp_comm._tools.trial import KINDS, Trial

_SIZES = tuple(map(options.size, ("4K", "64K", "1M", "4M", "16M", "64M")))
# The buffer, the local contender's stand-ins for peers, and two that checking a result takes.
_COPIES = 4


@click.command()
@options.backend_option
@options.device_option
@options.ranks_option
@click.option(
    "--operation",
    "kinds",
    type=click.Choice(KINDS),
    multiple=True,
    default=KINDS[:2],
    help="May be repeated.",
)
@click.option(
    "--size",
    "sizes",
    type=options.size,
    multiple=True,
    show_default="4K to 64M",
    help="Bytes of the whole buffer. May be repeated.",
)
@click.option(
    "--workload",
    type=click.Choice([llama_8b.NAME]),
    help="In place of --size, the messages of this model's training step.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(min=0, min_open=True),
    default=0.2,
    help="Time spent on each figure.",
)
@click.option("--gemm", is_flag=True, help="Also run beside matrix products.")
@click.option("--mpich", is_flag=True, help="Add MPICH, on this host's CPU.")
@options.json_option
def bench(
    backend: str | None,
    device_type: str,
    ranks: int | None,
    kinds: tuple[str, ...],
    sizes: tuple[int, ...],
    workload: str | None,
    seconds: float,
    gemm: bool,
    mpich: bool,
    as_json: bool,
) -> None:
    """Time a backend's collectives, on this host or under torchrun.

    Beside it run plain torch.distributed, and "local": the same copies and additions with no
    communication. Exits with status 1 if the backend cannot run or a result is wrong.
    """
    if mpich and (under_torchrun() or device_type != "cpu"):
        raise click.UsageError("--mpich runs on one host's CPU: use --device cpu, and no torchrun.")
    if workload and sizes:
        raise click.UsageError("--workload chooses the sizes. Leave out --size.")
    cluster = Cluster(device_type, ranks)
    if workload:
        messages = of_llama_8b(kinds, cluster.size)
    else:
        messages = of_sizes(kinds, sizes or _SIZES, cluster.size)
    cluster.require_room(
        workload or "The largest --size",
        _COPIES * cluster.size * max(each.shard_bytes for each in messages),
        "Time smaller messages with --size.",
    )
    main = Benchmark(backend, messages, seconds, gemm, mpich, as_json).run
    sys.exit(launch_with_mpiexec(main, cluster.size) if mpich else launch(main, ranks, device_type))


@dataclass(frozen=True)
class Benchmark:
    backend: str | None
    messages: list[Message]
    seconds: float
    gemm: bool
    mpich: bool
    as_json: bool

    def run(self, job: Job) -> int:
        try:
            job.join_group(range(job.world_size), "bench", TIME_LIMIT_SECONDS)
            with open_backend(self.backend, device=job.device) as backend:
                self._report(backend)
        except (CommunicationError, WrongResultError, MemoryError) as error:
            if job.local_rank == 0:
                click.echo(f"Error: {error}", err=True)
            return 1
        return 0

    def _report(self, backend: Backend) -> None:
        setting = {
            "backend": backend.name,
            "ranks": backend.world_size,
            "device": backend.device.type,
            "device_name": device_name(backend.device),
            "torch": str(torch.__version__),
        }
        prints_table = backend.rank == 0 and not self.as_json
        if prints_table:
            click.echo(", ".join(f"{name} {value}" for name, value in setting.items()))
        results: list[dict[str, object]] = []
        step_ms: dict[str, float] = defaultdict(float)
        for message, rows in zip(self.messages, self._measure(backend), strict=True):
            if prints_table:
                lines = ((_format(row), row.device_memory) for row in rows)
                header, *body = with_memory(_header(self.gemm), lines)
                click.echo("\n".join([*[header] * (not results), "", *body]))
            results += map(asdict, rows)
            for row in rows if message.per_step else ():
                step_ms[row.contender] += message.per_step * row.microseconds / 1000
        if prints_table and step_ms:
            click.echo("\nOne training step's share of these collectives, with no overlap:")
            click.echo("\n".join(f"{name:<18}{ms:>10.1f} ms" for name, ms in step_ms.items()))
        if backend.rank == 0 and self.as_json:
            click.echo(json.dumps({**setting, "results": results, "step_ms": step_ms or None}))

    def _measure(self, backend: Backend) -> Iterator[list[Row]]:
        contenders = [LOCAL, of_backend(backend), *[MPICH] * self.mpich, PLAIN_TORCH]
        gemm = Gemm(backend.device) if self.gemm else None
        ranks = backend.world_size
        largest = max(each.shard_bytes for each in self.messages)
        capacities = [largest * ranks, largest]
        backend.reserve(capacities)
        whole, shard = (backend.allocate(nbytes, torch.uint8) for nbytes in capacities)
        backend.register()
        for message in self.messages:
            trial = Trial(
                message.kind,
                whole[: message.shard_bytes * ranks].view(message.dtype),
                shard[: message.shard_bytes].view(message.dtype),
                backend.rank,
                ranks,
            )
            yield measure(backend, trial, contenders, self.seconds, gemm)


_LINE = "{:<15}{:>12}  {:<18}{:>10}{:>9}{:>9}{:>12}".format
_GEMM_LINE = "{:>15}{:>14}".format


def _header(gemm: bool) -> str:
    line = _LINE("operation", "size", "contender", "us", "alg GB/s", "bus GB/s", "over local")
    return line + (_GEMM_LINE("gemm slowdown", "own slowdown") if gemm else "")


def _format(row: Row) -> str:
    ratios = (row.algorithm_gb_per_s, row.bus_gb_per_s, row.over_local)
    size, time = options.format_size(row.bytes), f"{row.microseconds:.1f}"
    line = _LINE(row.operation, size, row.contender, time, *(f"{each:.2f}" for each in ratios))
    if row.gemm_slowdown is None:
        return line
    return line + _GEMM_LINE(f"{row.gemm_slowdown:.2f}", f"{row.collective_slowdown:.2f}")
