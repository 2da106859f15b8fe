"""A trainer's weights to a server on another host. See Note [Cases on two hosts].

The first half of the ranks train under stock FSDP2, with float32 main weights. The next rank is
the server, and holds the whole model in bf16. With one server rank, a broadcast too crosses the
link only once.
"""

import math
import statistics
from dataclasses import dataclass

import torch
import torch.distributed as dist
from mfsdp_comm.bench_support import Job
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from .._report import Report
from .._weight_sync.sync import WeightSync
from . import smol_lm
from .timing import clock, race

BYTES_PER_SECOND = 1e9 / 8

_LEARNING_RATES = {"1e-6": 1e-6, "1e-4": 1e-4}
_TOKENS = 32
_BROADCAST, _DENSE = "full_tensor + broadcast", "dense"

Weights = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Row:
    milliseconds: float
    bytes_moved: int


@dataclass(frozen=True)
class Result:
    parameters: int
    trainer_ranks: int
    rows: dict[str, Row]


class _Sides:
    """What this rank has of the trainer and of the server."""

    def __init__(self, job: Job, shrink: int) -> None:
        self.server_rank, self._device = job.world_size // 2, job.device
        self._is_server = job.rank == self.server_rank
        self._vocabulary = smol_lm.VOCABULARY // shrink
        mesh = DeviceMesh(job.device.type, list(range(self.server_rank)))
        self._pair = dist.new_group([0, self.server_rank])
        self._optimizer: torch.optim.Optimizer | None = None
        self.source: Weights = {}
        torch.manual_seed(0)
        with torch.device("cpu" if job.rank < self.server_rank else "meta"):
            self._model = smol_lm.SmolLM(max(smol_lm.LAYERS // shrink, 1), self._vocabulary)
        self.shapes = {name: each.shape for name, each in self._model.named_parameters()}
        if job.rank < self.server_rank:
            for module in (*self._model.layers, self._model):
                fully_shard(module, mesh=mesh)
            self._optimizer = torch.optim.AdamW(self._model.parameters(), fused=True)
            self.source = self._model.state_dict()
        torch.manual_seed(job.rank)

    def new_destination(self) -> Weights:
        return {
            name: torch.zeros(shape, dtype=torch.bfloat16, device=self._device)
            for name, shape in (self.shapes.items() if self._is_server else ())
        }

    def step(self, learning_rate: float) -> None:
        if self._optimizer is not None:
            self._optimizer.param_groups[0]["lr"] = learning_rate
            self._model(torch.randint(self._vocabulary, (_TOKENS + 1,)).to(self._device)).backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
            self.source = self._model.state_dict()

    def broadcast(self, destination: Weights) -> None:
        """The usual way, with the cast before the gather to spare it bytes."""
        for weight in self.source.values():
            whole = weight.bfloat16().full_tensor()  # type: ignore[attr-defined]
            if dist.get_rank() == 0:
                dist.broadcast(whole, 0, self._pair)
        for weight in destination.values():
            dist.broadcast(weight, 0, self._pair)


def measure(job: Job, repeats: int, shrink: int) -> Result:
    sides = _Sides(job, shrink)
    expected, dense, changed = (sides.new_destination() for _ in range(3))
    sync = WeightSync(sides.source, dense)
    rivals = {
        _BROADCAST: lambda: sides.broadcast(expected),
        _DENSE: lambda: sync.run(sides.source, dense),
    }
    sides.step(min(_LEARNING_RATES.values()))
    times = race(rivals, math.ceil(repeats / 5), job.device)
    _require_same_bits(_DENSE, dense, expected)
    parameters = sum(map(math.prod, sides.shapes.values()))
    deltas = WeightSync(sides.source, changed, deltas=True)
    rows = {
        _BROADCAST: Row(times[_BROADCAST], parameters * torch.bfloat16.itemsize),
        _DENSE: Row(times[_DENSE], sync.run(sides.source, dense).bytes_moved),
    }
    deltas.run(sides.source, changed)
    for label, learning_rate in _LEARNING_RATES.items():
        steps = [_time_step(sides, deltas, changed, learning_rate, job) for _ in range(repeats)]
        sides.broadcast(expected)
        _require_same_bits("deltas", changed, expected)
        rows[f"deltas, lr {label}"] = Row(
            statistics.median(each.milliseconds for each in steps),
            round(statistics.median(each.bytes_moved for each in steps)),
        )
    return Result(parameters, sides.server_rank, rows)


def _time_step(
    sides: _Sides, sync: WeightSync, destination: Weights, learning_rate: float, job: Job
) -> Row:
    reports: list[Report] = []
    sides.step(learning_rate)
    milliseconds = clock(lambda: reports.append(sync.run(sides.source, destination)), job.device)
    return Row(milliseconds, reports[0].bytes_moved)


def _require_same_bits(label: str, actual: Weights, expected: Weights) -> None:
    for name, weight in expected.items():
        if not torch.equal(actual[name].view(torch.int16), weight.view(torch.int16)):
            raise RuntimeError(f"The {label} sync gave wrong values for {name}.")


def table(result: Result) -> str:
    base = result.rows[_BROADCAST]
    lines = [
        f"Weight sync of {result.parameters / 1e6:.0f}M parameters in bf16, from "
        f"{result.trainer_ranks} trainer ranks to one server rank",
        f"AdamW on random tokens, from weights drawn with a deviation of {smol_lm.WEIGHT_STD}",
        f"  {'':24}{'ms':>9}{'MB':>9}{'of bytes':>10}{'speed-up':>10}",
    ]
    lines += [
        f"  {name:24}{row.milliseconds:9.1f}{row.bytes_moved / 1e6:9.1f}"
        f"{row.bytes_moved / base.bytes_moved:10.1%}{base.milliseconds / row.milliseconds:10.2f}"
        for name, row in result.rows.items()
    ]
    return "\n".join(lines)
