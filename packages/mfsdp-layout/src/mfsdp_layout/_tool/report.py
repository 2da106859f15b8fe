"""Gathers an estimate and the advice into the record that `--json` prints."""

import dataclasses
import math
from collections import Counter
from collections.abc import Collection
from typing import Any

from .._integers import ceil_div
from .._layout import GlobalLayout
from .advice import Choice, find_remedies, recommend
from .estimate import Estimate
from .groups import Group
from .options import Options, as_flags
from .snippet import write_snippet

Report = dict[str, Any]

_ASSUMED_GIB = 80


def build_report(estimate: Estimate, pinned: Collection[str]) -> Report:
    """`pinned` names the options that the user gave."""
    options, memory = estimate.options, estimate.memory
    groups = [_group(group, units, options) for group, units in _alike(estimate)]
    report: Report = {
        key: sum(group[key] * len(group["units"]) for group in groups)
        for key in ("parameters", "padding", "fsdp2_padding")
    }
    report |= {
        "groups": groups,
        "bytes_per_rank": {**memory._asdict(), "buffers": memory.buffers, "total": memory.total},
        "host_bytes_per_rank": estimate.host_bytes,
        "device_bytes": options.device_bytes,
        "usable_bytes": options.usable_bytes,
        "fits": estimate.fits,
        "remedies": list(map(_choice, find_remedies(estimate))),
    }
    if options.seq_len:
        report |= _step(estimate) | {"recommendation": _recommendation(estimate, pinned)}
    return report


def example_layouts(estimate: Estimate) -> dict[str, GlobalLayout]:
    """One for each row of the report's groups, by its label."""
    return {
        _label(group, units, estimate.options): group.layout for group, units in _alike(estimate)
    }


def _alike(estimate: Estimate) -> list[tuple[Group, list[str]]]:
    """Groups of the same shapes and sizes, as the first of them and the units of all."""
    alike: dict[object, tuple[Group, list[str]]] = {}
    for unit, groups in estimate.groups.items():
        for group in groups:
            layout = group.layout
            sizes = tuple(lane.numel for lane in layout.lanes)
            shapes = tuple(sorted(map(layout.shape, layout.names)))
            key = (sizes, layout.shard_numel, shapes, group.is_frozen)
            alike.setdefault(key, (group, []))[1].append(unit)
    return list(alike.values())


def _label(group: Group, units: list[str], options: Options) -> str:
    if group.expert_parallel > 1:
        return f"{units[0]} (experts)"
    return units[0] + (" (adapters)" if options.lora_rank and not group.is_frozen else "")


def _group(group: Group, units: list[str], options: Options) -> Report:
    shards = options.shards // group.expert_parallel
    shapes = [each.shape or (1,) for each in group.parameters]
    # FSDP2 pads each parameter's rows to a multiple of the shard count, blind to any blocks.
    fsdp2_shard = sum(ceil_div(rows, shards) * math.prod(rest) for rows, *rest in shapes)
    return {
        "label": _label(group, units, options),
        "units": units,
        "parameters": group.numel,
        "lanes": len(group.layout.lanes),
        "shard_numel": group.layout.shard_numel,
        "padding": group.padded_numel - group.numel,
        "fsdp2_padding": fsdp2_shard * shards - group.numel,
    }


def _step(estimate: Estimate) -> Report:
    options, activations = estimate.options, estimate.activations
    memory = {}
    for key, is_on in ("without_checkpointing", False), ("with_checkpointing", True):
        peak = estimate.under(dataclasses.replace(options, checkpointing=is_on)).peak
        held = activations.held(options.tokens, is_on)
        memory[key] = {"activations": held, "peak": peak.nbytes, "moment": peak.moment}
    sent: Counter[str] = Counter()
    between_nodes: Counter[str] = Counter()
    for each in estimate.transfers:
        sent.update({each.kind: each.sent})
        between_nodes.update({each.kind: each.between_nodes(options)})
    return {
        "step_memory": memory,
        "loss_bytes": options.tokens * activations.loss,
        "peak_bytes": estimate.peak.nbytes,
        "traffic": {
            kind: {"sent": n, "between_nodes": between_nodes[kind]} for kind, n in sent.items() if n
        },
        "step_seconds": estimate.seconds,
    }


def _choice(choice: Choice) -> Report:
    estimate = choice.estimate
    return {
        "flags": as_flags(choice.changes),
        "bytes": estimate.needed,
        "host_bytes": estimate.host_bytes,
        "padding_share": estimate.padding,
        "fits": estimate.fits,
    }


def _recommendation(given: Estimate, pinned: Collection[str]) -> Report:
    """Its "code" is None if nothing fits."""
    sized = dataclasses.replace(given.options, device_gib=given.options.device_gib or _ASSUMED_GIB)
    record: Report = {"device_bytes": sized.device_bytes, "code": None}
    if (choice := recommend(given.under(sized), pinned)) is None:
        return record
    options = choice.estimate.options
    record |= {key: getattr(options, key) for key in ("strategy", "replicas", "checkpointing")}
    record |= {"placement": repr(options.placement), "step_seconds": choice.estimate.seconds}
    return record | _choice(choice) | {"code": write_snippet(given.model, options)}
