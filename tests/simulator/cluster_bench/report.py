"""The figures and profiles as text."""

import collections

LINES = 12  # of each list in a profile; the JSON has them all
_COLUMNS = {
    "seconds": lambda row: f"{row['seconds']:.3f}",
    "speed-up": lambda row: _ratio(row.get("speed_up")),
    "peak GB": lambda row: _gb(row["peak_bytes"]),
    "of FSDP2": lambda row: _ratio(row.get("peak_ratio")),
    "idle GB": lambda row: _gb(row["idle_bytes"]),
    "host waits": lambda row: row["host_waits"],
    "kernels": lambda row: row["kernels"],
    "collectives": lambda row: row["collectives"],
    "kernel GB": lambda row: _gb(row["kernel_bytes"]),
    "host GB": lambda row: _gb(row["host_bytes"]),
}
HEADER = "  ".join([f"{'simulated':17}", "engine", *_COLUMNS])


def _gb(nbytes):
    return f"{nbytes / 1e9:.2f}"


def _ratio(value):
    return "" if value is None else f"{value:.3f}"


def line(row):
    names = [f"{row['case']:17}", f"{row['engine']:6}"]
    if "error" in row:
        return "  ".join([*names, f"failed: {row['error']}"])
    return "  ".join(names + [f"{cell(row):>{len(title)}}" for title, cell in _COLUMNS.items()])


def profile_lines(row):
    profile = row["profile"]
    yield f"\n{row['case']}, {row['engine']}"
    for stream, work in profile["streams"].items():
        seconds, nbytes = (sum(each[key] for each in work.values()) for key in ("seconds", "bytes"))
        title = "compute stream" if stream == "0" else f"stream {stream}"
        yield f"  {title}: busy {1e3 * seconds:.1f} ms, {_gb(nbytes)} GB"
        for name, each in list(work.items())[:LINES]:
            ms, gb = 1e3 * each["seconds"], _gb(each["bytes"])
            yield f"    {ms:9.1f} ms {gb:>9} GB {each['count']:6} x {name}"
    if profile["host_bytes"]:
        yield f"  host: {_gb(row['host_bytes'])} GB"
        yield from (f"    {_gb(n):>9} GB {name}" for name, n in profile["host_bytes"].items())
    yield from _idle_lines(profile["idle"])
    peak = profile["peak"]
    yield f"  memory peaks at {_gb(row['peak_bytes'])} GB in {peak['place']}, at {peak['kernel']}"
    for each in peak["blocks"][:LINES]:
        total, mb = _gb(each["count"] * each["bytes"]), each["bytes"] / 1e6
        yield f"    {total:>9} GB {each['count']:6} x {mb:.1f} MB from stream {each['stream']}"


def _idle_lines(idle):
    yield f"  the compute stream is idle for {1e3 * sum(idle.values()):.1f} ms"
    parts = collections.defaultdict(dict)  # all blocks make one line
    for place, seconds in idle.items():
        parts[place.rstrip("0123456789 ")][place] = seconds
    for name, places in sorted(parts.items(), key=lambda item: -sum(item[1].values())):
        if sum(places.values()) < 5e-5:
            break
        worst, seconds = next(iter(places.items()))
        detail = f"s, at most {1e3 * seconds:.1f} ms in {worst}" if len(places) > 1 else ""
        yield f"    {1e3 * sum(places.values()):9.1f} ms {name}{detail}"
