"""What must not grow with the number of ranks: host memory, collectives and padding."""

import math
import random
import tracemalloc
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import mesh_2d, on_ranks
from mfsdp_comm.testing import RankPool
from mfsdp_fsdp2 import _compat as compat
from mfsdp_fsdp2 import fully_shard
from mfsdp_fsdp2._tensor import Bounds, collectives
from mfsdp_layout import BlockAtomic, RowAtomic, TensorAtomic, plan
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.utils._python_dispatch import TorchDispatchMode

ATTENTION = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (4096,), (4096,)]
LLAMA = [*ATTENTION, (14336, 4096), (14336, 4096), (4096, 14336)]
MIXTRAL = [*ATTENTION, (8, 4096), (8, 28672, 4096), (8, 4096, 14336)]


@pytest.fixture(scope="module")
def process():
    """A process of its own, since these tests replace its process group."""
    with RankPool(1) as pool:
        yield pool


def pretend_ranks(count):
    dist.destroy_process_group()
    compat.init_fake_process_group(count)
    return init_device_mesh("cpu", (count,))


def meta_unit(shapes, mesh, **options):
    unit = nn.ParameterList(torch.empty(shape, device="meta") for shape in shapes)
    return fully_shard(unit, mesh=mesh, **options)


# Bounds


def check_bounds(bounds, listed):
    assert (tuple(bounds), bounds[1:-1:2], bounds[-1]) == (listed, listed[1:-1:2], listed[-1])
    assert {bounds} == {Bounds.of(listed)}
    for old, new in (4, 1), (1, 2), (2, 3), (1, 16):
        if listed[-1] * old % new == 0:
            fits = not any(each * old % new for each in listed)
            expected = Bounds.of([each * old // new for each in listed]) if fits else None
            assert bounds.rescaled(old, new) == expected


def test_bounds_equal_the_layouts_list_of_every_rank():
    rng = random.Random(0)
    for _ in range(200):
        shapes = {
            f"t{at}": (rng.choice([0, 1, 5, 300]), rng.choice([0, 1, 24, 64]))[: rng.randint(0, 3)]
            for at in range(6)
        }
        mixed = {name: rng.choice([RowAtomic(), BlockAtomic(3), TensorAtomic()]) for name in shapes}
        layout = plan(shapes, rng.choice([1, 2, 3, 8, 50]), rng.choice([mixed, RowAtomic()]))
        for name in shapes:
            check_bounds(Bounds.in_layout(layout, name), layout.row_bounds(name))


@pytest.mark.parametrize("listed", [(0, 0, 2, 4, 5, 8, 8), (0, 3, 3, 3, 6), (0, 2, 2, 4, 6)])
def test_bounds_need_not_rise_evenly(listed):
    check_bounds(Bounds.of(listed), listed)


def bytes_for_each_parameter(ranks):
    mesh, kept = pretend_ranks(ranks), []
    meta_unit([(64, 64)], mesh)  # opens the backend
    tracemalloc.start()
    for count in 20, 40:
        before, _ = tracemalloc.get_traced_memory()
        unit = meta_unit([(2048, 512)] * count, mesh)
        flat = [each.detach().view(-1) for each in unit]
        kept.append((tracemalloc.get_traced_memory()[0] - before, unit, flat))
    tracemalloc.stop()
    return (kept[1][0] - kept[0][0]) / 20


def test_a_parameters_host_memory_does_not_grow_with_the_ranks(process):
    (few,), (many,) = (process.run(bytes_for_each_parameter, ranks) for ranks in (64, 4096))
    assert 0 < many < 1.5 * few


# Collectives


class Collectives(TorchDispatchMode):
    """Records collectives, even those that a sharded tensor's own dispatch makes."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        if op.namespace == "c10d":
            self.names.append(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


def collectives_on_512_ranks():
    shapes = [tuple(size // 8 for size in shape) for shape in LLAMA]
    parameters = [*meta_unit(shapes, pretend_ranks(512)).to_empty(device="cpu")]
    with Collectives() as gathers:
        for each in parameters:
            each.full_tensor()
            each.grad = torch.zeros_like(each)
    with Collectives() as clipping:
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
    return gathers.names, clipping.names


def test_gathering_and_clipping_take_few_collectives(process):
    [(gathers, clipping)] = process.run(collectives_on_512_ranks)
    assert len(LLAMA) <= len(gathers) <= 2 * len(LLAMA)
    assert clipping == ["_allgather_base_"]


@pytest.mark.parametrize("broadcasts, uneven", [(4, "broadcast_"), (0, "allreduce_")])
@on_ranks(4)
def test_every_way_to_gather_keeps_every_bit(broadcasts, uneven):
    """Random bytes include NaNs with payloads. The first value is a negative zero."""
    layouts = [
        ((16, 16), {}, "_allgather_base_"),
        ((11, 16), {}, uneven),
        ((11, 16), {"placement": TensorAtomic()}, uneven),
        ((16, 11), {"shard_placement_fn": lambda _: Shard(1)}, uneven),
        ((11, 16), {"mesh": mesh_2d(), "spread_optimizer": True}, uneven),
        ((), {}, uneven),
    ]
    for shape, options, expected in layouts:
        for dtype in torch.float16, torch.float64, torch.complex64:
            torch.manual_seed(0)
            bits = torch.randint(256, (math.prod(shape) * dtype.itemsize,), dtype=torch.uint8)
            values = bits.view(dtype)
            values[0] = -0.0
            (parameter,) = fully_shard(nn.ParameterList([values.view(shape).clone()]), **options)
            limit = mock.patch.object(collectives, "_MOST_BROADCASTS", broadcasts)
            with limit, Collectives() as seen:
                whole = parameter.detach().full_tensor()
            assert whole.shape == shape and torch.equal(whole.view(-1).view(torch.uint8), bits)
            assert expected in seen.names


# Padding


def padding_warnings(shapes, ranks, options):
    mesh = pretend_ranks(ranks)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            meta_unit(shapes, mesh, **options)
    assert all(each.filename == __file__ for each in caught)
    return [str(each.message) for each in caught]


def within_experts(parameter):
    return Shard(1) if parameter.ndim == 3 else None


@pytest.mark.parametrize(
    "shapes, ranks, options, advice, cured_ranks, cure",
    [
        (MIXTRAL, 8, {"expert_lanes": False}, "max_lanes=3", 8, {"max_lanes": 3}),
        (MIXTRAL, 64, {}, "Shard(1) if p.ndim == 3", 64, {"shard_placement_fn": within_experts}),
        (LLAMA, 512, {"placement": BlockAtomic(128)}, "smaller blocks", 512, {}),
        ([(8, 2**22)], 64, {}, "fewer ranks", 8, {}),
    ],
)
def test_heavy_padding_warns_once_and_the_advice_cures_it(
    process, shapes, ranks, options, advice, cured_ranks, cure
):
    [[message]] = process.run(padding_warnings, shapes, ranks, options)
    assert advice in message
    assert process.run(padding_warnings, shapes, cured_ranks, cure) == [[]]


def shares_of_the_ranks(shapes, ranks):
    held = torch.zeros(ranks)
    for each in meta_unit(shapes, pretend_ranks(ranks)):
        held += torch.tensor(each.placements[0].cut.bounds[:]).diff() * each.stride(0)
    return (held / held.mean()).tolist()


def test_experts_are_shared_evenly_by_default(process):
    [shares] = process.run(shares_of_the_ranks, MIXTRAL, 8)
    assert 0.99 < min(shares) <= max(shares) < 1.01
