"""Times rivals in turns, so that a change in the machine's speed meets them all."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist


def race(rivals: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Each rival's median milliseconds on the slower rank, after one untimed run."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(repeats + 1):
        for name, rival in rivals.items():
            times[name].append(clock(rival))
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def clock(action: Callable[[], object]) -> float:
    dist.barrier()
    started = time.perf_counter()
    action()
    elapsed = torch.tensor(time.perf_counter() - started, dtype=torch.float64)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return 1000 * elapsed.item()
