"""What shm promises beyond the contract."""

import random

import pytest
import torch
import torch.distributed as dist
from mfsdp_comm import CommunicationError, open_backend
from mfsdp_comm.testing import ranks


def issue_hundreds_before_the_peer_issues_any():
    with open_backend("shm") as backend:
        tensors = backend.allocate(400, torch.int64).copy_(torch.arange(400))
        if backend.rank == 1:
            dist.barrier()
        handles = [backend.all_reduce(tensor) for tensor in tensors]
        if backend.rank == 0:
            dist.barrier()
        random.Random(backend.rank).shuffle(handles)
        for handle in handles:
            handle.wait()
        return tensors.tolist()


def test_issuing_never_blocks():
    assert ranks(2).run(issue_hundreds_before_the_peer_issues_any) == [list(range(0, 800, 2))] * 2


def read_before_the_peer_waits():
    with open_backend("shm") as backend:
        output = backend.allocate(2, torch.int64)
        handle = backend.all_gather(output, torch.tensor([7 + backend.rank]))
        if backend.rank == 0:
            handle.wait_readable()
        seen = output.tolist()
        dist.barrier()
        handle.wait()
        return seen


def test_wait_readable_does_not_wait_for_peers_to_read():
    assert ranks(2).run(read_before_the_peer_waits)[0] == [7, 8]


def wait_for_two_backends_in_opposite_orders():
    with open_backend("shm") as first, open_backend("shm") as second:
        tensors = [first.allocate(4, torch.float32).fill_(1), torch.full((4,), 2.0)]
        handles = [first.all_reduce(tensors[0]), second.all_reduce(tensors[1])]
        for handle in handles[::-1] if first.rank else handles:
            handle.wait()
        return [tensor[0].item() for tensor in tensors]


def test_a_blocked_wait_serves_other_backends():
    assert ranks(2).run(wait_for_two_backends_in_opposite_orders) == [[2.0, 4.0]] * 2


def fail_while_adding_up():
    with open_backend("shm") as backend:
        full = backend.allocate(4, torch.float32)
        kind = CommunicationError if backend.rank else ZeroDivisionError
        handle = backend.reduce_scatter_with(lambda _: 1 / backend.rank, full)
        with pytest.raises(kind, match="division by zero"):
            handle.wait()
        return backend.usable


def test_an_error_in_add_up_reaches_every_rank():
    assert ranks(2).run(fail_while_adding_up) == [False, False]


def random_terms(rank, dtype):
    # Whole numbers, so that float32 adds them exactly while the 16-bit types cannot.
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(-4000, 4000, (120_000,), generator=generator).to(dtype)


def sum_random_terms(dtype):
    with open_backend("shm") as backend:
        terms = random_terms(backend.rank, dtype)
        tensors = backend.allocate(len(terms), dtype).copy_(terms), terms
        for tensor in tensors:
            backend.all_reduce(tensor).wait()
        return tensors


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_sums_round_once(dtype):
    exact = sum(random_terms(rank, dtype).double() for rank in range(3)).to(dtype)

    for direct, staged in ranks(3).run(sum_random_terms, dtype):
        assert torch.equal(direct, exact)
        assert torch.equal(staged, exact)


def gather_from_allocated_shards(offsets):
    with open_backend("shm") as backend:
        output, shards = (backend.allocate(6, torch.int64) for _ in range(2))
        shard = shards.fill_(-1)[offsets[backend.rank] :][:2]
        seen = []
        for step in range(2):
            shard.fill_(10 * step + backend.rank)
            backend.all_gather(output, shard).wait()
            seen.append(output.tolist())
        return seen


@pytest.mark.parametrize("offsets", [(1, 1, 1), (0, 2, 4), (0, 0, 3)])
def test_separate_shards_may_lie_anywhere_in_allocated_memory(offsets):
    expected = [[0, 0, 1, 1, 2, 2], [10, 10, 11, 11, 12, 12]]
    assert ranks(3).run(gather_from_allocated_shards, offsets) == [expected] * 3


def count_plans_around_a_free():
    with open_backend("shm") as backend:
        tensor = backend.allocate(4, torch.float32)
        backend.all_reduce(tensor).wait()
        before = len(backend._plans)
        del tensor
        return before, len(backend._plans)


def test_an_address_is_forgotten_with_its_memory():
    """The system may hand it out again, as private memory with no peers' parts beside it."""
    assert ranks(2).run(count_plans_around_a_free) == [(1, 0)] * 2
