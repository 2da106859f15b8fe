"""Arguments that would make a backend touch the wrong memory."""

import pytest
import torch
from mfsdp_comm import open_backend
from mfsdp_comm.testing import ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import ones


def released():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


def overlapping(backend):
    whole = torch.ones(8)
    backend.all_gather(whole, whole[2:6])


MISTAKES = {
    "not this rank's slice": overlapping,
    "has been released": lambda backend: backend.all_reduce(released()),
    "not DTensor": lambda b: b.all_reduce(ones(4, device_mesh=init_device_mesh("cpu", (2,)))),
    "is on meta": lambda backend: backend.all_reduce(torch.ones(4, device="meta")),
    "conjugated": lambda backend: backend.all_reduce(torch.ones(4, dtype=torch.cfloat).conj()),
    "negated": lambda backend: backend.all_reduce(torch.tensor([1 + 2j]).conj().imag),
    "split evenly": lambda backend: backend.all_gather(torch.ones(3), torch.ones(1)),
    "non-negative": lambda b: b.all_gather(torch.ones(3), torch.ones(4), counts=[4, -1]),
    "must be bytes": lambda backend: backend.exchange("text"),
    "to reserve": lambda backend: backend.reserve([1.5]),
}


def make_mistake(phrase):
    with open_backend("shm") as backend, pytest.raises((TypeError, ValueError), match=phrase):
        MISTAKES[phrase](backend)


@pytest.mark.parametrize("phrase", MISTAKES)
def test_mistake_is_refused(phrase):
    ranks(2).run(make_mistake, phrase)
