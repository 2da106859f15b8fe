"""Seeing where the time goes: phases in profiler traces, and the wait that `summary` reports."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import Twins, batch, on_ranks, square_loss
from mfsdp_fsdp2 import summary
from mfsdp_fsdp2._state.weight_format import PlainFormat

NAP_SECONDS = 0.2


@on_ranks()
def test_a_profiled_step_names_each_phase_and_trains_as_before():
    twins = Twins().train(1)

    with torch.profiler.profile() as profile:
        twins.train(1)

    names = [event.name.removeprefix("mfsdp::") for event in profile.events()]
    for phase in [
        "before forward of 'blocks.1'",
        "after forward of 'blocks.1'",
        "before backward of 'blocks.1'",
        "after backward of 'blocks.1'",
        "copy in gather of 'blocks.1'",
        "launch gather of 'blocks.1'",
        "wait for gather of 'blocks.1'",
        "copy in gradients of 'blocks.1'",
        "launch gradients of 'blocks.1'",
        "wait for gradients of 'blocks.1'",
        "store gradients of 'blocks.1'",
        "end backward of the root module",
    ]:
        assert any(name.startswith(phase) for name in names), phase


@pytest.mark.parametrize("backend", ["shm", "torch"])
@pytest.mark.parametrize("where", ["before the step", "copying in", "in a layer"])
@pytest.mark.parametrize("strategy", ["zero3", "zero2"])
@on_ranks()
def test_summary_counts_the_wait_for_a_late_peer_but_not_a_ranks_own_work(backend, where, strategy):
    model = Twins(backend=backend, strategy=strategy).train(1).model
    is_late, fill = dist.get_rank() == 1, PlainFormat.copy_in
    naps = {where: NAP_SECONDS * is_late}

    def nap(place):
        time.sleep(naps.pop(place, 0))

    model.blocks[0].up.register_forward_hook(lambda *_: nap("in a layer"))
    dist.barrier()
    before, started = summary(model).wait_seconds, time.perf_counter()

    nap("before the step")
    with mock.patch.object(PlainFormat, "copy_in", lambda *call: (nap("copying in"), fill(*call))):
        square_loss(model, batch(), 0).backward()

    waited, elapsed = summary(model).wait_seconds - before, time.perf_counter() - started
    if is_late:
        assert 0 < waited < elapsed - NAP_SECONDS
    else:
        assert NAP_SECONDS / 4 < waited < elapsed
    assert "waited" in str(summary(model))
