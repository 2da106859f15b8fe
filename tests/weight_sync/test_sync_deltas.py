"""Deltas give the bits of a full transfer, and the report counts what they send."""

import contextlib
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from mfsdp_comm import BlockFP8
from mfsdp_reshard import WeightSync, transfer
from sync_harness import assert_fills, assert_same_bits, blank, mesh_of, on_ranks, random, sharded
from torch.distributed.tensor import Shard

SHAPES = {"large": (300, 1001), "small": (6, 5), "odd": (3, 3), "empty": (0, 4)}


def apart(weights, placements=(Shard(0),)):  # noqa: B008
    """Ranks 0 and 1 train, and rank 3 serves."""
    source = sharded(weights, mesh_of(0, 1), placements)
    return source, blank(weights) if dist.get_rank() == 3 else {}


def assert_holds(destination, weights):
    assert_same_bits(destination, weights if destination else {})


@contextlib.contextmanager
def counting_sends():
    sizes, post = [], dist.batch_isend_irecv

    def counted(operations):
        sizes.extend(each.tensor.nbytes for each in operations if each.op is dist.isend)
        return post(operations)

    with mock.patch.object(dist, "batch_isend_irecv", counted):
        yield sizes


@pytest.mark.parametrize(
    "old, new",
    [
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, torch.float32),
        (torch.float64, torch.float64),
        (torch.float32, torch.float8_e5m2),
    ],
    ids=str,
)
@pytest.mark.parametrize("staging_bytes", [1 << 22, 1 << 26])
@on_ranks(4)
def test_optimizer_steps_arrive_as_in_a_full_transfer(old, new, staging_bytes):
    """Ranks 2 and 3 hold the same values, so each passes on a half, and rank 1 keeps some."""
    weights = random(SHAPES)
    optimizer = torch.optim.AdamW([each.requires_grad_() for each in weights.values()], lr=1e-4)
    expected = {name: each.detach().to(new) for name, each in weights.items()}
    destination, full = (blank(expected) if dist.get_rank() else {} for _ in range(2))
    sync = None
    for _ in range(4):
        sum(each.sin().sum() for each in weights.values()).backward()
        optimizer.step()
        current = {name: each.detach().to(old) for name, each in weights.items()}
        source = sharded(current, mesh_of(0, 1), [Shard(1)])
        sync = sync or WeightSync(source, destination, deltas=True, staging_bytes=staging_bytes)
        with counting_sends() as sizes:
            report = sync.run(source, destination)
        dense = transfer(source, full)
        assert_same_bits(destination, full)
        assert report.bytes_sent[dist.get_rank()] == sum(sizes)
        assert report.bytes_moved == sum(report.bytes_sent) == sum(report.bytes_received)
    assert report.bytes_moved < (1.01 if new == torch.float64 else 0.4) * dense.bytes_moved


@on_ranks(4)
def test_values_are_compared_by_their_bits():
    weights = {"w": torch.zeros(4096, dtype=torch.bfloat16)}
    weights["w"][::2] = torch.nan
    source, destination = apart(weights)
    sync = WeightSync(source, destination, deltas=True)
    sync.run(source, destination)
    headers = sync.run(source, destination).bytes_moved
    assert headers == 2 * 4  # NaNs that stay are not sent.
    weights["w"][1] = -0.0
    weights["w"].view(torch.int16)[4000] += 1  # Another NaN.
    assert sync.run(apart(weights)[0], destination).bytes_moved == headers + 2 * 4
    assert_holds(destination, weights)


@on_ranks(4)
def test_each_piece_takes_the_smaller_form():
    weights = random(dict.fromkeys("abc", (2, 3 << 16)), dtype=torch.bfloat16)
    source, destination = apart(weights)
    sync = WeightSync(source, destination, deltas=True)
    assert sync.run(source, destination).bytes_moved == 3 * weights["a"].nbytes
    weights["a"].neg_()
    weights["b"][0, 65535] += 1
    weights["b"][0, 65536:131072].neg_()
    weights["b"][1, [0, 32768, -1]] += 1
    headers, whole, positions_and_values = 3 * 2 * 3 * 4, weights["a"].nbytes + 2 * 65536, 4 * 4
    report = sync.run(apart(weights)[0], destination)
    assert report.bytes_moved == headers + whole + positions_and_values
    assert_holds(destination, weights)


@on_ranks(4)
def test_fp8_and_its_scales_travel_as_deltas():
    weights = random({"w": (256, 256)})
    names = ["w", "w_scale_inv"]
    source, destination = apart(weights)
    if destination:
        destination = blank(dict(zip(names, BlockFP8().quantize(weights["w"]), strict=True)))
    sync = WeightSync(source, destination, deltas=True, quantize=BlockFP8())
    dense = sync.run(source, destination).bytes_moved
    weights["w"][0, 0] = 100  # A new scale changes its whole block.
    assert dense / 5 < sync.run(apart(weights)[0], destination).bytes_moved < dense * 0.51
    assert_holds(destination, dict(zip(names, BlockFP8().quantize(weights["w"]), strict=True)))


def swap_two_rows(destination, *_):
    destination["large"].data[[3, 200]] = destination["large"][[200, 3]]


def swap_two_neighbours(destination, *_):
    row = destination["large"].data[0]
    row[:4] = row[:4].roll(2)


MEDDLING = {
    "one value, through .data": lambda destination: destination["large"].data[7, 7].add_(1),
    "a small tensor": lambda destination: destination["odd"].data[2, 2].add_(1),
    "every sign": lambda destination: destination["large"].data.neg_(),
    "rows": swap_two_rows,
    "neighbours": swap_two_neighbours,
    "other tensors": lambda destination: destination.update(blank(destination)),
}


@pytest.mark.parametrize("meddling", MEDDLING)
@on_ranks(4)
def test_a_destination_that_was_changed_is_sent_everything(meddling):
    weights = random(SHAPES)
    source, destination = apart(weights)
    sync = WeightSync(source, destination, deltas=True)
    dense = sync.run(source, destination).bytes_moved
    if destination:
        MEDDLING[meddling](destination)
    assert sync.run(source, destination).bytes_moved == dense
    assert_holds(destination, weights)
    assert sync.run(source, destination).bytes_moved < dense / 1000


@on_ranks(4)
def test_a_destination_that_missed_a_run_is_sent_everything():
    first, second = random(SHAPES), random(SHAPES, seed=1)
    (source, destination), (_, behind) = apart(first), apart(first)
    sync = WeightSync(source, destination, deltas=True)
    dense = sync.run(source, behind).bytes_moved
    source = apart(second)[0]
    sync.run(source, destination)
    assert sync.run(source, behind).bytes_moved == dense
    assert_holds(behind, second)


@on_ranks(4)
def test_a_source_in_a_new_layout_is_planned_again():
    weights = random(SHAPES)
    source, destination = apart(weights)
    sync = WeightSync(source, destination, deltas=True)
    sync.run(source, destination)
    weights = random(SHAPES, seed=1)
    sync.run(sharded(weights, mesh_of(0, 1, 2), [Shard(1)]), destination)
    assert_holds(destination, weights)
    assert sync.version == 2


@on_ranks(4)
def test_scalars_integers_and_strided_destinations():
    def weights(step):
        values = {"count": torch.tensor(step), "mask": torch.arange(7) < step}
        return values | {"w": torch.arange(35.0).view(5, 7).clamp(max=30 + step)}

    source, destination = (weights(0), {}) if dist.get_rank() == 0 else ({}, blank(weights(0)))
    if destination:
        destination["w"] = torch.zeros(7, 5).T
    sync = WeightSync(source, destination, deltas=True)
    for step in range(3):
        sync.run(source and weights(step), destination)
        assert_holds(destination, weights(step))


@on_ranks(4)
def test_tensors_of_one_shape_may_come_from_several_dtypes():
    dtypes = {"a": torch.bfloat16, "b": torch.float8_e5m2, "c": torch.float32}
    weights = {n: each.to(dtypes[n]) for n, each in random(dict.fromkeys("abc", (8, 4))).items()}
    source = weights if dist.get_rank() == 0 else {}
    assert_fills(source, {name: each.bfloat16() for name, each in weights.items()})


SLACK = 1 << 16  # For the control group's messages.


def live_bytes():
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    storages = [each.untyped_storage() for each in tensors if each.is_cpu]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


@on_ranks(4)
def test_deltas_keep_the_memory_that_the_manual_states():
    weights = random({"w": (2048, 1024)})
    source, destination = apart(weights)
    destination = {name: each.bfloat16() for name, each in destination.items()}
    # The first run leaves the group's connections and the tensors' metadata behind.
    for _ in range(2):
        WeightSync(source, destination, deltas=True).run(source, destination)
    before = live_bytes()
    sync = WeightSync(source, destination, deltas=True)
    sent = sync.run(source, destination).bytes_sent[dist.get_rank()]
    checksums = 16384 * len(destination)
    assert live_bytes() - before == pytest.approx(sent, abs=checksums + SLACK)
    sync.close()
    assert live_bytes() - before < SLACK
