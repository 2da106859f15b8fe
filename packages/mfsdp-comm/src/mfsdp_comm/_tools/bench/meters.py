"""Reads a rank's clock and its accelerator's memory."""

import gc
import time
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class DeviceMemory:
    """What torch's allocator holds on one device."""

    peak_allocated_mib: float
    peak_reserved_mib: float
    idle_allocated_mib: float  # Once the work is done.


def timed(device: torch.device, action: Callable[[], T]) -> tuple[float, T]:
    """Start `action` on all ranks at once, and stop the clock when every stream has finished."""
    _synchronize(device)
    dist.all_reduce(torch.zeros(1))  # A barrier that launches nothing on the device.
    start = time.perf_counter()
    result = action()
    _synchronize(device)
    return time.perf_counter() - start, result


def forget_memory(device: torch.device) -> None:
    """Keep earlier work's garbage, cached blocks and peaks out of the next reading."""
    if device.type != "cpu":
        gc.collect()
        _synchronize(device)
        torch.get_device_module(device).empty_cache()
        reset_peaks(device)


def reset_peaks(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).reset_peak_memory_stats(device)


def read_memory(device: torch.device) -> DeviceMemory | None:
    """None on a CPU, whose allocator keeps no figures."""
    if device.type == "cpu":
        return None
    module = torch.get_device_module(device)
    readers = (module.max_memory_allocated, module.max_memory_reserved, module.memory_allocated)
    return DeviceMemory(*(read(device) / 2**20 for read in readers))


def weigh(device: torch.device, action: Callable[[], object]) -> DeviceMemory | None:
    """The fullest rank's memory over one run of `action`, which on a CPU is skipped. Collective."""
    if device.type == "cpu":
        return None
    forget_memory(device)
    timed(device, action)
    memory = read_memory(device)
    assert memory is not None
    figures = torch.tensor(astuple(memory), dtype=torch.float64)
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    return DeviceMemory(*figures.tolist())


def highest(readings: Iterable[DeviceMemory | None]) -> DeviceMemory | None:
    rows = [astuple(each) for each in readings if each is not None]
    return DeviceMemory(*map(max, zip(*rows, strict=True))) if rows else None


def with_memory(header: str, rows: Iterable[tuple[str, DeviceMemory | None]]) -> list[str]:
    """The lines of a table, with three more columns if any row has a reading."""
    rows = list(rows)
    if not any(memory for _, memory in rows):
        return [header, *(text for text, _ in rows)]
    line = "{}{:>15}{:>14}{:>10}".format
    lines = [line(header, "allocated MiB", "reserved MiB", "idle MiB")]
    for text, memory in rows:
        cells = [f"{each:.0f}" for each in astuple(memory)] if memory else ["-"] * 3
        lines.append(line(text, *cells))
    return lines


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)
