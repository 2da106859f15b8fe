"""Turns measurements into comparisons, and those into text."""

import math
import os
import statistics
from dataclasses import dataclass
from typing import Any

import torch
from mfsdp_comm.bench_support import Cluster, device_name, meters

from .engines import FLOOR, STOCK
from .measure import Measurement
from .workloads import Workload

# Engines add the ranks' gradients in different orders, so their last digits may differ.
LOSS_TOLERANCE = 1e-5
# A GPU's kernels also add in an order that changes from run to run.
ACCELERATOR_LOSS_TOLERANCE = 1e-3
BF16_LOSS_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Row:
    """One engine on one workload. A ratio is None when the engine it needs did not run."""

    engine: str
    backend: str | None
    step_ms: float  # The median.
    spread: float  # The interquartile range over the median.
    over_floor: float | None
    speedup_over_fsdp2: float | None
    peak_mib: float | None  # On a CPU.
    device_memory: meters.DeviceMemory | None
    steps_ms: list[float]
    losses: list[float | None]  # None where not finite, which JSON cannot express.


@dataclass(frozen=True)
class Comparison:
    workload: Workload
    engines: list[Row]
    disagreements: list[str]


def compare(workload: Workload, measurements: list[Measurement], fake: bool = False) -> Comparison:
    """With `fake` ranks the losses mean nothing, and are not compared."""
    medians = {each.engine: statistics.median(each.seconds) for each in measurements}
    rows = [make_row(each, medians.get(FLOOR), medians.get(STOCK)) for each in measurements]
    reference = next((each for each in measurements if each.engine.trains), measurements[0])
    found = (find_disagreement(each, reference, workload) for each in measurements if not fake)
    return Comparison(workload, rows, [f"{workload.name}: {text}" for text in found if text])


def make_row(measurement: Measurement, floor: float | None, stock: float | None) -> Row:
    lower, median, upper = statistics.quantiles(measurement.seconds, n=4, method="inclusive")
    return Row(
        engine=measurement.engine.name,
        backend=measurement.backend,
        step_ms=median * 1000,
        spread=(upper - lower) / median,
        over_floor=None if floor is None else median / floor,
        speedup_over_fsdp2=None if stock is None else stock / median,
        peak_mib=None if measurement.peak_bytes is None else measurement.peak_bytes / 2**20,
        device_memory=measurement.device_memory,
        steps_ms=[seconds * 1000 for seconds in measurement.seconds],
        losses=[loss if math.isfinite(loss) else None for loss in measurement.losses],
    )


def loss_tolerance(workload: Workload) -> float:
    if workload.bf16:
        return BF16_LOSS_TOLERANCE
    return LOSS_TOLERANCE if workload.device == "cpu" else ACCELERATOR_LOSS_TOLERANCE


def find_disagreement(ours: Measurement, reference: Measurement, workload: Workload) -> str | None:
    pairs = zip(ours.losses, reference.losses, strict=False)  # The floor has only a first loss.
    for step, (loss, expected) in enumerate(pairs, start=1):
        found = f"{label(ours)} has loss {loss:.6f} at step {step}"
        if not math.isfinite(loss):
            return found
        if not math.isclose(loss, expected, rel_tol=loss_tolerance(workload)):
            return f"{found}, but {label(reference)} has {expected:.6f}"
    return None


def label(measurement: Measurement) -> str:
    engine = measurement.engine
    return f"{engine.name} on {measurement.backend}" if engine.takes_backend else engine.name


def describe_machine(cluster: Cluster) -> str:
    host = f"{device_name(torch.device('cpu'))}, {os.cpu_count()} cores, torch {torch.__version__}"
    return host if cluster.device_type == "cpu" else f"{cluster.device_name} on {host}"


def headline(cluster: Cluster) -> str:
    if cluster.is_fake:
        ranks = f"rank 0 of {cluster.size} fake ranks, with no communication"
    elif cluster.device_type == "cpu":
        ranks = f"{cluster.size} ranks of one thread"
    else:
        ranks = f"{cluster.size} ranks of one {cluster.device_type} device"
    return f"{describe_machine(cluster)}; {ranks}"


def setting(cluster: Cluster) -> dict[str, Any]:
    """What every benchmark's JSON begins with."""
    return {
        "machine": describe_machine(cluster),
        "device": cluster.device_type,
        "device_name": cluster.device_name,
        "ranks": cluster.size,
    }


def format_table(comparison: Comparison) -> str:
    workload = comparison.workload
    title = (
        f"{workload.name}: {workload.layers} layers of width {workload.hidden}"
        f"{' in bf16' * workload.bf16}, "
        f"{workload.tokens} tokens per rank, median of {len(comparison.engines[0].steps_ms)} steps"
    )
    line = "{:<10}{:<9}{:>9}{:>8}{:>12}{:>10}{:>10}{:>11}".format
    header = line(
        "engine", "backend", "step ms", "spread", "over floor", "speed-up", "peak MiB", "last loss"
    )
    rows = ((line(*cells(row)), row.device_memory) for row in comparison.engines)
    return "\n".join([title, *meters.with_memory(header, rows)])


def cells(row: Row) -> list[str]:
    def show(value: float | None, style: str) -> str:
        return "-" if value is None else format(value, style)

    return [
        row.engine,
        row.backend or "-",
        show(row.step_ms, ".1f"),
        show(row.spread, ".0%"),
        show(row.over_floor, ".2f"),
        show(row.speedup_over_fsdp2, ".2f"),
        show(row.peak_mib, ".0f"),
        show(row.losses[-1] if len(row.losses) > 1 else None, ".6f"),
    ]
