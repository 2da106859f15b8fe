"""Compiling MORI's kernels ahead of its start, so that its compile lock cannot hang a job.

MORI's lock is a bare file. A process that is killed while it compiles leaves the file behind, and
every later start waits for it for ever. MORI takes no lock for a kernel that is in its cache.
"""

import contextlib
import fcntl
import time
import types
from collections.abc import Iterator
from pathlib import Path

from mfsdp_comm import CommunicationError

from mfsdp_comm_mori import _machine

# What `shmem_init_attr` and the gathers' constructors compile, and from which of MORI's folders.
KERNELS = {"shmem_kernels": "src/ops/kernels", "ccl_kernels": "src/collective/kernels"}
_STALE_AFTER_SECONDS = 60.0
_POLL_SECONDS = 0.1


def compile_kernels() -> None:
    """Quick once they are in the cache. Processes that share it take turns."""
    jit = _machine.jit()
    theirs, jit.FileBaton = jit.FileBaton, _baton
    try:
        for name, folder in KERNELS.items():
            jit.compile_genco(name, source_dir=folder)
    finally:
        jit.FileBaton = theirs


@contextlib.contextmanager
def _baton(lock_path: Path, wait_for: str) -> Iterator[types.SimpleNamespace]:
    """Takes the place of MORI's lock. The kernel releases this one when its holder dies."""
    _wait_for_other_program(Path(lock_path), Path(wait_for))
    with open(f"{lock_path}.flock", "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            raise CommunicationError(
                f"Cannot lock {file.name} ({error}). Set MORI_JIT_CACHE_DIR to a local folder."
            ) from error
        yield types.SimpleNamespace(skipped=False)  # MORI looks in its cache again.


def _wait_for_other_program(lock: Path, kernel: Path) -> None:
    """MORI's lock names no owner, so only its age tells whether one is still compiling."""
    started = time.time()  # A file server's clock may be ahead of ours.
    with contextlib.suppress(FileNotFoundError):
        while not kernel.is_file():
            age = time.time() - min(lock.stat().st_mtime, started)
            if age > _STALE_AFTER_SECONDS:
                raise CommunicationError(
                    f"MORI's compile lock {lock} is {age:.0f} s old, and MORI would wait for it "
                    "for ever. Unless another program is still compiling, delete that file."
                )
            time.sleep(_POLL_SECONDS)
