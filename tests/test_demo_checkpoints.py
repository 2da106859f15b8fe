"""The demo's checkpoints under kills, full disks and damage. What resumes is one whole step."""

import errno
import functools
import itertools
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from demo import checkpoint
from demo.options import InputError
from mfsdp_comm.testing import RankDied, RankPool, ranks
from mfsdp_fsdp2 import fully_shard

# Each holds `save(folder, 2)`. Commit 5bf42e3 wrote the first, without checksums.
FIXTURES = [Path(__file__).parent / "data" / f"demo-v{version}" for version in (1, 2)]
IDENTITY = {"--seed": 0}
each_version = pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)


def state_at(step, shard=fully_shard):
    """Every weight and momentum tells the step."""
    model = torch.nn.Linear(16, 8, bias=False)
    with torch.no_grad():
        model.weight.copy_(torch.arange(128).view(8, 16) + 1000 * step)
    shard(model)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    optimizer.state[model.weight]["momentum_buffer"] = -model.weight.detach()
    return model, optimizer


def save(folder, step):
    checkpoint.save(folder, step, *state_at(step), IDENTITY)


def resumed_step(folder):
    """The step that a resume takes, once its values are seen to be that step's."""
    step = checkpoint.find(folder, IDENTITY).step
    (model, optimizer), (expected, _) = (state_at(n, shard=lambda _: None) for n in (0, step))
    with pytest.warns(UserWarning, match="single process"):
        checkpoint.load(folder, step, model, optimizer)
    assert torch.equal(model.weight, expected.weight)
    assert torch.equal(optimizer.state[model.weight]["momentum_buffer"], -expected.weight)
    return step


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def save_with_fault(folder, victim, moment, fault):
    """Strike before the victim's `moment`th change to the disk. Returns how the save ended."""
    calls = itertools.count()

    def faulty(original, *args, **kwargs):
        if next(calls) == moment:
            fault()
        return original(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == victim:
            targets = [
                (os, "fsync"),
                (os, "rename"),
                (os, "replace"),
                (os, "rmdir"),
                (torch, "save"),
            ]
            for owner, name in targets:
                patch.setattr(owner, name, functools.partial(faulty, getattr(owner, name)))
        try:
            save(folder, 4)
        except InputError as error:
            return str(error)
    return "saved"


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("fault", [die, fill_disk])
def test_a_fault_at_each_stage_leaves_the_old_step_or_the_new(tmp_path, fault, victim):
    steps = []
    with RankPool(2, group_timeout=20) as pool:
        run = pool.run_each if fault is die else pool.run
        for moment in itertools.count():
            folder = shutil.copytree(FIXTURES[0], tmp_path / str(moment))
            outcomes = run(save_with_fault, folder, victim, moment, fault)
            steps.append(resumed_step(folder))
            if outcomes == ["saved"] * 2:
                break
            if fault is die:
                assert isinstance(outcomes[victim], RankDied)
            else:
                assert all("No space left on device" in each for each in outcomes)
                assert not (folder / "step-4.partial").exists()
        for folder in tmp_path.iterdir():
            pool.run(save, folder, 5)
            assert {path.name for path in folder.iterdir()} == {"latest.json", "step-5"}
            assert resumed_step(folder) == 5
    assert steps == sorted(steps) and set(steps) == {2, 4}


def save_with_little_room(folder):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]) if dist.get_rank() else before)
    try:
        with pytest.raises(InputError, match=r"Saving step 4 .* failed .* Make room"):
            save(folder, 4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_write_that_the_system_cuts_short_fails_on_all_ranks(tmp_path):
    folder = shutil.copytree(FIXTURES[1], tmp_path / "state")
    ranks(2).run(save_with_little_room, folder)
    assert resumed_step(folder) == 2


def flip_a_weight(path):
    content = path.read_bytes()
    weight = torch.tensor([2127.0]).numpy().tobytes()
    path.write_bytes(content.replace(weight, bytes(4)))


DAMAGE = {
    "changed": ("__1_0.distcp", flip_a_weight, "__1_0.distcp has changed"),
    "truncated": ("__0_0.distcp", lambda path: os.truncate(path, 900), "__0_0.distcp (has|is cut)"),
    "missing": ("__1_0.distcp", Path.unlink, "No such file.*__1_0.distcp"),
    "empty metadata": (".metadata", lambda path: os.truncate(path, 0), ""),
    "cut metadata": (".metadata", lambda path: os.truncate(path, 300), ""),
}


@each_version
@pytest.mark.parametrize("name, damage, cause", DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named(tmp_path, fixture, name, damage, cause):
    folder = shutil.copytree(fixture, tmp_path / "state")
    assert resumed_step(folder) == 2
    damage(folder / "step-2" / name)
    with pytest.raises(InputError, match=rf"is damaged \(step-2: .*{cause}"):
        checkpoint.find(folder, IDENTITY)


def test_a_resume_says_what_it_passes_over_and_a_save_keeps_other_folders(tmp_path):
    ranks(2).run(save, tmp_path, 4)
    shutil.copytree(FIXTURES[1] / "step-2", tmp_path / "step-2")
    assert resumed_step(tmp_path) == 4
    os.truncate(tmp_path / "step-4" / "__0_0.distcp", 10)
    (tmp_path / "step-6.partial").mkdir()
    (tmp_path / "step-1").mkdir()

    damaged, unfinished = checkpoint.find(tmp_path, IDENTITY).notes
    assert "step-4: __0_0.distcp has 10 bytes" in damaged and "step-6.partial" in unfinished
    assert resumed_step(tmp_path) == 2
    ranks(2).run(save, tmp_path, 4)
    assert resumed_step(tmp_path) == 4
    assert {path.name for path in tmp_path.iterdir()} == {"latest.json", "step-1", "step-4"}


def test_a_damaged_latest_record_never_starts_the_run_afresh(tmp_path):
    old, new = (shutil.copytree(each, tmp_path / each.name) for each in FIXTURES)
    for folder in (old, new):
        (folder / "latest.json").write_text("[" * 100_000)

    assert resumed_step(new) == 2
    with pytest.raises(InputError, match=r"is damaged \(latest\.json"):
        checkpoint.find(old, IDENTITY)
