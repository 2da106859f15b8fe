import os
import platform
import textwrap
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from mfsdp_comm import CommunicationError, TorchBackend, open_backend, shared_backend
from mfsdp_comm.testing import RankPool, ranks


@pytest.fixture(autouse=True)
def no_backend_variables(monkeypatch):
    monkeypatch.delenv("MFSDP_BACKEND", raising=False)
    monkeypatch.delenv("FSDP_ALL_GATHER_BACKEND", raising=False)


def opened(*names, **options):
    """The name of the backend that this rank gets, or its error. Rank r asks for names[r]."""
    try:
        with open_backend(names[dist.get_rank() % len(names)], **options) as backend:
            return backend.name
    except CommunicationError as error:
        return str(error)


@pytest.mark.parametrize(
    "argument, ours, theirs, expected",
    [
        (None, "", "", "shm"),
        (None, "", "torch", "torch"),
        (None, "torch", "mori", "torch"),
        ("shm", "torch", "torch", "shm"),
        ("auto", "torch", "torch", "shm"),
    ],
)
def test_order_of_precedence(monkeypatch, argument, ours, theirs, expected):
    monkeypatch.setenv("MFSDP_BACKEND", ours)
    monkeypatch.setenv("FSDP_ALL_GATHER_BACKEND", theirs)

    assert ranks(2).run(opened, argument) == [expected] * 2


@pytest.mark.parametrize(
    "names, phrase",
    [
        (["smh"], "rank 0, rank 1: unknown backend"),
        (["shm", "smh"], "rank 0: 'shm' on cpu\n  rank 1: 'smh' on cpu"),
        ([3], "expected a name or a Backend subclass"),
    ],
)
def test_bad_request_raises_on_every_rank_with_the_choices(names, phrase):
    for message in ranks(2).run(opened, *names):
        assert phrase in message
        assert "auto" in message and "shm" in message and "MFSDP_BACKEND" in message


def test_shm_refuses_other_devices():
    for message in ranks(2).run(opened, "shm", device="meta"):
        assert "shm serves CPU tensors, not meta" in message


def opened_with_rank_1_elsewhere(name, obstacle):
    obstacles = {
        "arm": mock.patch.object(platform, "machine", return_value="aarch64"),
        "other host": mock.patch.object(os, "readlink", return_value="/var/log/unrelated"),
        "no memfd": mock.patch(
            "mfsdp_comm.host_memory._memfd_create", side_effect=PermissionError("denied")
        ),
    }
    if dist.get_rank() == 0 and obstacle != "no memfd":
        return opened(name)
    with obstacles[obstacle]:
        return opened(name)


@pytest.mark.parametrize(
    "obstacle, phrase",
    [
        ("arm", "rank 1: shm needs the memory ordering of x86-64"),
        ("other host", "rank 1: the ranks cannot map each other's memory"),
        ("no memfd", "rank 0: the ranks cannot map each other's memory (denied)"),
    ],
)
def test_where_shm_cannot_run_auto_takes_torch_and_the_name_is_refused(obstacle, phrase):
    assert ranks(2).run(opened_with_rank_1_elsewhere, "auto", obstacle) == ["torch"] * 2
    for message in ranks(2).run(opened_with_rank_1_elsewhere, "shm", obstacle):
        assert phrase in message


class FailsOnRank1(TorchBackend):
    def _open(self):
        super()._open()
        if self.rank == 1:
            raise OSError("libvendor.so is missing")
        self.exchange(b"unique id")


def test_failure_to_open_on_one_rank_raises_on_all():
    for message in ranks(2).run(opened, FailsOnRank1):
        assert "rank 1: OSError('libvendor.so is missing')" in message


def test_plug_ins_load_by_name_and_break_only_themselves(tmp_path, monkeypatch):
    (tmp_path / "vendor_broken.py").write_text("raise OSError('libpci.so.3 not found')")
    (tmp_path / "vendor_backends.py").write_text(
        textwrap.dedent("""
            from mfsdp_comm import TorchBackend
            class Good(TorchBackend): name, interface_version = "good", 1
            class Future(TorchBackend): name, interface_version = "future", 2
            class Silent(TorchBackend): name = "silent"
        """)
    )
    metadata = tmp_path / "vendor-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: vendor\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[mfsdp.backends]\nbroken = vendor_broken:Backend\n"
        + "".join(
            f"{name} = vendor_backends:{name.title()}\n" for name in ("good", "future", "silent")
        )
    )
    monkeypatch.syspath_prepend(tmp_path)
    expected = {
        "broken": "libpci.so.3 not found",
        "future": "declares interface_version 2, but this mfsdp-comm has version 1",
        "silent": "declares interface_version None",
    }

    for name, phrase in expected.items():
        assert all(phrase in message for message in ranks(2).run(opened, name))
    assert ranks(2).run(opened, "good") == ["good"] * 2
    assert ranks(2).run(opened, None) == ["shm"] * 2


def test_opening_without_a_process_group_says_so():
    with pytest.raises(CommunicationError, match="init_process_group"):
        open_backend()


def share_then_lose_on_rank_1(name):
    first = shared_backend(name)
    assert shared_backend(name, dist.group.WORLD, device="cpu") is first
    for lose in (lambda backend: backend.close(), lambda backend: backend.abort("no more")):
        old = shared_backend(name)
        if dist.get_rank() == 1:
            lose(old)
        new = shared_backend(name)
        assert new is not old and not old.usable
    with pytest.raises(CommunicationError, match="different backends"):
        shared_backend("unheard of" if dist.get_rank() else name)
    with new:
        assert shared_backend(name) is new
        return new.exchange(b"%d" % new.rank)


@pytest.mark.parametrize("name", ["torch", "shm"])
def test_shared_backend_is_reused_until_any_rank_loses_it(name):
    assert ranks(2).run(share_then_lose_on_rank_1, name) == [[b"0", b"1"]] * 2


def share_on_a_destroyed_group():
    group = dist.new_group()
    backend = shared_backend("shm", group)
    dist.destroy_process_group(group)
    shared_backend("shm").close()
    with pytest.raises(CommunicationError, match="live process group"):
        shared_backend("shm", group)
    return backend.usable


def test_shared_backend_ends_with_its_group():
    assert ranks(2).run(share_on_a_destroyed_group) == [False, False]


def run_among_1024_fake_ranks():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.destroy_process_group()
    dist.init_process_group("fake", rank=5, world_size=1024, store=FakeStore())
    backend = shared_backend()
    whole = backend.allocate(2048, torch.float32)
    for counts, shard in ((None, whole[10:12]), ([1, 3] * 512, whole[9:12])):
        backend.all_gather(whole, shard, counts=counts).wait()
        backend.reduce_scatter(shard, whole, counts=counts).wait()
    backend.all_reduce(whole).wait()
    return backend.name, backend.exchange(b"digest"), opened("shm")


def test_fake_process_group():
    with RankPool(1) as pool:
        [(name, payloads, refusal)] = pool.run(run_among_1024_fake_ranks)

    assert name == "torch"
    assert payloads == [b"digest"] * 1024
    assert "fake process group" in refusal
