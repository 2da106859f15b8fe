"""What a change of layout would move, as JSON and as tables."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._planner.cells import Ints
from .._planner.job import join
from .._planner.manifest import Request
from .._planner.pace import cpu_pace
from .._planner.schedule import plan_rank, schedule_for
from .._planner.traffic import least_across_nodes, traffic
from .._report import readable

Forecast = dict[str, Any]


def forecast(requests: Sequence[Request]) -> Forecast:
    job = join(requests, range(len(requests)))
    between_ranks = traffic(job)
    kept = between_ranks.diagonal().copy()
    np.fill_diagonal(between_ranks, 0)
    sent, received = between_ranks.sum(1), between_ranks.sum(0)
    firsts = np.flatnonzero(np.diff(job.node_of, prepend=-1))
    between_nodes = np.add.reduceat(np.add.reduceat(between_ranks, firsts, 0), firsts, 1)
    within = int(between_nodes.trace())
    return {
        "tensors": sum(len(kind.names) for kind in job.kinds),
        "nodes": len(firsts),
        "bytes_kept": int(kept.sum()),
        "bytes_within_nodes": within,
        "bytes_across_nodes": int(sent.sum()) - within,
        "least_bytes_across_nodes": least_across_nodes(job),
        "busiest_rank": _plan_as(int((sent + received).argmax()), requests),
        "ranks": [
            {"rank": rank, "node": node, "kept": keeps, "sent": sends, "received": receives}
            for rank, (node, keeps, sends, receives) in enumerate(
                np.stack([job.node_of, kept, sent, received], 1).tolist()
            )
        ],
        "links": _links(between_nodes),
    }


def _plan_as(rank: int, requests: Sequence[Request]) -> dict[str, Any]:
    """Do all that `rank` would do between receiving its peers' requests and its first message."""
    payloads = [request.encode() for request in requests]
    started = time.perf_counter()
    duties = plan_rank(payloads, range(len(payloads)), rank)
    schedule = schedule_for(duties, cpu_pace(duties.job.staging_bytes))
    return {
        "rank": rank,
        "planning_seconds": time.perf_counter() - started,
        "rounds": len(schedule.rounds),
        "staging_bytes": schedule.totals.staging,
    }


def _links(between_nodes: Ints) -> list[dict[str, int]]:
    return [
        {"from_node": sender, "to_node": receiver, "bytes": int(between_nodes[sender, receiver])}
        for sender, receiver in np.argwhere(between_nodes).tolist()
        if sender != receiver
    ]


def format_forecast(result: Forecast, rows: int) -> str:
    busiest = result["busiest_rank"]
    summary = [
        f"Tensors: {result['tensors']:,}; ranks: {len(result['ranks']):,}; "
        f"nodes: {result['nodes']:,}",
        f"Kept          {readable(result['bytes_kept']):>12}",
        f"Within nodes  {readable(result['bytes_within_nodes']):>12}",
        f"Across nodes  {readable(result['bytes_across_nodes']):>12}"
        f"   (the least possible: {readable(result['least_bytes_across_nodes'])})",
        f"Rank {busiest['rank']}, the busiest, plans {busiest['rounds']:,} rounds in "
        f"{busiest['planning_seconds']:.2f} s and stages {readable(busiest['staging_bytes'])}.",
    ]
    ranks = sorted(result["ranks"], key=lambda each: -each["sent"] - each["received"])
    links = sorted(result["links"], key=lambda each: -each["bytes"])
    sections = [summary, _table(ranks, rows, "ranks"), _table(links, rows, "links")]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _table(records: list[dict[str, int]], rows: int, noun: str) -> list[str]:
    """The first two fields say who; the rest are bytes."""
    if not records:
        return []
    cells = [[key.replace("_", " ") for key in records[0]]]
    for record in records[:rows]:
        values = list(record.values())
        cells.append([*map(str, values[:2]), *map(readable, values[2:])])
    lines = ["".join(f"{cell:>12}" for cell in row) for row in cells]
    if len(records) > rows:
        lines.append(f"The {rows} busiest of {len(records):,} {noun}; --json lists all.")
    return lines
