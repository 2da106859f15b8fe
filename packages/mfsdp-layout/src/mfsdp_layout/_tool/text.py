"""Words a report as tables and sentences."""

from collections.abc import Sequence

from .options import RESERVE_PERCENT, Options
from .report import Report

Lines = list[str]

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
_TRAFFIC_LABELS = {
    "weights": "gathering weights",
    "gradients": "reducing gradients",
    "replicas": "between replicas",
    "tensor_parallel": "tensor parallelism",
    "expert_parallel": "expert parallelism",
}


def format_report(report: Report, options: Options) -> list[Lines]:
    """The sections, some of which may be empty."""
    sections = [_heading(report, options), _groups(report), _memory(report)]
    if not options.seq_len:
        sections[-1] += _verdict(report)
        return [*sections, _remedies(report, "memory")]
    sections += [_step(report, options) + _verdict(report), _remedies(report, "peak")]
    return [*sections, _traffic(report), _recommendation(report)]


def printable(text: str) -> str:
    """Spell out control characters, which would act on a terminal and are illegal in XML."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _heading(report: Report, options: Options) -> Lines:
    ranks = f"world size {options.world_size:,}"
    if options.shards != options.world_size:
        axes = [f"{options.replicas:,} replicas"] * (options.replicas > 1)
        axes += [f"{options.shards:,} shards"]
        axes += [f"{options.tensor_parallel:,} tensor-parallel"] * (options.tensor_parallel > 1)
        ranks += f" ({' x '.join(axes)})"
    return [
        f"{printable(report['model'])}: {ranks}, {options.strategy}, {options.placement}",
        f"{options.master_dtype} shards, {options.compute_dtype} compute, "
        f"{options.reduce_dtype} reduction, {options.optimizer}",
        *(f"Note: {note}" for note in report["notes"]),
    ]


def _groups(report: Report) -> Lines:
    def padding(record: Report) -> Lines:
        parameters = record["parameters"] or 1
        return [f"{record[key] / parameters:.2%}" for key in ("padding", "fsdp2_padding")]

    rows = [["group", "count", "parameters", "lanes", "per rank", "padding", "FSDP2 padding"]]
    for group in report["groups"]:
        sizes = (len(group["units"]), group["parameters"], group["lanes"], group["shard_numel"])
        rows.append([printable(group["label"]), *(f"{n:,}" for n in sizes), *padding(group)])
    is_cut = max(report["tensor_parallel"], report["expert_parallel"]) > 1
    label = "one rank's part" if is_cut else "whole model"
    return _table([*rows, [label, "", f"{report['parameters']:,}", "", "", *padding(report)]])


def _memory(report: Report) -> Lines:
    used = report["bytes_per_rank"]
    rows = [[f"  {text}", _bytes(used[key])] for key, text in _MEMORY_LABELS.items() if used[key]]
    if on_host := report["host_bytes_per_rank"]:
        rows.append(["  and in the host's memory", _bytes(on_host)])
    return _table([["memory on the fullest rank", ""], *rows])


def _step(report: Report, options: Options) -> Lines:
    columns = report["step_memory"].values()
    return _table(
        [
            [f"a micro-batch of {options.tokens:,} tokens", "no checkpointing", "checkpointing"],
            ["  activations", *(_bytes(each["activations"]) for each in columns)],
            ["    of which logits and loss", *[_bytes(report["loss_bytes"])] * 2],
            ["  peak of the step", *(_bytes(each["peak"]) for each in columns)],
        ]
    )


def _verdict(report: Report) -> Lines:
    if report["device_bytes"] is None:
        return []
    has_peak = "peak_bytes" in report
    needed = report["peak_bytes"] if has_peak else report["bytes_per_rank"]["total"]
    device, gap = _bytes(report["device_bytes"]), _bytes(abs(report["usable_bytes"] - needed))
    if not has_peak:
        if report["fits"]:
            return [f"Fits in {device}, leaving {gap} for activations."]
        return [f"Does not fit in {device}: {gap} over, before activations."]
    case = f"{device} {'with' if report['checkpointing'] else 'without'} checkpointing"
    verdict = (
        f"Fits in {case}: {gap} spare" if report["fits"] else f"Does not fit in {case}: {gap} over"
    )
    return [f"{verdict}, with {RESERVE_PERCENT}% set aside."]


def _remedies(report: Report, measure: str) -> Lines:
    rows = [
        [
            f"  {each['flags']}",
            _bytes(each["bytes"]),
            f"{each['padding_share']:.2%}",
            "fits" if each["fits"] else "",
        ]
        for each in report["remedies"]
    ]
    return _table([["options that help", measure, "padding", ""], *rows]) if rows else []


def _traffic(report: Report) -> Lines:
    rows = [
        [f"  {_TRAFFIC_LABELS[kind]}", _bytes(each["sent"]), _bytes(each["between_nodes"])]
        for kind, each in report["traffic"].items()
    ]
    return _table([["traffic of a rank in a step", "sent", "between nodes"], *rows]) if rows else []


def _recommendation(report: Report) -> Lines:
    best = report["recommendation"]
    device = _bytes(best["device_bytes"])
    if report["device_bytes"] is None:
        device += " (assumed: pass --device-gib)"
    if best["code"] is None:
        lines = [f"No strategy, replicas or placement fits in {device}, even with CPU offload."]
        if cure := next((each for each in report["remedies"] if each["fits"]), None):
            lines.append(f"For a recommendation, add {cure['flags']}")
        return lines
    host = f" Each rank also keeps {_bytes(best['host_bytes'])} in the host's memory."
    return [
        f"Recommended for {device}: {best['flags'] or 'the options as given'}",
        f"Its peak is {_bytes(best['bytes'])}." + (host if best["host_bytes"] else ""),
        "",
        *best["code"].splitlines(),
    ]


def _bytes(count: int) -> str:
    for power, unit in (40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB"):
        if count >> power:
            return f"{count / 2**power:.2f} {unit}"
    return f"{count} B"


def _table(rows: Sequence[Sequence[str]]) -> Lines:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    ]
