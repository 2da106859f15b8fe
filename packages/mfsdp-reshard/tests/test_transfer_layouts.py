"""`transfer` between real ranks. The oracle is the whole tensor, cut by torch itself."""

import contextlib
import io
import itertools
import os
import random
import sys

import pytest
import torch
import torch.distributed as dist
from mfsdp_comm.testing import ranks
from mfsdp_reshard import plan_transfer, transfer
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.multiprocessing.reductions import StorageWeakRef

SHAPES = [(7, 5), (1, 9), (16, 12), (16, 12), (3, 4, 5), (0, 3), (33, 64)]
LAYOUTS = [
    ([0, 1, 2, 3], [Shard(0)]),
    ([0, 1, 2, 3], [Shard(1)]),
    ([0, 1, 2, 3], [Replicate()]),
    ([0, 1, 2], [Shard(1)]),
    ([0, 1], [Shard(0)]),
    ([2, 3], [Replicate()]),
    ([3], [Shard(0)]),
    ([[0, 1], [2, 3]], [Replicate(), Shard(0)]),
    ([[0, 1], [2, 3]], [Shard(1), Shard(0)]),
    ([[0, 2], [1, 3]], [Shard(0), Shard(0)]),
    ([[0, 1], [2, 3]], [_StridedShard(0, split_factor=2), Shard(0)]),
    ([0, 1], [_StridedShard(1, split_factor=3)]),
]


def mesh_of(members):
    return DeviceMesh("cpu", members, _init_backend=False)


def spread(fulls, members, placements):
    mesh = mesh_of(members)
    if mesh.get_coordinate() is None:
        return {}
    return {
        name: distribute_tensor(full.clone(), mesh, placements, src_data_rank=None)
        for name, full in fulls.items()
    }


def blank(fulls, dtype=None):
    return {name: torch.full_like(full, -1, dtype=dtype) for name, full in fulls.items()}


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name in got:
        ours, theirs = (
            t.to_local() if isinstance(t, DTensor) else t for t in (got[name], expected[name])
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=name)


def every_pair(nodes):
    os.environ["MFSDP_NODE"] = nodes[dist.get_rank()]
    torch.manual_seed(0)
    choose = random.Random(nodes).choice
    fulls = {f"t{n}": torch.randn(shape) for n, shape in enumerate(SHAPES)}
    filled = [spread(fulls, *layout) for layout in LAYOUTS]
    for old, new in random.Random(nodes).sample(list(itertools.product(range(12), repeat=2)), 40):
        source, destination = spread(fulls, *LAYOUTS[old]), spread(blank(fulls), *LAYOUTS[new])
        report = transfer(source, destination, staging_bytes=choose([4096, 2**26]))
        assert_same(destination, filled[new])
        assert_same(source, filled[old])
        assert (report.bytes_moved == 0) >= (old == new)


@pytest.mark.parametrize("nodes", ["aaaa", "abab", "abcd"])
def test_any_layout_to_any_other(nodes):
    ranks(4).run(every_pair, nodes)


def cast(pairs):
    os.environ["MFSDP_NODE"] = "ab"[dist.get_rank() > 0]
    torch.manual_seed(0)
    values = 9 * torch.rand(6, 10)
    for old, new, width in pairs:
        destination = {"w": torch.zeros(6, 10, dtype=new)} if dist.get_rank() else {}
        report = transfer({} if dist.get_rank() else {"w": values.to(old)}, destination)
        assert (report.bytes_across_nodes, report.bytes_within_nodes) == (60 * width, 120 * width)
        if destination:
            assert destination["w"].tolist() == values.to(old).to(new).tolist()


def test_casts_send_the_narrower_dtype_and_cross_to_a_node_once():
    pairs = [
        (torch.float32, torch.bfloat16, 2),
        (torch.bfloat16, torch.float32, 2),
        (torch.float16, torch.bfloat16, 2),
        (torch.float32, torch.float8_e4m3fn, 1),
        (torch.float32, torch.int64, 8),
        (torch.int64, torch.bool, 1),
        (torch.complex128, torch.complex128, 16),
    ]
    ranks(4).run(cast, pairs)


def odd_tensors():
    torch.manual_seed(0)
    fulls = {
        "scalar": torch.tensor(3.5),
        "empty": torch.zeros(0, 2),
        "flags": torch.rand(3) > 0.5,
        "steps": torch.arange(5),
        "transposed": torch.randn(4, 6).t(),
        "expanded": torch.randn(3).expand(4, 3),
        "conjugate": torch.randn(600, dtype=torch.complex64).conj(),
        "leaf": torch.nn.Parameter(torch.randn(2, 2)),
        "inference": torch.randn(600),
        "every other": torch.randn(600),
    }
    for cap in (512, 2**26):
        destination = {name: torch.zeros(t.shape, dtype=t.dtype) for name, t in fulls.items()}
        destination["leaf"] = torch.nn.Parameter(destination["leaf"])
        if cap == 512:
            destination["conjugate"] = destination["conjugate"].conj()
        gaps = torch.zeros(1200)
        destination["every other"] = gaps[::2]
        with torch.inference_mode():
            destination["inference"] = torch.zeros(600)
        if dist.get_rank():
            destination = dict(reversed(destination.items()))
        transfer({} if dist.get_rank() else fulls, destination, staging_bytes=cap)
        assert_same(destination, fulls)
        assert not gaps[1::2].any()


def test_plain_tensors_of_every_sort_in_any_order():
    ranks(2).run(odd_tensors)


def sharded_tensors():
    rank, full = dist.get_rank(), torch.arange(48.0).view(6, 8)

    def sharded(tensor, boxes):
        shards = [
            LocalShard.from_tensor_and_offsets(tensor[r0:r1, c0:c1].clone(), [r0, c0], rank)
            for r0, r1, c0, c1 in boxes[rank]
        ]
        return ShardedTensor._init_from_local_shards(shards, 6, 8)

    columns = [[(0, 6, 0, 2), (0, 6, 5, 8)], [(0, 6, 2, 5)]]
    one_rank = [[], [(0, 6, 0, 8)]]
    middle = spread(blank({"w": full}), [0, 1], [Shard(0)])
    transfer({"w": sharded(full, columns)}, middle)
    assert_same(middle, spread({"w": full}, [0, 1], [Shard(0)]))
    for boxes in (columns, one_rank):
        last = sharded(torch.zeros(6, 8), boxes)
        transfer(middle, {"w": last})
        got, expected = (
            [s.tensor.tolist() for s in t.local_shards()] for t in (last, sharded(full, boxes))
        )
        assert got == expected


def test_sharded_tensors_with_several_shards_or_none_on_a_rank():
    ranks(2).run(sharded_tensors)


def stages():
    rank, fulls = dist.get_rank(), {"first": torch.ones(4), "second": torch.full((3,), 2.0)}
    source = {name: full if n == rank else None for n, (name, full) in enumerate(fulls.items())}
    destination = blank(fulls)
    assert transfer({}, {}).bytes_moved == 0
    transfer(source, destination)
    assert_same(destination, fulls)


def test_none_stands_for_a_tensor_that_only_other_ranks_have():
    ranks(2).run(stages)


def broadcast_in_place():
    rank = dist.get_rank()
    weights = {"w": torch.full((5,), float(rank + 1))}
    transfer({} if rank else weights, weights)
    return weights["w"].tolist()


def test_a_tensor_may_be_its_own_destination():
    assert ranks(2).run(broadcast_in_place) == [[1.0] * 5] * 2


def versions():
    fulls = {"w": torch.ones(1024, 1024)}
    source, destination = spread(fulls, [0], [Shard(0)]), spread(blank(fulls), [1], [Shard(0)])
    watched = [t for each in (source | destination).values() for t in (each, each._local_tensor)]
    for _ in range(3):
        before = [tensor._version for tensor in watched]
        transfer(source, destination)
        moved = [tensor._version > was for tensor, was in zip(watched, before, strict=True)]
        assert moved == [bool(destination)] * 2


def test_only_the_destinations_version_moves_even_if_it_is_received_in_place():
    ranks(2).run(versions)


def repeats():
    mesh, rank = mesh_of([0, 1]), dist.get_rank()
    source, destination = {"w": torch.zeros(4, 4)}, {"w": torch.zeros(4, 4)}

    def check(expected):
        for _ in range(3):
            destination["w"].zero_()
            transfer({} if rank else source, destination)
            assert torch.equal(
                getattr(destination["w"], "_local_tensor", destination["w"]), expected
            )

    check(torch.zeros(4, 4))
    full = torch.arange(16.0).view(4, 4)
    source["w"].copy_(full)
    check(full)
    source["w"].t_()
    check(full.t())
    source["w"].data = -full
    check(-full)
    # The same memory under another placement.
    local = torch.zeros(2, 4)
    for order in ([0, 1], [1, 0]):
        destination["w"] = DTensor.from_local(
            local, mesh if order[1] else mesh_of(order), [Shard(0)]
        )
        check(-full.chunk(2)[order.index(rank)])
    memory = StorageWeakRef(local.untyped_storage())
    del local, destination["w"]
    assert memory.expired()


def test_repeated_transfers_follow_their_tensors_and_keep_none_alive():
    ranks(2).run(repeats)


def reports_and_plans():
    fulls = {"w": torch.arange(64.0).view(8, 8)}
    source, destination = (
        spread(fulls, [0, 1], [Shard(0)]),
        spread(blank(fulls), [0, 1], [Shard(1)]),
    )
    plan = plan_transfer(source, destination)
    assert (destination["w"].to_local() == -1).all()
    for scale in (2, 3):
        fulls, calls = {"w": fulls["w"] * scale}, []
        source = spread(fulls, [0, 1], [Shard(0)])
        report = plan.run(source, destination, progress=lambda *call, to=calls: to.append(call))
        assert_same(destination, spread(fulls, [0, 1], [Shard(1)]))
        assert calls == sorted(calls)
        assert calls[-1] == (3 * 64, 3 * 64)
    assert report == plan.report
    return report


def test_a_kept_plan_moves_new_values_and_reports_them():
    first, second = ranks(2).run(reports_and_plans)

    assert first == second
    assert (first.bytes_kept, first.bytes_within_nodes, first.bytes_across_nodes) == (128, 128, 0)
    assert first.bytes_sent == first.bytes_received == (64, 64)
    assert str(first) == "kept 128 B, moved 128 B within nodes and 0 B across them"


def progress_bar():
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        transfer({"w": torch.ones(9)}, {"w": torch.zeros(9)}, progress=dist.get_rank() == 0)
    return shown.getvalue()


def test_the_progress_bar_shows_where_it_is_asked_for():
    first, second = ranks(2).run(progress_bar)

    assert "100%" in first
    assert second == ""


def remembered_plans():
    # Rank 2 makes the same request each time, while the others' plans differ.
    rank, fulls = dist.get_rank(), {"w": torch.arange(12.0).view(3, 4)}
    for layout in [([0, 1], [Shard(0)]), ([0, 1], [Shard(1)]), ([1], [Shard(0)])] * 2:
        destination = blank(fulls) if rank == 2 else {}
        transfer(spread(fulls, *layout), destination)
        assert_same(destination, fulls if rank == 2 else {})


def test_a_remembered_plan_is_used_only_if_it_fits_every_rank():
    ranks(4).run(remembered_plans)


def within_groups():
    rank = dist.get_rank()
    group = [dist.new_group(members) for members in ([0, 2], [1, 3])][rank % 2]
    destination = {"w": torch.zeros(3)}
    for _ in range(1 + rank % 2):
        transfer({"w": torch.full((3,), 1.0 * rank)} if rank > 1 else {}, destination, group=group)
    dist.barrier()
    dist.destroy_process_group(group)
    return destination["w"][0].item()


def test_groups_transfer_apart():
    assert ranks(4).run(within_groups) == [2, 3, 2, 3]


def extra_memory(cap):
    def peak():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))

    # One row alone is larger than the cap, and both sides need staging.
    mesh, side = mesh_of([0, 1]), 2**22
    source = {"w": DTensor.from_local(torch.full((1, 2 * side), 7.0), mesh, [Shard(0)])}
    destination = {"w": DTensor.from_local(torch.zeros(2, side).double(), mesh, [Shard(1)])}
    transfer({"w": torch.ones(8)} if dist.get_rank() else {}, {"w": torch.ones(8).double()})
    with open("/proc/self/clear_refs", "w") as references:
        references.write("5")
    before = peak()
    report = transfer(source, destination, staging_bytes=cap)
    extra = peak() - before
    assert (destination["w"].to_local() == 7).all()
    return report.staging_bytes, extra


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_the_staging_cap_holds_for_a_tensor_far_larger():
    for reported, measured in ranks(2).run(extra_memory, 2**20):
        assert reported == 2**20
        assert measured < 4 * 2**20  # The piece that moves is 16 MiB.
