"""One node's folder: its names, its permissions, and files that are mapped into memory."""

import contextlib
import errno
import mmap
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch

from .votes import SnapshotError

VERSION = 1
# On Linux this spares a write a fault for each page. Reads are quicker without it.
_POPULATE = getattr(mmap, "MAP_POPULATE", 0)
_ANY_VERSION = re.compile(r"snapshots-v(\d+)-.*")
_RUN = re.compile(rf"snapshots-v{VERSION}-(\d+)-([0-9a-f]+)")
_FILE = re.compile(r"(\d+)-([0-9a-f]{32})-(\d+)\.(part|record)")


class Run(NamedTuple):
    generation: int
    job: str

    @property
    def name(self) -> str:
        return f"snapshots-v{VERSION}-{self.generation}-{self.job}"


class Save(NamedTuple):
    """One call of `save`. Later ones compare as greater."""

    generation: int
    job: str
    serial: int

    @property
    def run(self) -> Run:
        return Run(self.generation, self.job)


class Stored(NamedTuple):
    """A file that was whole when it got its name."""

    save: Save
    checksum: str
    writer: int
    kind: str

    @property
    def name(self) -> str:
        return f"{self.save.run.name}/{self.save.serial}-{self.checksum}-{self.writer}.{self.kind}"

    @classmethod
    def parse(cls, name: str) -> "Stored | None":
        folder, _, file = name.partition("/")
        if (run := _RUN.fullmatch(folder)) and (match := _FILE.fullmatch(file)):
            return cls(Save(int(run[1]), run[2], int(match[1])), match[2], int(match[3]), match[4])
        return None


class Folder:
    """Several ranks, even of several nodes, may use one folder at once."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def runs(self) -> list[Run]:
        """Also checks that the folder is safe to use."""
        try:
            _require_private(self.path)
            names = os.listdir(self.path)
        except FileNotFoundError:
            return []
        for name in names:
            if (match := _ANY_VERSION.fullmatch(name)) and int(match[1]) > VERSION:
                raise SnapshotError(
                    f"{self.path} holds snapshots of format {match[1]}, but this mfsdp-reshard "
                    f"reads only up to {VERSION}. Upgrade it, or use another folder."
                )
        return [Run(int(match[1]), match[2]) for match in map(_RUN.fullmatch, names) if match]

    def sizes(self) -> dict[str, int]:
        """The bytes of each `Stored` file, by its name."""
        sizes = {}
        for run in self.runs():
            for path in self._files(run):
                if Stored.parse(name := f"{run.name}/{path.name}"):
                    with contextlib.suppress(FileNotFoundError):
                        sizes[name] = path.stat().st_size
        return sizes

    def make(self, run: Run) -> Path:
        with self._explaining(mmap.PAGESIZE):
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            _require_private(self.path)
            (self.path / run.name).mkdir(0o700, exist_ok=True)
        return self.path / run.name

    def require_newest(self, run: Run) -> None:
        if any(other > run for other in self.runs()):
            raise SnapshotError(
                f"A newer run has taken over {self.path}, so this one may not write there. End "
                "this process if it is left over from before a restart. Otherwise give each job "
                "its own folder, and use only the Snapshots that was the last to open it."
            )

    def prune(self, before: Run | None, keep: Save | None = None) -> None:
        """Delete the runs older than `before`, or all of them, except for one step."""
        for run in self.runs():
            if keep is not None and run == keep.run:
                for path in self._files(run):
                    if not path.name.startswith(f"{keep.serial}-"):
                        path.unlink(missing_ok=True)
            elif before is None or run < before:
                for path in self._files(run):
                    path.unlink(missing_ok=True)
                # Another rank may be removing it too, or a paused one adding to it.
                shutil.rmtree(self.path / run.name, ignore_errors=True)

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def write(self, stored: Stored, content: bytes) -> Path:
        scratch, path = _scratch(self.make(stored.save.run)), self.path / stored.name
        try:
            with self._explaining(len(content)), open(_create(scratch), "wb") as file:
                file.write(content)
            return scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)

    def allocate(self, run: Run, nbytes: int) -> "Mapped":
        path = _scratch(self.make(run))
        try:
            with self._explaining(nbytes), open(_create(path), "wb") as file:
                _reserve(file, nbytes)
            return Mapped(path, _POPULATE)
        except BaseException:
            path.unlink(missing_ok=True)
            raise

    @contextlib.contextmanager
    def _explaining(self, nbytes: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise SnapshotError(f"Cannot write in {self.path}: {error}") from error
            raise SnapshotError(
                f"{self.path} is full: it has no room for {nbytes:,} more bytes. It must "
                "hold two steps of this node's state, times `copies`. Free or add space, or use "
                "another folder. The last whole step is kept."
            ) from error

    def _files(self, run: Run) -> list[Path]:
        try:
            _require_private(self.path / run.name)
            return list((self.path / run.name).iterdir())
        except FileNotFoundError:
            return []


class Mapped:
    """A file as a tensor of bytes. Renaming the file keeps the mapping, and so its page tables."""

    def __init__(self, path: Path, flags: int = 0) -> None:
        self.path = path
        with path.open("r+b") as file:
            memory = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_SHARED | flags)
        self.bytes = torch.frombuffer(memory, dtype=torch.uint8)
        self.header = b""
        """That of the part whose layout the file has, if this rank wrote it."""
        self.views: list[torch.Tensor] = []
        """Where that part's tensors lie."""

    def publish(self, stored: Stored) -> None:
        self.path = self.path.replace(self.path.parent.parent / stored.name)

    def withdraw(self) -> bool:
        """Take the file out of its step, to be overwritten. False if it was deleted or cut."""
        try:
            self.path = self.path.replace(_scratch(self.path.parent))
            if self.path.stat().st_size == len(self.bytes):
                return True
        except FileNotFoundError:
            pass
        self.delete()
        return False

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)


def _scratch(folder: Path) -> Path:
    return folder / f"{secrets.token_hex(8)}.partial"


def _create(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)


def _reserve(file: BinaryIO, nbytes: int) -> None:
    """Without this, a full tmpfs would show as a SIGBUS in the middle of a copy."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, nbytes)
    else:  # macOS
        for start in range(0, nbytes, 1 << 20):
            file.write(bytes(min(1 << 20, nbytes - start)))


def _require_private(path: Path) -> None:
    status = path.stat()
    if not stat.S_ISDIR(status.st_mode):
        raise SnapshotError(f"{path} is a file. Snapshots need a folder.")
    if status.st_uid != os.geteuid() or path.lstat().st_uid not in (0, os.geteuid()):
        raise SnapshotError(f"{path} belongs to another user. Use a folder of your own.")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise SnapshotError(
            f"Other users may write in {path}, and could replace a snapshot. Name a new folder, "
            "which will be made private, or run chmod 700 on this one."
        )
