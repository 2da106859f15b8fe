"""Stand-ins for a GPU's streams and events, which find accesses that nothing orders.

Each stream carries a vector clock. Work runs at once on the CPU, but two accesses to the same
memory, one of them a write, are a race unless a wait orders the second after the first.
"""

import contextlib

import torch
from mfsdp_comm import Handle, TorchBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Event:
    """Time passes on a stream only while it catches up: a millisecond for each wait that must."""

    def __init__(self, enable_timing=False):
        self.clock, self.stalls, self.is_timed, self.is_reached = {}, 0, enable_timing, False

    def query(self):
        return self.is_reached

    def synchronize(self):
        self.is_reached = True

    def elapsed_time(self, later):
        assert self.is_timed and later.is_timed and later.is_reached
        return later.stalls - self.stalls


class Stream:
    def __init__(self, priority=0):
        self.clock, self.stalls = {self: 0}, 0

    def record_event(self, event=None):
        event = event or Event()
        event.clock, event.stalls = dict(self.clock), self.stalls
        return event

    def wait_event(self, event):
        ahead = {s: time for s, time in event.clock.items() if time > self.clock.get(s, 0)}
        self.clock |= ahead
        self.stalls += bool(ahead)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Device(TorchDispatchMode):
    """What the engine uses of torch.cuda, and a witness of every operation."""

    Stream, Event = Stream, Event

    def __init__(self):
        super().__init__()
        self.races, self.watching = [], True
        self._current, self._accesses = Stream(), []

    def current_stream(self):
        return self._current

    @contextlib.contextmanager
    def stream(self, stream):
        previous, self._current = self._current, stream
        try:
            yield
        finally:
            self._current = previous

    def access(self, tensor, writes, what):
        tensor = getattr(tensor, "_local_tensor", tensor)
        if not tensor.numel():
            return
        stream, start = self._current, tensor.data_ptr()
        last = sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        stop = start + (last + 1) * tensor.element_size()
        for other, time, first, end, wrote, earlier, _ in self._accesses:
            overlaps = first < stop and start < end and (writes or wrote)
            if overlaps and stream.clock.get(other, 0) < time:
                self.races.append(f"{what} races with {earlier}")
        stream.clock[stream] += 1
        # Keeping the memory alive stops the allocator from handing its address out again.
        record = (stream, stream.clock[stream], start, stop, writes, what, tensor.untyped_storage())
        self._accesses.append(record)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self.watching and not op.is_view and op is not torch.ops.aten.set_.source_Storage:
            names = [argument.name for argument in op._schema.arguments]
            values = {**dict(zip(names, args, strict=False)), **kwargs}
            for argument in op._schema.arguments:
                writes = argument.alias_info is not None and argument.alias_info.is_write
                for value in tree_leaves(values.get(argument.name)):
                    if isinstance(value, torch.Tensor):
                        self.access(value, writes, str(op))
        return op(*args, **kwargs)


class _Joins(Handle):
    def __init__(self, device, event):
        self._device, self._event = device, event

    def wait(self):
        self._device.current_stream().wait_event(self._event)


class StreamedBackend(TorchBackend):
    """Like NCCL, runs each operation on a stream of its own, after the caller's."""

    name = "streamed"
    recorder = None

    def _on_own_stream(self, run, reads, writes, op):
        device, stream = self.recorder, Stream()
        stream.wait_event(device.current_stream().record_event())
        device.watching = False
        run().wait()
        device.watching = True
        with device.stream(stream):
            device.access(reads, False, repr(op))
            device.access(writes, True, repr(op))
        return _Joins(device, stream.record_event())

    def _all_gather(self, output, shard, op):
        run = super()._all_gather
        return self._on_own_stream(lambda: run(output, shard, op), shard, output, op)

    def _reduce_scatter(self, shard, full, op):
        run = super()._reduce_scatter
        return self._on_own_stream(lambda: run(shard, full, op), full, shard, op)

    def _all_reduce(self, tensor, op):
        run = super()._all_reduce
        return self._on_own_stream(lambda: run(tensor, op), tensor, tensor, op)
