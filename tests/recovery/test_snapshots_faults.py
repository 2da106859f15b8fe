"""Lost hosts, kills, damaged files, full folders and folders of other timelines."""

import contextlib
import itertools
import os
import pickle
import re
import resource
import shutil
import signal
import stat
import subprocess
import sys
import tarfile
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from mfsdp_comm.testing import RankPool, ranks
from mfsdp_reshard import ReshardError, SnapshotError
from mfsdp_reshard._snapshots import peers, values, writer
from snapshot_jobs import check, files, lose, open_on, resume, save

FIXTURE = Path(__file__).parent / "data" / "snapshots-v1.tar.xz"


def _state(step, scale=1):
    """Each rank's is its own, and tells its step."""
    own = torch.arange(3000.0) + 10 * step + dist.get_rank()
    return {"own": scale * own, "step": scale * step}


def _save_steps(root, nodes, steps, restores=False, **options):
    snapshots = open_on(root, nodes, **options)
    if restores:
        with contextlib.suppress(SnapshotError):
            snapshots.restore(_state(0))
    for step in steps:
        snapshots.save(step, _state(step))
    snapshots.wait()


def _restore(root, nodes, **options):
    """The step, whose values it checks, or the error, after which nothing may have changed."""
    state = _state(0, scale=0)
    try:
        outcome = step = open_on(root, nodes, **options).restore(state)
    except SnapshotError as error:
        outcome, step = str(error), None
    torch.testing.assert_close(state, _state(0, scale=0) if step is None else _state(step))
    return outcome


def save_steps(root, nodes, steps, **options):
    ranks(len(nodes)).run(_save_steps, root, nodes, steps, **options)


def restore(root, nodes, **options):
    outcomes = ranks(len(nodes)).run(_restore, root, nodes, **options)
    # An error may name each rank's own folder.
    assert len({re.sub(rf"{re.escape(str(root))}/\w+", "", str(each)) for each in outcomes}) == 1
    return outcomes[0]


def steps_held(root):
    return len({path.name.split("-")[0] for path in files(root)})


@pytest.mark.parametrize("nodes, copies", [("aaab", 2), ("abab", 2), ("abcd", 2), ("abbc", 3)])
def test_any_nodes_but_as_many_as_there_are_copies_may_be_lost(tmp_path, nodes, copies):
    save_steps(tmp_path / "saved", nodes, [1, 2, 3, 4], copies=copies)
    assert steps_held(tmp_path) == 2
    assert len(files(tmp_path, "*.part")) == 2 * (4 * copies + max(4, copies))
    for lost in map("".join, itertools.combinations(sorted(set(nodes)), copies - 1)):
        lose(shutil.copytree(tmp_path / "saved", tmp_path / lost), lost)
        assert restore(tmp_path / lost, nodes[::-1]) == 4


def test_losing_more_names_what_is_missing(tmp_path):
    save_steps(tmp_path, "abc", [1, 2])
    lose(tmp_path, "ab")
    before = files(tmp_path)
    error = restore(tmp_path, "cde")
    assert "Step 2 lacks state of rank 0 (of 3), which ran on a." in error
    assert files(tmp_path) == before


def test_a_second_host_may_fail_just_after_restore(tmp_path):
    ranks(3).run(save, tmp_path, "abc")
    for lost, nodes in [("a", "bc"), ("b", "cd"), ("c", "de")]:
        lose(tmp_path, lost)
        check(ranks(2).run(resume, tmp_path, nodes), 2)


def test_too_few_nodes_are_said_once(tmp_path):
    (said,), silent = ranks(2).run(save, tmp_path, "aa", 3)
    assert "one node, so snapshots keep one copy, not 2" in said and not silent
    assert len(files(tmp_path, "*.part")) == 2 * 2 * 3  # Steps, ranks and kinds of part.
    assert not any(ranks(2).run(save, tmp_path, "aa", copies=1))
    check(ranks(3).run(resume, tmp_path, "aaa"), 2)


def test_nodes_may_share_a_folder(tmp_path):
    ranks(3).run(save, tmp_path, "abc", shared=True)
    check(ranks(2).run(resume, tmp_path, "de", saves=True, shared=True), 2)
    check(ranks(4).run(resume, tmp_path, "aabb", 7, saves=True, shared=True), 4, until=7)
    assert steps_held(tmp_path) == 2


def _copies_made(root, nodes, layout):
    plans, plan = [], peers.Nodes.missing_copies

    def watched(*args):
        plans.append(plan(*args))
        return plans[-1]

    with mock.patch.object(peers.Nodes, "missing_copies", watched):
        save(root, nodes, 3, layout)
    return [len(each) for each in plans]


@pytest.mark.parametrize("layout", ["hsdp", "stock-hsdp"])
@pytest.mark.parametrize("nodes, copies", [("aabb", 0), ("abab", 2)])
def test_replicas_on_other_nodes_need_no_traffic(tmp_path, layout, nodes, copies):
    assert ranks(4).run(_copies_made, tmp_path, nodes, layout)[0] == [copies] * 3
    lose(tmp_path, "a")
    check(ranks(2).run(resume, tmp_path, "bb"), 2 + 1)


def _copy_before_each_change(root, nodes, action, *args):
    """Keeps what a kill of this rank would leave in its folder, at each change to the folder."""
    folder, count = root / nodes[dist.get_rank()], itertools.count()

    def before(change):
        def changed(*args, **kwargs):
            # The others' folders are copied in the state that they have at this moment.
            moment = root.parent / "moments" / f"{dist.get_rank()}-{next(count):03}"
            with open(root.parent / "lock", "w") as lock:
                os.lockf(lock.fileno(), os.F_LOCK, 0)
                shutil.copytree(root, moment, ignore=shutil.ignore_patterns("*.partial"))
                return change(*args, **kwargs)

        return changed

    assert folder.parent == root
    with contextlib.ExitStack() as stack:
        for owner, name in [(Path, "replace"), (Path, "unlink"), (Path, "mkdir"), (os, "rmdir")]:
            stack.enter_context(mock.patch.object(owner, name, before(getattr(owner, name))))
        action(root, nodes, *args)


def _distinct_moments(tmp_path):
    moments = sorted((tmp_path / "moments").iterdir())
    return {tuple(p.relative_to(each) for p in files(each)): each for each in moments}.values()


def _restore_each(moments, nodes):
    return {_restore(moment, nodes) for moment in moments}


def test_every_moment_of_restore_and_save_leaves_a_whole_step(tmp_path):
    root = tmp_path / "live"
    save_steps(root, "ab", [1, 2])
    lose(root, "a")
    ranks(2).run(_copy_before_each_change, root, "bc", _save_steps, [3, 4, 5], True)
    moments = list(_distinct_moments(tmp_path))
    assert max(map(steps_held, moments)) == 2
    # From the first new step on, either node may be lost as well.
    later = [each for each in moments if len({p.parent.name for p in files(each, "*.record")}) > 1]
    halves = []
    for moment, lost in zip(later, itertools.cycle("bc")):
        halves.append(shutil.copytree(moment, f"{moment}-{lost}"))
        lose(halves[-1], lost)
    assert ranks(2).run(_restore_each, moments, "cb", timeout=120)[0] == {2, 3, 4, 5}
    assert ranks(2).run(_restore_each, halves, "cb", timeout=120)[0] <= {2, 3, 4} and halves


def _killed(root, owner, name):
    snapshots = open_on(root, "ab")
    snapshots.save(1, _state(1))
    snapshots.wait()
    if dist.get_rank() == 0:
        setattr(owner, name, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    snapshots.save(2, _state(2))
    snapshots.wait()


@pytest.mark.parametrize(
    "owner, name", [(writer.Staging, "start"), (writer.Writer, "_drop_spares")]
)
def test_a_killed_peer_is_an_error_and_not_a_hang(tmp_path, owner, name):
    _, survivor = RankPool(2).run_each(_killed, tmp_path, owner, name)
    assert isinstance(survivor, ReshardError)
    lose(tmp_path, "a")
    assert restore(tmp_path, "bc") == 1


def _flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("kind", ["part", "record"])
@pytest.mark.parametrize(
    "damage", [_flip, lambda path: os.truncate(path, 100), lambda path: os.truncate(path, 0)]
)
def test_a_damaged_file_gives_way_to_its_twin(tmp_path, kind, damage):
    ranks(2).run(save, tmp_path, "ab")
    for path in files(tmp_path / "a", f"*.{kind}"):
        damage(path)
    warning = check(ranks(2).run(resume, tmp_path, "ab"), 2)
    assert f"Corrupt or truncated: {tmp_path}/a/" in warning


def test_without_a_sound_twin_the_step_before_is_used_or_none(tmp_path):
    ranks(2).run(save, tmp_path / "one", "ab")
    newest = max(path.name for path in files(tmp_path)).split("-")[0]
    for path in files(tmp_path, f"{newest}-*.part"):
        _flip(path)
    assert "Step 1 is used" in check(ranks(2).run(resume, tmp_path / "one", "ab"), 1)
    for kind in ("part", "record"):
        save_steps(tmp_path / kind, "ab", [1, 2])
        for path in files(tmp_path / kind, f"*.{kind}"):
            _flip(path)
        assert "Corrupt or truncated" in restore(tmp_path / kind, "ab")


def _files_cut_under_a_job(root):
    snapshots = open_on(root, "ab")
    for step in range(6):
        snapshots.save(step, _state(step))
        snapshots.wait()
        if step == 2 and dist.get_rank() == 0:
            lose(root, "a")
            for path in files(root):
                os.truncate(path, 0)
        dist.barrier()


def test_a_running_job_replaces_files_that_were_cut_or_deleted(tmp_path):
    ranks(2).run(_files_cut_under_a_job, tmp_path)
    lose(tmp_path, "b")
    assert restore(tmp_path, "ac") == 5


def test_a_timeline_that_was_left_does_not_come_back(tmp_path):
    save_steps(tmp_path, "ab", [8, 9])
    # Without b, the job falls back on an older checkpoint. Then b returns.
    save_steps(tmp_path, "ac", [3], restores=True)
    shutil.copytree(tmp_path / "b", tmp_path / "b2")
    assert restore(tmp_path, "bc") == 3
    save_steps(tmp_path, "ac", [7, 5], restores=True, copies=1)
    lose(tmp_path, "c")
    assert "Step 5 lacks" in restore(tmp_path, ["a", "b2"], copies=1)
    assert "Step 7" not in restore(tmp_path, ["a", "b2"], copies=1)


def test_another_jobs_folder_does_not_mix_in(tmp_path):
    save_steps(tmp_path, "xyy", [50])
    save_steps(tmp_path, "abc", [1])
    save_steps(tmp_path, "vww", [60])
    for nodes in ("axd", "abv"):
        assert "2 different jobs" in restore(tmp_path, nodes)
    assert restore(tmp_path, "xab") == 1


def _woken(root):
    """The first run is paused within a save, and wakes when another has taken over."""
    old, wake, checksum = open_on(root, "ab"), threading.Event(), writer.checksum
    old.save(1, _state(1))
    old.wait()

    def paused_checksum(data):
        assert threading.current_thread().name != "mfsdp-snapshots" or wake.wait(30)
        return checksum(data)

    with mock.patch.object(writer, "checksum", paused_checksum):
        old.save(2, _state(2))
        # Under another name, so that this process does not wait for its own paused save.
        assert _restore(root / ".." / root.name, "ab") == 1
        before = files(root)
        wake.set()
        for call in (old.wait, lambda: old.save(3, _state(3)), old.remove):
            with pytest.raises(SnapshotError, match="A newer run has taken over"):
                call()
    assert files(root) == before


def test_a_paused_run_that_wakes_cannot_write(tmp_path):
    ranks(2).run(_woken, tmp_path)
    assert restore(tmp_path, "ab") == 1


def _no_room(root, lengths, in_background):
    """Rank 1 may make no file above 1 MiB."""
    snapshots, limits = open_on(root, "ab"), resource.getrlimit(resource.RLIMIT_FSIZE)
    snapshots.save(1, _state(1))
    snapshots.wait()
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        large = {"own": torch.zeros(lengths[dist.get_rank()])}
        if in_background:
            snapshots.save(2, large)
        expected = "step 2 failed in the background.*" * in_background + f"rank 1: {root}/b is full"
        with pytest.raises(SnapshotError, match=f"(?s){expected}"):
            snapshots.save(3, large)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    shutil.copytree(root / "ab"[dist.get_rank()], root / "then" / "ab"[dist.get_rank()])
    snapshots.save(4, _state(4))
    snapshots.wait()


@pytest.mark.parametrize("lengths, in_background", [([1, 1 << 20], False), ([1 << 20, 1], True)])
def test_no_room_is_raised_on_all_ranks_and_keeps_the_step(tmp_path, lengths, in_background):
    ranks(2).run(_no_room, tmp_path, lengths, in_background)
    assert restore(tmp_path / "then", "ab") == 1
    assert restore(tmp_path, "ab") == 4


def _broken_connection(root):
    snapshots = open_on(root, "abc")
    snapshots.save(1, _state(1))
    snapshots.wait()
    cut = mock.patch.object(peers.Nodes, "missing_copies", side_effect=OSError("cable cut"))
    with cut if dist.get_rank() == 2 else contextlib.nullcontext():
        snapshots.save(2, _state(2))
        with pytest.raises(SnapshotError, match=r"rank 2: The snapshot of step 2 .* cable cut"):
            snapshots.wait()
    snapshots.save(3, _state(3))
    snapshots.wait()


def test_saves_go_on_after_a_broken_connection(tmp_path):
    ranks(3).run(_broken_connection, tmp_path)
    assert restore(tmp_path, "abc") == 3


def _unheard_vote(root):
    """Rank 2 never hears that step 2 is whole. The next save fails once it has taken its files."""
    snapshots, vote = open_on(root, "abc"), peers.Peers.vote

    def deaf_vote(self, action):
        vote(self, action)
        if action.__name__ == "commit" and self.rank == 2:
            raise OSError("cable cut")

    snapshots.save(1, _state(1))
    snapshots.wait()
    with mock.patch.object(peers.Peers, "vote", deaf_vote):
        snapshots.save(2, _state(2))
        with pytest.raises(SnapshotError, match="cable cut"):
            snapshots.save(3, _state(3))
    with pytest.raises(SnapshotError, match="disagree on the step"):
        snapshots.save(4 + dist.get_rank(), _state(4))


def test_ranks_keep_the_same_step_when_only_some_hear_the_last_vote(tmp_path):
    ranks(3).run(_unheard_vote, tmp_path)
    lose(tmp_path, "a")
    assert restore(tmp_path, "dbc") == 2


def _failed_at_exit(root):
    snapshots = open_on(root, "ab")
    with mock.patch.object(writer, "checksum", side_effect=OSError("bad memory")):
        snapshots.save(1, _state(1))
        with pytest.warns(UserWarning, match="(?s)step 1 failed in the background.*bad memory"):
            peers._finish_all()
    with pytest.raises(SnapshotError, match="bad memory"):
        snapshots.wait()


def test_a_failure_that_no_call_has_raised_is_told_at_exit(tmp_path):
    ranks(2).run(_failed_at_exit, tmp_path)


_PROGRAM = """
import sys, torch, torch.distributed as dist, mfsdp_reshard
rank, size, store, folder = int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]
dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
snapshots = mfsdp_reshard.Snapshots(folder)
"""


def test_a_full_tmpfs_is_an_error_and_not_a_signal(tmp_path):
    program = f"""{_PROGRAM}
snapshots.save(1, state := dict(x=torch.ones(150_000)))
try:
    snapshots.save(2, dict(x=torch.zeros(150_000)))
except mfsdp_reshard.SnapshotError as error:
    print(error)
print(snapshots.restore(state), state["x"].sum().item())
"""
    mount = f'mount -t tmpfs -o size=1m tmpfs {tmp_path} && exec "$@"'
    isolated = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.call([*isolated, "true"]):
        pytest.skip("Needs user namespaces.")
    command = [sys.executable, "-c", program, "0", "1", tmp_path / "store", tmp_path / "job"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output([*isolated, *command], env=environment, text=True, timeout=90)
    assert "job is full" in output and output.endswith("1 150000.0\n")


def test_exit_finishes_a_save_but_does_not_wait_for_a_stuck_peer(tmp_path):
    program = f"""{_PROGRAM}
import os, time
from mfsdp_reshard._snapshots import peers, writer
checksum, peers._SECONDS_AT_EXIT = writer.checksum, 5
writer.checksum = lambda data: time.sleep(0.2) or checksum(data)
snapshots.save(1, dict(own=torch.arange(3000.0) + 10 + rank, step=1))
other = mfsdp_reshard.Snapshots(folder + "-stuck")
if rank:
    writer.Writer.start = lambda *_: sys.stdin.read()
other.save(1, dict(x=1))
"""
    with contextlib.ExitStack() as stack:
        processes = []
        for rank, node in enumerate("ab"):
            arguments = [str(rank), "2", tmp_path / "store", tmp_path / node]
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MFSDP_NODE": node}
            command = [sys.executable, "-c", program, *arguments]
            processes.append(subprocess.Popen(command, env=environment, stdin=subprocess.PIPE))
            stack.callback(processes[-1].kill)
        for process in processes:
            process.communicate(timeout=90)
            assert process.returncode == 0
    lose(tmp_path, "b")
    assert restore(tmp_path, "ab") == 1


def _remove(root):
    snapshots = open_on(root, "aab")
    snapshots.save(2, _state(2))
    snapshots.remove()


def test_files_are_private_and_one_call_removes_them(tmp_path):
    save_steps(tmp_path, "aab", [1])
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}
    (tmp_path / "b" / "notes").write_text("not ours")
    ranks(3).run(_remove, tmp_path)
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "b", tmp_path / "b" / "notes"]
    assert restore(tmp_path, "aab") is None


def _as_another_user(root):
    with mock.patch("os.geteuid", return_value=os.geteuid() + 1):
        return _restore(root, "ab")


def test_a_folder_that_others_control_is_refused(tmp_path):
    save_steps(tmp_path, "ab", [1])
    assert "belongs to another user" in ranks(2).run(_as_another_user, tmp_path)[0]
    (tmp_path / "b").chmod(0o770)
    assert f"rank 1: Other users may write in {tmp_path}/b" in restore(tmp_path, "ab")
    (tmp_path / "c").touch()
    assert "is a file" in restore(tmp_path, "ac")


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def _save_unchecked(root):
    with mock.patch.object(values, "decode"):
        snapshots = open_on(root, "ab")
        snapshots.save(1, {**_state(1), "step": Marker(root / "ran")})
    snapshots.wait()


def test_a_file_cannot_run_code(tmp_path):
    ranks(2).run(_save_unchecked, tmp_path)
    assert "add_safe_globals" in restore(tmp_path, "ab")
    assert not (tmp_path / "ran").exists()
    pickle.loads(pickle.dumps(Marker(tmp_path / "ran")))
    assert (tmp_path / "ran").exists()


def _unpack_fixture(root):
    """Folder b is what `save(root, "ab", 1)` leaves. Folder n has a step of NumPy values."""
    with tarfile.open(FIXTURE) as archive:
        archive.extractall(root, filter="data")
    for path in root.rglob("*"):
        path.chmod(0o700)


def _restore_numpy(root):
    state = {"array": None, "number": None}
    return open_on(root, "nn").restore(state), state


def test_format_1_keeps_its_numpy_values(tmp_path):
    _unpack_fixture(tmp_path)
    for step, state in ranks(2).run(_restore_numpy, tmp_path):
        assert (step, state["array"].tolist(), state["array"].dtype) == (7, [0, 1, 2], "uint32")
        assert (state["number"], state["number"].dtype) == (0.5, "float32")


def test_format_1_opens_and_a_newer_one_is_named(tmp_path):
    _unpack_fixture(tmp_path)
    check(ranks(3).run(resume, tmp_path, "bcd"), 1)
    (tmp_path / "c" / "snapshots-v2-1-0").mkdir()
    assert "format 2, but this mfsdp-reshard reads only up to 1" in restore(tmp_path, "bc")
