"""As much of `torch.cuda` as the vendor backends use, with streams that run as late as they may."""

import contextlib
from collections import deque
from unittest import mock

import torch
from vendor_rules import BrokenRule as BrokenRule
from vendor_rules import require as require

_copy = torch.Tensor.copy_


class Stream:
    def __init__(self, gpu):
        self._gpu, self._queue = gpu, deque()
        self.length = 0
        self.follows_caller = False

    def enqueue(self, work):
        self._queue.append(work)
        self.length += 1

    def run(self, until=None):
        with torch.inference_mode(), mock.patch.object(torch.Tensor, "copy_", _copy):
            while self.length - len(self._queue) < (self.length if until is None else until):
                self._queue.popleft()()

    def synchronize(self):
        self._gpu.host_waits += 1
        self.run()

    def wait_stream(self, other):
        self.follows_caller = other is not self

    def wait_event(self, event):
        event.reach()


class Event:
    def __init__(self, gpu):
        self._gpu, self._stream = gpu, None

    def record(self, stream):
        self._stream, self._position = stream, stream.length
        stream.follows_caller = False

    def reach(self):
        require(self._stream is not None, "an event to be recorded before a wait for it")
        self._stream.run(self._position)

    def query(self):
        return not self._gpu.hangs

    def synchronize(self):
        self._gpu.host_waits += 1
        self.reach()


class Gpu:
    """The default stream is the CPU itself, so its work is always done."""

    def __init__(self):
        self.free_bytes = 192 << 30
        self.host_waits = 0
        self.hangs = False
        self._current = Stream(self)

    def Stream(self, device=None, priority=0):
        return Stream(self)

    def Event(self):
        return Event(self)

    def current_stream(self, device=None):
        return self._current

    @contextlib.contextmanager
    def stream(self, stream):
        def queue_copy(target, source):
            stream.enqueue(lambda: target.copy_(source))
            return target

        previous, self._current = self._current, stream
        try:
            # Not a torch function mode, which the engine switches off.
            with mock.patch.object(torch.Tensor, "copy_", queue_copy):
                yield
        finally:
            self._current = previous

    def device(self, device):
        return contextlib.nullcontext()

    def synchronize(self, device=None):
        self.host_waits += 1

    def empty_cache(self):
        pass

    def mem_get_info(self, device=None):
        return self.free_bytes, 192 << 30

    def device_count(self):
        return 8

    def can_device_access_peer(self, device, peer_device):
        return True
