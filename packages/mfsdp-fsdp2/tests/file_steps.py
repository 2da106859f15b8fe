"""Stops a save before each change that it makes to the file system."""

import contextlib
import errno
import functools
import itertools
import os
import resource
import shutil
import signal
import sys
from unittest import mock

import torch.distributed as dist

WORK = "_unfinished_save"
_CHANGES = {"os.mkdir", "os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir"}
_listeners = []


def _audit(event, arguments):
    if _listeners and (event in _CHANGES or (event == "open" and arguments[2] & os.O_CREAT)):
        _listeners[-1](event, arguments[0])


@functools.cache
def _install():
    sys.addaudithook(_audit)  # for good: Python cannot remove it


@contextlib.contextmanager
def before_each_step(root, action, rank=0):
    """On `rank`, calls `action(event, path)` before each change within `root`, and each fsync."""
    is_acting, fsync = False, os.fsync

    def listen(event, path):
        nonlocal is_acting
        # Relative names are those of rmtree's steps, and of links' destinations.
        is_ours = not os.path.isabs(str(path)) or str(path).startswith(str(root))
        if is_ours and not is_acting and dist.get_rank() == rank:
            is_acting = True
            try:
                action(event, path)
            finally:
                is_acting = False

    def listening_fsync(descriptor):
        listen("fsync", descriptor)
        fsync(descriptor)

    _install()
    _listeners.append(listen)
    try:
        with mock.patch("os.fsync", listening_fsync):
            yield
    finally:
        _listeners.pop()


def at_step(root, number, action, rank=0):
    steps = itertools.count()
    return before_each_step(root, lambda *_: next(steps) == number and action(), rank)


def from_first_rank(value):
    values = [value]
    dist.broadcast_object_list(values)
    return values[0]


def copy_folder(source, target):
    if dist.get_rank() == 0:
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(source, target, symlinks=True)
    dist.barrier()
    return target


def left_by_kills(folder, save):
    """Copies of `folder` as a kill at each step of `save` would leave it, without repeats."""
    copies = {}

    def copy(*_):
        state = frozenset(
            (path, path.is_symlink() and path.readlink(), path.lstat().st_size)
            for path in folder.rglob("*")
        )
        if state not in copies:
            target = folder.with_name(f"{folder.name}-killed-{len(copies)}")
            copies[state] = shutil.copytree(folder, target, symlinks=True)

    with before_each_step(folder, copy):
        save()
    return from_first_rank(list(copies.values()))


def contents(folder):
    """What readers find in `folder`, on the first rank."""
    paths = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return from_first_rank(
        {name: path.read_bytes() for name, path in paths.items() if WORK not in name}
    )


def listing(folder):
    """The names in `folder`, and which are links."""
    paths = (path for path in folder.rglob("*") if WORK not in path.parts)
    return frozenset((path.relative_to(folder), path.is_symlink()) for path in paths)


def assert_tidy(folder):
    dist.barrier()
    assert not [path for path in folder.rglob("*") if path.is_symlink() or path.name == WORK]
    dist.barrier()


def failure_of(save):
    """The error that `save` raised, which it must on all ranks or none."""
    error = None
    try:
        save()
    except BaseException as caught:  # DCP's are not Exceptions
        error = caught
    failed = [None] * dist.get_world_size()
    dist.all_gather_object(failed, error is not None)
    assert len(set(failed)) == 1, (failed, error)
    return error


def fill_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def press_ctrl_c():
    raise KeyboardInterrupt


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def file_size_limit(size, rank=0):
    """A real failure of a write, also within safetensors and torch. Python ignores its signal."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
