"""Memory, descriptors and threads come back, and forks do no harm."""

import gc
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from mfsdp_comm import open_backend
from mfsdp_comm.testing import ranks

BOTH = pytest.mark.parametrize("name", ["torch", "shm"])


def mappings():
    return Path("/proc/self/maps").read_text().count("/memfd:mfsdp-")


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def use_every_collective(backend, whole):
    shard = whole.chunk(backend.world_size)[backend.rank]
    backend.all_gather(whole, shard).wait()
    backend.reduce_scatter(shard, whole).wait()
    backend.all_reduce(whole).wait()


def count_mappings_as_views_die():
    gc.collect()
    gc.disable()  # Reference counts alone must free the memory.
    try:
        with open_backend("shm") as backend:
            before = mappings(), descriptors()
            whole = backend.allocate(1024, torch.float32).fill_(1)
            use_every_collective(backend, whole)
            view = whole[:4]
            del whole
            held = mappings() - before[0], descriptors() - before[1]
            del view
            return held, mappings() - before[0]
    finally:
        gc.enable()


def test_shm_memory_holds_no_descriptor_and_goes_with_its_last_view():
    assert ranks(2).run(count_mappings_as_views_die) == [((1, 0), 0)] * 2


def open_and_close_repeatedly(name):
    counts = []
    for _ in range(6):
        with open_backend(name) as backend:
            use_every_collective(backend, backend.allocate(1024, torch.float32).zero_())
        if not counts:
            gc.collect()  # Earlier tests' garbage.
        counts.append((mappings(), descriptors()))
    return counts


@BOTH
def test_closing_releases_mappings_and_descriptors(name):
    for counts in ranks(2).run(open_and_close_repeatedly, name):
        assert counts == counts[:1] * 6


def files_that_other_users_could_open():
    from mfsdp_comm.host_memory import offer

    with offer(4096) as ticket:
        mode = os.stat(ticket.split()[1]).st_mode & 0o777
    with open_backend("shm") as backend:
        whole = backend.allocate(8, torch.uint8)
        return mode, "/dev/shm" in Path("/proc/self/maps").read_text(), len(whole)


def test_shm_is_private_and_not_in_dev_shm():
    assert ranks(2).run(files_that_other_users_could_open) == [(0o600, False, 8)] * 2


def use_across_a_fork(name):
    with open_backend(name) as backend:
        total = backend.allocate(1, torch.int64).zero_()
        child = os.fork()
        if child == 0:
            backend.abort("a worker is not the rank")
            backend.close()
            gc.collect(0)
            os._exit(0)
        os.waitpid(child, 0)
        loader = torch.utils.data.DataLoader(
            range(3), num_workers=1, multiprocessing_context="fork", collate_fn=sum
        )
        for batch in loader:
            backend.all_reduce(total.fill_(batch)).wait()
        return total.item()


@BOTH
def test_forked_children_do_not_disturb_the_backend(name):
    assert ranks(2).run(use_across_a_fork, name) == [4, 4]


def use_first_in_inference_mode(name):
    with open_backend(name) as backend:
        with torch.inference_mode():
            whole = backend.allocate(6, torch.float32).fill_(1)
            use_every_collective(backend, whole)
            temporary = torch.ones(2)
            handle = backend.reduce_scatter(temporary[backend.rank :][:1], temporary)
        handle.wait()
        use_every_collective(backend, whole.fill_(1))
        return whole.tolist(), temporary[backend.rank].item()


@BOTH
def test_memory_from_inference_mode_serves_training(name):
    assert ranks(2).run(use_first_in_inference_mode, name) == [([3.0] * 6, 2.0)] * 2


def finish_and_close_at_once(name):
    for _ in range(10):
        with open_backend(name) as backend:
            backend.exchange(b"x" * 600 * dist.get_rank())


@BOTH
def test_closing_right_after_the_last_operation_does_not_fail_peers(name):
    ranks(3).run(finish_and_close_at_once, name)
