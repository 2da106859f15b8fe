"""A record of what ran on each stream, and when."""

from typing import NamedTuple

import torch

from .build import native


class Launch(NamedTuple):
    name: str
    stream: int  # 0 is the default stream
    start: float
    end: float
    nbytes: int  # what a kernel moves, or the larger of a collective's input and output
    peak_bytes: int  # the most that had been allocated by its launch


class Trace:
    """Records the kernels and collectives that the host launches inside a `with` block."""

    def __enter__(self):
        torch.accelerator.synchronize()
        torch.accelerator.reset_peak_memory_stats()
        self.start = native.spend(0)
        self.marks = {}  # the name of each part of the program, by the index of its first launch
        native.start_trace()
        return self

    def mark(self, name):
        self.marks[native.trace_length()] = name

    def __exit__(self, *_):
        launches, self.blocks_at_peak = native.stop_trace()  # each block's stream and bytes
        self.launches = [Launch(*each) for each in launches]
        torch.accelerator.synchronize()
        self.end = native.spend(0)
