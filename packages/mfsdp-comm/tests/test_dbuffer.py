"""DBuffers move between states as plain tensors would be cut, joined and summed."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from mfsdp_comm import DBuffer, State, Transition, open_backend, shared_backend
from mfsdp_comm.testing import LateBackend, RankPool, ranks
from mfsdp_layout import BlockAtomic, EvenChunks, RowAtomic, TensorAtomic, plan
from torch.distributed.device_mesh import init_device_mesh

SMALL = {"matrix": (11, 16), "vector": (40,), "scalar": (), "empty": (0, 4)}
CASES = {
    "one lane": (SMALL, RowAtomic()),
    "uneven lane": (SMALL, TensorAtomic()),
    "two lanes": ({"a": (300, 512), "b": (300, 256), "c": (9, 16)}, {"a": TensorAtomic()}),
    "a lane each": ({**SMALL, "large": (1030, 512)}, EvenChunks()),
}


def values(shape):
    return torch.arange(math.prod(shape), dtype=torch.float32).view(shape or (1,)) % 251


def new_buffer(layout, axes, state):
    states = [state] * len(axes)
    storage = axes[0].allocate(DBuffer.numel(layout, axes, states), torch.float32)
    return DBuffer(layout, axes, states, storage.zero_())


def assert_holds(buffer, factor):
    for name in buffer.layout.names:
        rows = buffer.rows(name)
        expected = values(buffer.layout.shape(name))[rows.start : rows.stop] * factor
        assert torch.equal(buffer.tensor(name), expected), name


def every_transition(case, backend):
    shapes, placement = CASES[case]
    layout, mesh = plan(shapes, 4, placement), init_device_mesh("cpu", (2, 2))
    assert len(layout.lanes) == {"two lanes": 2, "a lane each": 4}.get(case, 1)
    axes = [shared_backend(backend, mesh.get_group(dim)) for dim in (1, 0)]

    full = new_buffer(layout, axes, State.REPLICATED)
    for name in shapes:
        rows = layout.rows(name, axes[0].rank * 2 + axes[1].rank)
        full.shard.shard.tensor(name).copy_(values(shapes[name])[rows.start : rows.stop])
    assert_holds(full.shard.all_gather().wait(), 1)
    assert_holds(full.all_gather().wait(), 1)

    for last_step in (DBuffer.all_reduce, DBuffer.reduce_scatter):
        partial = new_buffer(layout, axes, State.PARTIAL)
        for name in shapes:
            partial.tensor(name).copy_(values(shapes[name]) * (dist.get_rank() + 1))
        result = last_step(partial.reduce_scatter().wait()).wait()
        assert State.PARTIAL not in result.states
        assert_holds(result, 1 + 2 + 3 + 4)


@pytest.mark.parametrize("backend", ["shm", LateBackend])
@pytest.mark.parametrize("case", CASES)
def test_every_transition_on_two_axes(case, backend):
    ranks(4).run(every_transition, case, backend)


def redistribute_everywhere(case, backend):
    shapes, placement = CASES[case]
    layout, mesh = plan(shapes, 4, placement), init_device_mesh("cpu", (2, 2))
    axes = [shared_backend(backend, mesh.get_group(dim)) for dim in (1, 0)]
    partial = new_buffer(layout, axes, State.PARTIAL)
    summed = [(State.SHARDED,) * depth + (State.REPLICATED,) * (2 - depth) for depth in range(3)]
    halfway = [partial.states, (State.SHARDED, State.PARTIAL), (State.PARTIAL, State.REPLICATED)]
    for route in itertools.product(halfway, summed, summed):
        for name in shapes:
            partial.tensor(name).copy_(values(shapes[name]) * (dist.get_rank() + 1))
        buffer = partial
        for states in route:
            buffer = buffer.redistribute(states).wait()
            assert buffer.states == states
            if states in summed:
                assert_holds(buffer, 1 + 2 + 3 + 4)


@pytest.mark.parametrize("backend", ["shm", LateBackend])
def test_redistribute_takes_every_route_on_two_axes(backend):
    ranks(4).run(redistribute_everywhere, "two lanes", backend)


def interrupt_after_starting():
    with open_backend("shm") as backend:
        full = new_buffer(plan(SMALL, 2), [backend], State.REPLICATED)
        dist.barrier()
        interrupt = mock.patch.object(Transition, "__init__", side_effect=KeyboardInterrupt)
        with interrupt, pytest.raises(KeyboardInterrupt):
            full.shard.redistribute(full.states)
        return backend.usable


def test_a_move_that_loses_its_handles_breaks_the_backend():
    with RankPool(2) as pool:
        assert pool.run(interrupt_after_starting) == [False, False]


def misuse():
    axes, layout = [shared_backend("torch")], plan(SMALL, 2, BlockAtomic(2))
    full = new_buffer(layout, axes, State.REPLICATED)
    for action, message in (
        (full.reduce_scatter, "is partial"),
        (full.all_reduce, "has none"),
        (full.shard.all_gather, "is replicated"),
        (lambda: full.redistribute([State.PARTIAL]), "cannot become partial"),
        (lambda: full.redistribute(full.states * 2), "one state for each of the 1 axes"),
        (lambda: full.shard.clone().redistribute(full.states), "no room to gather into"),
        (lambda: full.shard.shard, "already sharded"),
        (lambda: full.copy_(full.shard), "same layout and rows"),
        (lambda: DBuffer(layout, axes, full.states, torch.empty(3)), "DBuffer.numel"),
        (lambda: DBuffer.numel(plan(SMALL, 3), axes, [State.SHARDED]), "Plan it for"),
        (lambda: DBuffer.numel(layout, axes * 2, [State.PARTIAL, State.SHARDED]), "sharded ones"),
    ):
        with pytest.raises(ValueError, match=message):
            action()


def test_misuse_is_refused():
    ranks(2).run(misuse)


def count_collectives():
    backend = shared_backend("torch")
    shapes = CASES["a lane each"][0]
    buffer = new_buffer(plan(shapes, 4, EvenChunks()), [backend], State.REPLICATED)
    with mock.patch.object(backend, "_all_gather", wraps=backend._all_gather) as sent:
        buffer.all_gather().wait()
    return [call.args[0].nbytes for call in sent.call_args_list]


def test_small_lanes_share_a_collective_on_gloo():
    assert ranks(4).run(count_collectives) == [[(12 * 16 + 40 + 4) * 4, 1032 * 512 * 4]] * 4
