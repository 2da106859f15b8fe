"""Gathers an estimate's figures into the record that `--json` prints, and words it as tables."""

import math
from collections.abc import Sequence
from typing import Any

from .._integers import ceil_div
from .._layout import GlobalLayout
from .memory import Estimate, Setup

Report = dict[str, Any]

_MEMORY_LABELS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer_state": "optimizer state",
    "weight_slots": "buffers: gathered weights",
    "gradient_slot": "buffers: gradients to reduce",
    "unreduced_gradients": "buffers: unreduced gradients",
    "cached_weights": "buffers: cached weights",
    "total": "total, without activations",
}


def build_report(estimate: Estimate, setup: Setup, device_bytes: int | None) -> Report:
    alike: dict[object, list[str]] = {}
    for unit, layout in estimate.layouts.items():
        sizes = tuple(lane.numel for lane in layout.lanes)
        shapes = tuple(sorted(map(layout.shape, layout.names)))
        alike.setdefault((sizes, layout.shard_numel, shapes), []).append(unit)
    groups = [_group(units, estimate.layouts[units[0]], setup) for units in alike.values()]
    counts = {
        key: sum(group[key] * len(group["units"]) for group in groups)
        for key in ("parameters", "padding", "fsdp2_padding")
    }
    memory = max(estimate.per_rank, key=lambda memory: memory.total)
    return {
        **counts,
        "groups": groups,
        "bytes_per_rank": {**memory._asdict(), "buffers": memory.buffers, "total": memory.total},
        "device_bytes": device_bytes,
        "fits": None if device_bytes is None else memory.total <= device_bytes,
    }


def _group(units: list[str], layout: GlobalLayout, setup: Setup) -> Report:
    shapes = [layout.shape(name) or (1,) for name in layout.names]
    parameters = sum(map(math.prod, shapes))
    # FSDP2 pads each parameter's rows to a multiple of the shard count, blind to any blocks.
    fsdp2_shard = sum(ceil_div(rows, setup.shards) * math.prod(rest) for rows, *rest in shapes)
    return {
        "units": units,
        "parameters": parameters,
        "lanes": len(layout.lanes),
        "shard_numel": layout.shard_numel,
        "padding": sum(lane.numel for lane in layout.lanes) - parameters,
        "fsdp2_padding": fsdp2_shard * setup.shards - parameters,
    }


def format_report(report: Report) -> list[str]:
    rows = [["group", "count", "parameters", "lanes", "per rank", "padding", "FSDP2 padding"]]
    for group in report["groups"]:
        sizes = (len(group["units"]), group["parameters"], group["lanes"], group["shard_numel"])
        rows.append([printable(group["units"][0]), *(f"{n:,}" for n in sizes), *_padding(group)])
    rows.append(["whole model", "", f"{report['parameters']:,}", "", "", *_padding(report)])

    used = report["bytes_per_rank"]
    memory = [["memory on the fullest rank", ""]]
    memory += [
        [f"  {text}", _bytes(used[key])] for key, text in _MEMORY_LABELS.items() if used[key]
    ]
    lines = [*_table(rows), "", *_table(memory)]
    if report["device_bytes"] is not None:
        device, spare = _bytes(report["device_bytes"]), report["device_bytes"] - used["total"]
        if report["fits"]:
            lines.append(f"Fits in {device}, leaving {_bytes(spare)} for activations.")
        else:
            lines.append(f"Does not fit in {device}: {_bytes(-spare)} over, before activations.")
    return lines


def printable(text: str) -> str:
    """Spell out control characters, which would act on a terminal and are illegal in XML."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _padding(record: Report) -> list[str]:
    parameters = record["parameters"] or 1
    return [f"{record[key] / parameters:.2%}" for key in ("padding", "fsdp2_padding")]


def _bytes(count: int) -> str:
    for power, unit in (40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB"):
        if count >> power:
            return f"{count / 2**power:.2f} {unit}"
    return f"{count} B"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    ]
