"""Delays on real streams, which turn a missing wait into a wrong result."""

import sys

import torch
from fsdp_harness import BF16, Block, Net, assert_same, batch, seeded, shard_blocks
from mfsdp_comm import Handle
from mfsdp_comm.testing import HostileBackend

from .training import make_twins

CYCLES = 10_000_000  # About 5 ms, in which the host can queue several layers.


class Finished(Handle):
    def __init__(self, gpu, event, buffers):
        self._gpu, self._event, self._buffers = gpu, event, buffers

    def wait(self):
        self._gpu.current_stream().wait_event(self._event)


class SlowBackend(HostileBackend):
    """On a stream of its own, each collective fills its output with NaNs and sleeps first."""

    name = "slow"

    def __init__(self, group, device):
        super().__init__(group, device)
        self._gpu = torch.get_device_module(device)
        self._stream = self._gpu.Stream()

    def _all_gather(self, output, shard, op):
        return self._delay(super()._all_gather, output, shard, op)

    def _reduce_scatter(self, shard, full, op):
        return self._delay(super()._reduce_scatter, shard, full, op)

    def _delay(self, collective, output, source, op):
        self._stream.wait_stream(self._gpu.current_stream())
        with self._gpu.stream(self._stream):
            kept = source.clone()  # In place, the source and the output overlap.
            self.discard(output)
            self._gpu._sleep(CYCLES)
            source.copy_(kept)
            collective(output, source, op).wait()
            return Finished(self._gpu, self._stream.record_event(), (output, source))


def slow_backend(rank):
    device = rank.join()
    for options in ({}, {"mp_policy": BF16}, {"strategy": "zero2"}, {"strategy": "zero1"}):
        make_twins(device, backend=SlowBackend, **options).train()


def control(rank):
    """Without its wait the slow backend must fail, or its passing shows nothing."""
    twins = make_twins(rank.join(), backend=SlowBackend).train(1)
    Finished.wait = lambda self: None
    try:
        twins.train()
    except AssertionError as error:
        return {"caught": str(error).partition("\n")[0]}
    except RuntimeError as error:
        # The simulated GPU sees the race itself.
        if not (rank.simulated and sys.modules["simulated_gpu"].take_faults()):
            raise
        return {"caught": str(error).partition("\n")[0]}
    raise AssertionError("A wait was removed, and the results were still right.")


def teacher(rank):
    """A frozen model on a side stream takes turns with the student on the same slots."""
    device, gpu = rank.join(), rank.gpu

    class SlowBlock(Block):
        def forward(self, x):
            gpu._sleep(CYCLES)  # The host releases the weights long before they are read.
            return super().forward(x)

    frozen, oracle = (seeded(lambda: Net(block=SlowBlock), seed=1).to(device) for _ in range(2))
    shard_blocks(frozen.requires_grad_(False))
    student, side = make_twins(device), gpu.Stream()
    for step in range(4):
        x = batch(step).to(device)
        side.wait_stream(gpu.current_stream())
        with gpu.stream(side), torch.no_grad():
            target = frozen(x)
        student.train(1)
        gpu.current_stream().wait_stream(side)
        assert_same(target, oracle(x), "the teacher's output")
