"""The options and output of `mfsdp-comm bench`."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import click
import torch

from mfsdp_comm._backend import Backend
from mfsdp_comm._errors import CommunicationError
from mfsdp_comm._selection import open_backend
from mfsdp_comm._tools import options
from mfsdp_comm._tools.bench.contenders import LOCAL, PLAIN_TORCH, of_backend
from mfsdp_comm._tools.bench.measure import Row, WrongResultError, measure
from mfsdp_comm._tools.bench.mpich import MPICH, launch_with_mpiexec
from mfsdp_comm._tools.bench.timing import Gemm
from mfsdp_comm._tools.job import Job, default_ranks, launch, under_torchrun
from mfsdp_comm._tools.trial import KINDS, Trial

_TIME_LIMIT_SECONDS = 300
_DTYPE = torch.float32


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
    default=("4K", "64K", "1M", "4M", "16M", "64M"),
    help="Bytes of the whole buffer. May be repeated.",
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
    seconds: float,
    gemm: bool,
    mpich: bool,
    as_json: bool,
) -> None:
    """Time a backend's collectives, on this host or under torchrun.

    Beside it run plain torch.distributed, and "local": the same copies and additions with no
    communication. Exits with status 1 if the backend cannot run or a result is wrong.
    """
    main = Benchmark(backend, kinds, sizes, seconds, gemm, mpich, as_json).run
    if not mpich:
        sys.exit(launch(main, ranks, device_type))
    if under_torchrun() or device_type != "cpu":
        raise click.UsageError("--mpich runs on one host's CPU: use --device cpu, and no torchrun.")
    sys.exit(launch_with_mpiexec(main, ranks or default_ranks("cpu")))


@dataclass(frozen=True)
class Benchmark:
    backend: str | None
    kinds: tuple[str, ...]
    sizes: tuple[int, ...]
    seconds: float
    gemm: bool
    mpich: bool
    as_json: bool

    def run(self, job: Job) -> int:
        try:
            if job.device_type == "cuda" and not torch.cuda.is_available():
                raise CommunicationError("torch sees no GPU. Use --device cpu.")
            job.join_group(range(job.world_size), "bench", _TIME_LIMIT_SECONDS)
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
            "torch": str(torch.__version__),
        }
        prints_table = backend.rank == 0 and not self.as_json
        if prints_table:
            click.echo(", ".join(f"{name} {value}" for name, value in setting.items()))
            click.echo(_header(self.gemm))
        results: list[dict[str, object]] = []
        for rows in self._measure(backend):
            results += map(asdict, rows)
            if prints_table:
                click.echo("\n".join(["", *map(_format, rows)]))
        if backend.rank == 0 and self.as_json:
            click.echo(json.dumps({**setting, "results": results}))

    def _measure(self, backend: Backend) -> Iterator[list[Row]]:
        contenders = [LOCAL, of_backend(backend), *[MPICH] * self.mpich, PLAIN_TORCH]
        gemm = Gemm(backend.device) if self.gemm else None
        ranks = backend.world_size
        counts = [max(1, size // _DTYPE.itemsize // ranks) for size in self.sizes]
        capacities = [max(counts) * ranks, max(counts)]
        backend.reserve([numel * _DTYPE.itemsize for numel in capacities])
        whole, shard = (backend.allocate(numel, _DTYPE) for numel in capacities)
        backend.register()
        for kind in self.kinds:
            for count in counts:
                trial = Trial(kind, whole[: count * ranks], shard[:count], backend.rank, ranks)
                yield measure(backend, trial, contenders, self.seconds, gemm)


_LINE = "{:<15}{:>10}  {:<18}{:>10}{:>9}{:>9}{:>12}".format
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
