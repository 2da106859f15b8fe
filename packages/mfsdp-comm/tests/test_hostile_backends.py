"""The hostile backends turn each kind of missing wait into a failure."""

import pytest
import torch
from mfsdp_comm import CommunicationError, open_backend
from mfsdp_comm.testing import EarlyBackend, LateBackend, ranks


def start_gather(backend):
    whole = backend.allocate(2, torch.float32)
    shard = whole[backend.rank :][:1].fill_(backend.rank + 1)
    whole[1 - backend.rank] = 50  # What the slot held before.
    return whole, shard, backend.all_gather(whole, shard, tag="layer 0")


def read_without_waiting(backend_class):
    with open_backend(backend_class) as backend:
        whole, _, handle = start_gather(backend)
        start_gather(backend)[2].wait()  # Waiting for a later operation is not enough.
        early = whole.nan_to_num(-1).tolist()
        handle.wait()
        return early, whole.tolist()


def test_late_output_is_poisoned_until_its_own_wait():
    assert ranks(2).run(read_without_waiting, LateBackend) == [([1, -1], [1, 2]), ([-1, 2], [1, 2])]


def test_early_output_is_overwritten_at_issue():
    assert ranks(2).run(read_without_waiting, EarlyBackend) == [([1, 2], [1, 2])] * 2


WRITES = {
    "fill": lambda backend, whole, shard: shard.fill_(9),
    "discard": lambda backend, whole, shard: backend.discard(whole),
    "next operation": lambda backend, whole, shard: backend.all_gather(whole, shard),
}


def write_after(waits, write):
    with open_backend(LateBackend) as backend:
        whole, shard, handle = start_gather(backend)
        for wait in waits:
            getattr(handle, wait)()
        try:
            WRITES[write](backend, whole, shard)
            handle.wait()
        except CommunicationError as error:
            return str(error)
        return None


@pytest.mark.parametrize("write", WRITES)
def test_late_backend_allows_writes_only_after_wait(write):
    assert ranks(2).run(write_after, ["wait_readable", "wait"], write) == [None, None]
    for waits in ([], ["wait_readable"]):
        for message in ranks(2).run(write_after, waits, write):
            assert "layer 0" in message and "before wait()" in message


def new_and_discarded_memory_is_nan(backend_class):
    with open_backend(backend_class) as backend:
        fresh = backend.allocate(8, torch.uint8)
        dead = torch.ones(2, 2)
        backend.discard(dead[:, 0])
        dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
        return all(fresh.view(dtype).isnan().all() for dtype in dtypes), dead.isnan().tolist()


@pytest.mark.parametrize("backend_class", [EarlyBackend, LateBackend])
def test_unwritten_memory_holds_nans(backend_class):
    results = ranks(1).run(new_and_discarded_memory_is_nan, backend_class)

    assert results == [(True, [[True, False], [True, False]])]
