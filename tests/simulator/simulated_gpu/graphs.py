"""Graph capture. The rules for streams and events are in csrc/streams.h."""

import contextlib

import torch

from .build import IS_DRY, native

_capturing = None


class CUDAGraph:
    """A replay runs the captured kernels on the same addresses, and none of the caller's Python."""

    def __init__(self):
        self._kernels = []
        self._overwritten = []

    def capture_begin(self):
        global _capturing
        native.begin_capture()
        _capturing = self

    def capture_end(self):
        global _capturing
        _capturing, is_joined = None, native.end_capture()
        # Captured kernels do not run on a GPU. Here they did, to give their outputs' shapes.
        torch.accelerator.synchronize()
        with torch.inference_mode():
            for alias, block, before in reversed(self._overwritten):
                if native.block_of(alias) == block:
                    alias.copy_(before)
        self._overwritten = []
        if not is_joined:
            native.fail("a stream joined the capture, and was not waited for before its end")

    def replay(self):
        for name, reads, writes, run, seconds, blocks in self._kernels:
            if _blocks(reads + writes) != blocks:
                native.fail(f"a graph's {name} touched memory that was freed after its capture")
            native.launch(name, reads, writes, seconds, 0)
            if not IS_DRY:
                with torch.inference_mode():
                    run()


@contextlib.contextmanager
def graph(cuda_graph, stream=None):
    torch.accelerator.synchronize()
    with stream or torch.Stream("sim"):
        cuda_graph.capture_begin()
        try:
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError):  # the first error says more
                cuda_graph.capture_end()
            raise
        cuda_graph.capture_end()


def before_writing(aliases):
    if native.is_capturing() and not IS_DRY:
        _capturing._overwritten += [(each, native.block_of(each), each.clone()) for each in aliases]


def record(name, reads, writes, run, seconds):
    if native.is_capturing():
        _capturing._kernels.append((name, reads, writes, run, seconds, _blocks(reads + writes)))


def _blocks(aliases):
    return [native.block_of(each) for each in aliases if each.numel()]
