"""Gradient memory on a CPU comes and goes without being faulted in page by page."""

import platform
import re
import resource
import statistics
import weakref
from pathlib import Path

import pytest
import torch
from fsdp_harness import forget_slots, on_ranks
from mfsdp_comm.testing import RankPool
from mfsdp_fsdp2 import fully_shard
from torch import nn


def mapping_flags(address):
    """What Linux records about the memory at `address`."""
    smaps = Path("/proc/self/smaps").read_text()
    for start, stop, flags in re.findall(r"^(\w+)-(\w+) (?s:.*?)^VmFlags:(.*)", smaps, re.M):
        if int(start, 16) <= address < int(stop, 16):
            return flags.split()
    raise LookupError(address)


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages"
)
@on_ranks(1)
def test_a_very_large_gradient_is_freed_and_taken_again_as_huge_pages():
    # Larger than any block that malloc keeps, so the memory has no earlier owner's advice.
    model = fully_shard(nn.Linear(4096, 4096, bias=False), backend="torch")
    for _ in range(2):
        model.zero_grad()
        model(torch.ones(4096)).sum().backward()
    gradient = model.weight.grad.to_local()
    assert gradient.eq(1).all()
    assert "hg" in mapping_flags(gradient[2048].data_ptr())
    # It lies outside the heap, so keeping it would spare no faults.
    storage = weakref.ref(gradient.untyped_storage())
    del gradient
    model.zero_grad()
    model(torch.ones(4096))
    assert storage().nbytes() == 0
    forget_slots("torch")


def train_with_large_gradients():
    """For each steady step: the page faults, and the gradient buffers left after its forward."""
    torch.manual_seed(0)
    layers = [fully_shard(nn.Linear(1024, 1024, bias=False)) for _ in range(12)]
    model, storages, steps = fully_shard(nn.Sequential(*layers)), [], []
    for _ in range(10):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        loss = model(torch.ones(1024)).sum()
        kept = sum(storage().nbytes() > 0 for storage in storages)
        loss.backward()
        storages = [weakref.ref(each.weight.grad.to_local().untyped_storage()) for each in layers]
        model.zero_grad()
        steps.append((resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before, kept))
    return zip(*steps[3:], strict=True)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="is about glibc's malloc")
def test_one_gradient_buffer_stays_and_keeps_malloc_from_returning_the_rest():
    with RankPool(1) as pool:  # new, since what earlier tests left could hold the heap open too
        [(faults, kept)] = pool.run(train_with_large_gradients)
    assert set(kept) == {1}
    assert statistics.median(faults) < 100  # thousands, if every buffer is freed
