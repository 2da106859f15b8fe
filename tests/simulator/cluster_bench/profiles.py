"""Where a traced step spends its time and memory."""

import collections
import itertools

COMPUTE_STREAM = 0


def profile_of(trace):
    marks = (trace.marks.get(at) for at in range(len(trace.launches)))
    places = list(itertools.accumulate(marks, lambda last, mark: mark or last))
    return {
        "streams": _work_by_stream(trace),
        "idle": _idle_compute(trace, places),
        "peak": _peak(trace, places),
    }


def _work_by_stream(trace):
    streams = collections.defaultdict(lambda: collections.defaultdict(collections.Counter))
    for each in trace.launches:
        seconds = each.end - each.start
        streams[each.stream][each.name].update(count=1, seconds=seconds, bytes=each.nbytes)
    return {
        stream: dict(sorted(work.items(), key=lambda item: -item[1]["seconds"]))
        for stream, work in sorted(streams.items())
    }


def _idle_compute(trace, places):
    """Seconds without a kernel on the compute stream, by the place of the kernel that ends them."""
    idle, busy_until = collections.Counter(), trace.start
    for launch, place in zip(trace.launches, places, strict=True):
        if launch.stream == COMPUTE_STREAM:
            idle[place] += launch.start - busy_until
            busy_until = launch.end
    idle["end"] = trace.end - busy_until
    return dict(idle.most_common())


def _peak(trace, places):
    at, launch = max(enumerate(trace.launches), key=lambda pair: pair[1].peak_bytes)
    blocks = [
        {"stream": stream, "bytes": nbytes, "count": count}
        for (stream, nbytes), count in collections.Counter(trace.blocks_at_peak).items()
    ]
    blocks.sort(key=lambda each: -each["bytes"] * each["count"])
    return {"place": places[at], "kernel": launch.name, "blocks": blocks}
