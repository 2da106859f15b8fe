"""Importing this gives torch the device type "sim". See docs/simulated-gpu.md."""

import torch

from . import collectives, costs, device_module, kernels
from .build import native
from .costs import cost
from .kernels import kernel
from .tracing import Trace

__all__ = ["Trace", "collectives", "cost", "hang", "kernel", "measure", "on_host", "take_faults"]

on_host = native.on_host  # the same memory as a CPU tensor, whose accesses nothing checks
hang = native.hang  # the current stream never gets past this point, unless a group is aborted
take_faults = native.take_faults  # every fault since the last call, even if it was caught

device_module.register()
kernels.register()
collectives.register()


def measure(step):
    """The simulated seconds, host waits, launches, bytes moved and peak bytes of one call."""
    torch.accelerator.synchronize()
    torch.accelerator.reset_peak_memory_stats()
    costs.launches.clear()
    started, waits = native.spend(0), native.host_waits()
    step()
    waits = native.host_waits() - waits
    torch.accelerator.synchronize()
    return {
        "seconds": native.spend(0) - started,
        "host_waits": waits,
        "kernels": costs.launches["kernels"],
        "kernel_bytes": costs.launches["kernel_bytes"],
        "collectives": costs.launches["collectives"],
        "peak_bytes": torch.accelerator.max_memory_allocated(),
    }
