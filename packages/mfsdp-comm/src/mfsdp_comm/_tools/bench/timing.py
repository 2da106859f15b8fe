"""Timing calls on all ranks at once."""

import contextlib
import math
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from mfsdp_comm._tools.bench.contenders import Call

_MOST_REPEATS = 100_000


class Timer:
    """Every rank gets the same figures: those of the slowest."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def repeats_for(self, call: Call, seconds: float) -> int:
        """How often to repeat `call` to fill `seconds`. Also warms it up."""
        once = min(self.time(call, 3) for _ in range(2))
        return max(2, min(_MOST_REPEATS, math.ceil(seconds / once)))

    def time(self, call: Call, repeats: int) -> float:
        """Seconds per call."""
        self.slowest(0)
        call()  # Ranks leave a gloo collective at quite different times, and meet again here.
        _finish(self._device)
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        _finish(self._device)
        return self.slowest((time.perf_counter() - start) / repeats)

    def slowest(self, seconds: float) -> float:
        shared = torch.tensor(seconds, dtype=torch.float64)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return shared.item()


class Gemm:
    """Matrix products on a thread and, on a GPU, a stream of their own."""

    def __init__(self, device: torch.device) -> None:
        side, dtype = (384, torch.float32) if device.type == "cpu" else (8192, torch.bfloat16)
        self._device = device
        matrices = torch.randn(3, side, side, dtype=dtype, device=device)
        self._left, self._right, self._product = matrices
        self._module = torch.get_device_module(device)
        self._stream = None if device.type == "cpu" else self._module.Stream(device)
        self._threads = torch.get_num_threads()
        _finish(device)

    @contextlib.contextmanager
    def running(self) -> Iterator[list[float]]:
        """Multiply for as long as the block lasts. The list fills with each product's seconds."""
        durations: list[float] = []
        stop = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            products = thread.submit(self._multiply, durations, stop)
            try:
                yield durations
            finally:
                stop.set()
            products.result()

    def seconds_alone(self, window: float) -> float:
        with self.running() as durations:
            time.sleep(window)
        return statistics.fmean(durations)

    def _multiply(self, durations: list[float], stop: threading.Event) -> None:
        torch.set_num_threads(self._threads)
        stream = self._stream
        with contextlib.nullcontext() if stream is None else self._module.stream(stream):
            while not (durations and stop.is_set()):
                start = time.perf_counter()
                torch.mm(self._left, self._right, out=self._product)
                _finish(self._device)
                durations.append(time.perf_counter() - start)


def _finish(device: torch.device) -> None:
    """Wait for this thread's stream alone, so that products and collectives can overlap."""
    if device.type != "cpu":
        torch.get_device_module(device).current_stream(device).synchronize()
