"""Refusals and failures: all ranks raise, nothing is lost, and the next transfer works."""

import contextlib
import os
import re
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from mfsdp_comm.testing import RankDied, RankPool, ranks
from mfsdp_reshard import (
    LayoutError,
    ReshardError,
    _coordinator,
    _copier,
    _mover,
    _transfer,
    plan_transfer,
    transfer,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

FULL = torch.arange(36.0 * 24).view(36, 24)


def spread(full, placement):
    mesh = DeviceMesh("cpu", list(range(dist.get_world_size())), _init_backend=False)
    return distribute_tensor(full.clone(), mesh, [placement], src_data_rank=None)


def like(tensor, local, placement):
    return DTensor.from_local(
        local, tensor.device_mesh, [placement], shape=FULL.shape, stride=(24, 1)
    )


def fresh():
    return {"w": spread(FULL, Shard(0))}, {"w": spread(torch.zeros_like(FULL), Shard(1))}


def assert_usable(source, destination):
    assert torch.equal(source["w"].to_local(), spread(FULL, Shard(0)).to_local())
    transfer(source, destination)
    assert torch.equal(destination["w"].to_local(), spread(FULL, Shard(1)).to_local())
    dist.barrier()


# What rank 1 passes instead of the good source `s` and destination `d`, and the message.
REFUSALS = {
    "extra name": (
        lambda s, d: {"source": s | {"b": FULL}},
        r"names in the source.*rank 0: lacks 'b'",
    ),
    "other name": (lambda s, d: {"destination": {"v": d["w"]}}, r"rank 1: lacks 'w'"),
    "shape": (
        lambda s, d: {"source": {"w": spread(FULL[1:], Shard(0))}},
        r"shape of 'w'.*rank 1: \(35, 24",
    ),
    "dtype": (
        lambda s, d: {"destination": {"w": spread(FULL.half(), Shard(1))}},
        r"dtype of 'w'.*float16",
    ),
    "placements": (
        lambda s, d: {"source": {"w": spread(FULL, Replicate())}},
        r"placements of 'w'.*rank 1: Replicate",
    ),
    "cap": (lambda s, d: {"staging_bytes": 4096}, r"disagree on staging_bytes.*rank 1: 4096"),
    "tiny cap": (lambda s, d: {"staging_bytes": 8}, r"rank 1: staging_bytes must be"),
    "progress": (lambda s, d: {"progress": "yes"}, r"rank 1: progress must be"),
    "uncovered": (lambda s, d: {"source": {}}, r"does not cover 'w'"),
    "unfilled": (lambda s, d: {"destination": {}}, r"'w'\) has parts on rank 1"),
    "partial": (
        lambda s, d: {"source": {"w": like(s["w"], FULL, Partial())}},
        r"rank 1: 'w' in the source is Partial",
    ),
    "uneven": (
        lambda s, d: {"source": {"w": like(s["w"], FULL[:5], Shard(0))}},
        r"'w' .* local tensor of shape \(5, 24",
    ),
    "meta": (
        lambda s, d: {"destination": {"w": FULL.to("meta")}},
        r"'w' in the destination has no memory",
    ),
    "sparse": (lambda s, d: {"source": {"w": FULL.to_sparse()}}, r"'w' in the source is sparse"),
    "no tensor": (lambda s, d: {"source": {"w": {"step": 3}}}, r"'w' in the source is a dict"),
    "no dictionary": (lambda s, d: {"source": None}, r"rank 1: The source must be a dictionary"),
    "no string": (
        lambda s, d: {"source": {0: FULL}},
        r"rank 1: Names in the source must be strings",
    ),
    "expanded": (
        lambda s, d: {"destination": {"w": torch.zeros(24).expand(36, 24)}},
        r"'w' .* expanded",
    ),
    "alias": (
        lambda s, d: {"destination": {"w": like(d["w"], s["w"].to_local().view(36, 8), Shard(1))}},
        r"rank 1: 'w' in the destination shares memory with 'w'",
    ),
}


def refuse(case):
    source, destination = fresh()
    change, message = REFUSALS[case]
    arguments = {"source": source, "destination": destination}
    if dist.get_rank() == 1:
        arguments |= change(source, destination)
    with pytest.raises(LayoutError, match=re.compile(message, re.DOTALL)):
        transfer(**arguments)
    assert not destination["w"].to_local().any()
    assert_usable(source, destination)


@pytest.mark.parametrize("case", REFUSALS)
def test_one_ranks_bad_input_is_refused_on_all(case):
    ranks(3).run(refuse, case)


def refuse_sides():
    source, destination = fresh()
    for bad_source, bad_destination, message in [
        (source, destination | {"b": FULL.clone()}, "Only the destination has 'b'"),
        (source | {"b": FULL}, destination, "Only the source has 'b'"),
        (source, {"w": FULL.t().clone()}, r"'w' has shape \(36, 24\) in the source and \(24, 36\)"),
        ({"w": None}, destination, "'w' is None in every rank's source"),
    ]:
        with pytest.raises(LayoutError, match=message):
            transfer(bad_source, bad_destination)
    assert_usable(source, destination)


def test_sides_that_do_not_match_are_refused():
    ranks(3).run(refuse_sides)


def misuse_plans():
    source, destination = fresh()
    plans = [plan_transfer(source, destination, staging_bytes=cap) for cap in (4096, 8192)]
    odd = dist.get_rank() == 1
    with pytest.raises(LayoutError, match=r"rank 1: The destination differs .* 'w'"):
        plans[0].run(source, {"w": spread(FULL, Shard(0))} if odd else destination)
    with pytest.raises(LayoutError, match="different plans"):
        plans[odd].run(source, destination)
    with pytest.raises(LayoutError, match="rank 1: starting a kept plan"):
        (plans[0].run if odd else transfer)(source, destination)
    assert not destination["w"].to_local().any()
    assert_usable(source, destination)


def test_a_kept_plan_refuses_other_layouts_and_other_plans():
    ranks(3).run(misuse_plans)


STAGES = {
    "inspect": (_transfer, "_inspect", 1),
    "plan": (_transfer, "plan_rank", 1),
    "allocate": (_mover, "_allocate", 1),
    "pack": (_copier.Copier, "pack", 3),
    "keep": (_copier.Copier, "keep", 3),
    "post": (dist, "batch_isend_irecv", 3),
    "wait": (_mover.Mover, "_land", 2),
    "unpack": (_copier.Copier, "unpack", 3),
    "last vote": (_mover.Mover, "run", 0),
}


def failing(owner, name, at_call, error):
    """Raise instead of the call with that number, or after the first if the number is 0."""
    real, calls = getattr(owner, name), []

    def stand_in(*arguments):
        calls.append(None)
        result = real(*arguments) if len(calls) != at_call else None
        if at_call in (0, len(calls)):
            raise error
        return result

    return mock.patch.object(owner, name, stand_in)


def fail(stage, culprit, error, nodes="aaa"):
    os.environ["MFSDP_NODE"] = nodes[dist.get_rank()]
    source, destination = fresh()
    # Another dtype needs unpacking, and a cap of its own a new plan.
    wider = {"w": spread(torch.zeros_like(FULL).double(), Shard(1))}
    cap = 1024 + 3 * list(STAGES).index(stage) + culprit
    guilty = dist.get_rank() == culprit
    expected = type(error) if guilty and not isinstance(error, Exception) else ReshardError
    with (
        failing(*STAGES[stage], error) if guilty else contextlib.nullcontext(),
        pytest.raises(expected) as caught,
    ):
        transfer(source, wider, staging_bytes=cap)
    assert_usable(source, destination)
    return str(caught.value)


@pytest.mark.parametrize("nodes", ["aaa", "abc"])
@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("stage", STAGES)
def test_a_failure_at_any_stage_raises_on_all_ranks(stage, culprit, nodes):
    for message in ranks(3).run(fail, stage, culprit, MemoryError("injected"), nodes):
        assert f"rank {culprit}: MemoryError: injected" in message


@pytest.mark.parametrize("stage", ["inspect", "pack"])
def test_an_interrupt_on_one_rank_releases_the_others(stage):
    messages = ranks(3).run(fail, stage, 1, KeyboardInterrupt())

    assert ["rank 1: KeyboardInterrupt" in message for message in messages] == [True, False, True]


def connect_as_in_a_large_group():
    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    _coordinator._ALWAYS_CONNECTED = 0
    rank, before = dist.get_rank(), None
    os.environ["MFSDP_NODE"] = str(rank)
    transfer({}, {})
    for reader in (1, 2, 1, 2, 1):  # Each plan leaves one rank out. Repeats keep their connections.
        before = before or descriptors()
        destination = {"w": torch.zeros_like(FULL)} if rank == reader else {}
        transfer({"w": FULL} if rank == 0 else {}, destination)
        assert all(torch.equal(each, FULL) for each in destination.values())
    kept = descriptors() - before
    messages = [fail(stage, 2, MemoryError("injected"), "abc") for stage in ("post", "wait")]
    assert all("rank 2: MemoryError: injected" in message for message in messages)
    return kept


def test_large_groups_connect_only_the_ranks_that_talk():
    with RankPool(3) as pool:
        sender, first, second = pool.run(connect_as_in_a_large_group)

    assert sender - 1 == first == second


def fail_in_progress():
    source, destination = fresh()
    with pytest.raises(ReshardError, match="rank 1: ZeroDivisionError"):
        transfer(source, destination, progress=lambda done, total: 1 / (dist.get_rank() - 1))
    assert_usable(source, destination)


def test_a_failing_progress_function_raises_on_all_ranks():
    ranks(3).run(fail_in_progress)


def die_midway(nodes):
    os.environ["MFSDP_NODE"] = nodes[dist.get_rank()]

    def progress(done, total):
        if dist.get_rank() == 1 and done > total // 2:
            os.kill(os.getpid(), signal.SIGKILL)

    source, destination = fresh()
    try:
        transfer(source, destination, staging_bytes=1024, progress=progress)
    except ReshardError:
        return torch.equal(source["w"].to_local(), spread(FULL, Shard(0)).to_local())


@pytest.mark.parametrize("nodes", ["aaa", "abc"])
def test_survivors_of_a_killed_rank_raise_and_keep_their_source(nodes):
    assert RankPool(3).run_each(die_midway, nodes) == [True, RankDied(-signal.SIGKILL), True]


def outsider():
    group = dist.new_group([0])
    if dist.get_rank() == 0:
        return transfer({"w": FULL}, {"w": FULL.clone()}, group=group).bytes_kept
    with pytest.raises(LayoutError, match="Ranks outside a group make no call"):
        transfer({}, {}, group=group)


def test_a_rank_outside_the_group_is_told_so():
    assert RankPool(2).run_each(outsider) == [FULL.nbytes, None]


def test_a_missing_process_group_is_named():
    with pytest.raises(ReshardError, match="init_process_group"):
        transfer({}, {})
