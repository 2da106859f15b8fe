"""After a kill, Ctrl-C or a full disk, save_safetensors leaves the old export or the new."""

import contextlib
import errno
import os
import tarfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from file_steps import (
    WORK,
    assert_tidy,
    at_step,
    before_each_step,
    contents,
    copy_folder,
    failure_of,
    file_size_limit,
    fill_disk,
    from_first_rank,
    kill,
    left_by_kills,
    press_ctrl_c,
)
from fsdp_harness import assert_same, on_ranks
from mfsdp_comm.testing import RankDied, RankPool, ranks
from mfsdp_fsdp2 import _safetensors, fully_shard, load_safetensors, save_safetensors
from torch import nn

OLD, NEW = 1, 2


def plain(parts, seed):
    """Two ranks export it as this many files."""
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(parts)))


def sharded(parts, seed):
    return fully_shard(plain(parts, seed))


def assert_loads(folder, parts, seed):
    model = sharded(parts, 0)
    load_safetensors(model, folder)
    for actual, expected in zip(model.parameters(), plain(parts, seed).parameters(), strict=True):
        assert_same(actual, expected, atol=0, rtol=0)


def exported(folder, parts, seed):
    """With files of the user's."""
    save_safetensors(sharded(parts, seed), folder)
    if dist.get_rank() == 0:
        assert len(list(folder.glob("*.safetensors"))) == parts
        (folder / "notes").mkdir(exist_ok=True)
        others = ("model.fp16.safetensors", "pytorch_model.safetensors", "notes/model.safetensors")
        for name in ("config.json", *others):
            (folder / name).write_text(name)
    return contents(folder)


def without(*functions):
    patches = contextlib.ExitStack()
    for name in functions:
        refusal = OSError(errno.EPERM, "Operation not permitted")
        patches.enter_context(mock.patch(f"os.{name}", side_effect=refusal))
        if hasattr(Path, "_accessor"):  # Python 3.10
            patches.enter_context(mock.patch.object(Path._accessor, name, getattr(os, name)))
    return patches


@pytest.mark.parametrize(
    "before, after, lacks",
    [(1, 1, ()), (1, 2, ()), (2, 1, ()), (2, 2, ()), (2, 3, ()), (2, 2, ("link",))],
)
@on_ranks()
def test_a_kill_at_each_step(before, after, lacks, tmp_path):
    folder, model = tmp_path / "export", sharded(after, NEW)
    old, new = exported(folder, before, OLD), exported(tmp_path / "new", after, NEW)
    with without(*lacks):
        copies = left_by_kills(folder, lambda: save_safetensors(model, folder))
    states = [[old, new].index(contents(copy)) for copy in [*copies, folder]]
    assert states == sorted(states) and set(states) == {0, 1}
    for copy, is_new in zip(copies, states, strict=False):
        assert_loads(copy, *((after, NEW) if is_new else (before, OLD)))
        with file_size_limit(10):
            assert failure_of(lambda: save_safetensors(model, copy))  # noqa: B023
        assert_tidy(copy)
        assert contents(copy) == (new if is_new else old)


@on_ranks()
def test_a_kill_in_the_clean_up_after_a_kill(tmp_path):
    folder, model = tmp_path / "export", sharded(1, NEW)
    old, new = exported(folder, 2, OLD), exported(tmp_path / "new", 1, NEW)
    copies = left_by_kills(folder, lambda: save_safetensors(model, folder))
    first_new = [contents(copy) for copy in copies].index(new)
    for copy, allowed in [(copies[first_new - 1], [old, new]), (copies[first_new], [new])]:
        for again in left_by_kills(copy, lambda: save_safetensors(model, copy)):  # noqa: B023
            assert contents(again) in allowed
            save_safetensors(model, again)
            assert_tidy(again)
            assert contents(again) == new


@pytest.mark.filterwarnings("ignore:The file system")
@on_ranks()
def test_without_symbolic_links_a_kill_mixes_and_loses_nothing(tmp_path):
    folder, model = tmp_path / "export", sharded(2, NEW)
    old, new = exported(folder, 2, OLD), exported(tmp_path / "new", 2, NEW)
    warns = pytest.warns(UserWarning, match="no symbolic links")
    with without("link", "symlink"), contextlib.nullcontext() if dist.get_rank() else warns:
        copies = left_by_kills(folder, lambda: save_safetensors(model, folder))
    assert contents(folder) == new
    for copy in copies:
        found = contents(copy)
        assert found.items() <= old.items() or found.items() <= new.items()
        if found not in (old, new):
            assert failure_of(lambda: load_safetensors(model, copy, strict=False))  # noqa: B023
        with file_size_limit(10):
            assert failure_of(lambda: save_safetensors(model, copy))  # noqa: B023
        assert contents(copy) in (old, new)


@pytest.mark.parametrize("fault", [fill_disk, press_ctrl_c])
@pytest.mark.parametrize("before, after", [(2, 2), (2, 1)])
@on_ranks()
def test_a_fault_at_each_step(fault, before, after, tmp_path):
    folder, model = tmp_path / "export", sharded(after, NEW)
    old, new = exported(tmp_path / "old", before, OLD), exported(tmp_path / "new", after, NEW)
    steps, outcomes = [], set()
    with before_each_step(copy_folder(tmp_path / "old", folder), lambda *_: steps.append(1)):
        save_safetensors(model, folder)
    for step in range(from_first_rank(len(steps))):
        with at_step(copy_folder(tmp_path / "old", folder), step, fault):
            error = failure_of(lambda: save_safetensors(model, folder))
        assert contents(folder) in ([old, new] if error else [new])
        outcomes.add((error is not None, contents(folder) == new))
        if error:  # Only a failure to delete the emptied subfolder goes unreported.
            assert fault is press_ctrl_c or "No space left" in str(error)
            assert_tidy(folder)
    assert outcomes >= {(True, False), (True, True)}


@on_ranks()
def test_files_are_on_disk_before_readers_see_them(tmp_path):
    old, synced, seen = exported(tmp_path, 2, OLD), set(), []

    def check(event, path):
        if event == "fsync":
            synced.add(os.fstat(path).st_ino)
        parts = sorted(tmp_path.glob("model-*"))
        if not seen and parts[0].read_bytes() != old[parts[0].name]:
            seen.append({each.stat().st_ino for each in [*parts, tmp_path]} <= synced)

    with before_each_step(tmp_path, check):
        save_safetensors(sharded(2, NEW), tmp_path)
    assert from_first_rank(seen) == [True]


@on_ranks()
def test_the_folder_stays_the_same_and_links_are_not_written_through(tmp_path):
    cached, folder = exported(tmp_path / "cache", 2, OLD), tmp_path / "export"
    if dist.get_rank() == 0:
        folder.mkdir()
        (tmp_path / "link").symlink_to("export")
        for path in (tmp_path / "cache").glob("model*"):
            (folder / path.name).symlink_to(f"../cache/{path.name}")
    dist.barrier()
    os.chdir(folder)
    model = sharded(2, NEW)
    for copy in left_by_kills(folder, lambda: save_safetensors(model, ".")):
        assert contents(copy).items() <= cached.items() or contents(copy) == contents(folder)
    assert_loads(".", 2, NEW)
    save_safetensors(sharded(3, NEW), tmp_path / "link")
    assert_loads(".", 3, NEW)
    assert (tmp_path / "link").is_symlink() and contents(tmp_path / "cache") == cached
    os.chdir(tmp_path.parent)


def die_in_save(folder, victim):
    exported(folder, 2, OLD)
    model = sharded(2, NEW)

    def kill_in_the_switch(*_):
        if sum(path.is_symlink() for path in folder.iterdir()) == 2:
            kill()

    gather, gathered = _safetensors.save._gather, []

    def kill_after_the_first_file(tensor):
        if gathered and dist.get_rank() == 1:
            kill()
        gathered.append(tensor)
        return gather(tensor)

    with (
        mock.patch.object(_safetensors.save, "_gather", kill_after_the_first_file)
        if victim
        else before_each_step(folder, kill_in_the_switch)
    ):
        save_safetensors(model, folder)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_real_kill(victim, tmp_path):
    outcomes = RankPool(2).run_each(die_in_save, tmp_path, victim)
    assert isinstance(outcomes[victim], RankDied) and isinstance(outcomes[1 - victim], Exception)
    assert (tmp_path / WORK).exists() == (victim == 0)
    ranks(2).run(assert_loads, tmp_path, 2, OLD)


@on_ranks()
def test_exports_of_the_first_release(tmp_path):
    """`mixed` was killed at its second rename, over `whole`."""
    whole, mixed = tmp_path / "whole", tmp_path / "mixed"
    if dist.get_rank() == 0:
        with tarfile.open(Path(__file__).with_name("data") / "exports-v1.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
    dist.barrier()
    assert_loads(whole, 2, OLD)
    with pytest.raises(ValueError, match=r"cut short.*rename each .partial file"):
        assert_loads(mixed, 2, OLD)

    cured = copy_folder(mixed, tmp_path / "cured")
    for path in list(cured.glob("*.partial")) if dist.get_rank() == 0 else ():
        path.replace(path.with_suffix(""))
    dist.barrier()
    assert_loads(cured, 2, NEW)
    save_safetensors(sharded(2, NEW), mixed)
    assert contents(mixed) == contents(cured)
