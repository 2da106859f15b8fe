"""Times rivals in turns, so that a change in the machine's speed meets them all."""

import statistics
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from mfsdp_comm.bench_support import meters

CPU = torch.device("cpu")
Rivals = Mapping[str, Callable[[], object]]


class Figures(NamedTuple):
    """By rival."""

    milliseconds: dict[str, float]
    device_memory: dict[str, meters.DeviceMemory | None]


def race(rivals: Rivals, repeats: int, device: torch.device) -> dict[str, float]:
    """Each rival's median milliseconds on the slowest rank, after one untimed run."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(repeats + 1):
        for name, rival in rivals.items():
            times[name].append(clock(rival, device))
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def clock(action: Callable[[], object], device: torch.device) -> float:
    elapsed = torch.tensor(meters.timed(device, action)[0], dtype=torch.float64)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return 1000 * elapsed.item()
