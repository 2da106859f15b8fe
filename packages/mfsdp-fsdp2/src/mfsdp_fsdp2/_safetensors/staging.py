"""Replaces several files of a folder at once, so that no crash leaves a mix of old and new.

The folder itself cannot be swapped: it may be a mount point, or hold other files. So a save works
in a subfolder, where `new` has the new files and `old` has hard links to those that they replace:

1. Each name in the folder becomes a symbolic link through `current`, which points at `old`.
2. One rename points `current` at `new`. From here on, every reader sees the new files.
3. Each file is renamed over its link, and the subfolder is removed.

Step 3 works from any point, for either side. So it is also the clean-up after an error or a kill.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import uuid
import warnings
from collections.abc import Iterable
from pathlib import Path

from .file_names import holds_weights, superseded

# Trainer does not upload names that start with an underscore.
_WORK = "_unfinished_save"
# transformers looks for this name in the folder's listing, so a link to nothing would mislead it.
_ADAPTER_CONFIG = Path("adapter_config.json")
_UNSUPPORTED = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)


class Staging:
    """A save into `folder`. One rank calls `begin`, and `commit` once `path` holds the files.

    Leaving the `with` block without a commit discards them.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = Path(os.path.realpath(folder))
        self._work = self._folder / _WORK
        self._old, self._current = self._work / "old", self._work / "current"
        self.path = self._work / "new"
        self._has_begun = False

    def __enter__(self) -> Staging:
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_begun:
            with contextlib.suppress(OSError):  # It would hide the cause. The next save retries.
                self.settle()

    def begin(self) -> None:
        missing = [each for each in (self._folder, *self._folder.parents) if not each.exists()]
        self._folder.mkdir(parents=True, exist_ok=True)
        _sync_folders(each.parent for each in missing)
        self.settle()
        self._has_begun = True
        self.path.mkdir(parents=True)

    def commit(self, obsolete: Iterable[Path] = ()) -> None:
        """Put the new files in place, and remove earlier weights and the names in `obsolete`."""
        written = _files_in(self.path)
        names = sorted({*written, *superseded(self._folder, written), *obsolete})
        for name in written:
            _sync(self.path / name)
        _sync_folders(_parents(self.path, written))
        tops = {name.parts[0] for name in names}
        if len(tops) == 1 and not (self._folder / (top := tops.pop())).is_dir():
            (self.path / top).replace(self._folder / top)  # one file, or a new subfolder
            _sync_folders([self._folder])
        else:
            self._switch(names)
        self.settle()
        self._has_begun = False

    def settle(self) -> None:
        """Make plain files of the side that readers see, and remove the rest of the save."""
        if not self._work.exists():
            return
        is_committed = self._current.exists() and self._current.resolve() != self._old
        side = self.path if is_committed else self._old
        names = {*_files_in(self.path), *_files_in(self._old)}
        for name in reversed(_weights_first(names)):
            target = self._folder / name
            is_linked = target.is_symlink() and target.readlink() == self._link_for(name)
            if os.path.lexists(side / name) and (is_linked or not os.path.lexists(target)):
                target.parent.mkdir(parents=True, exist_ok=True)
                (side / name).replace(target)
            elif is_linked:
                target.unlink()
        _sync_folders(each for each in _parents(self._folder, names) if each.is_dir())
        if self._old.exists():  # Without `current`, its files would be put back.
            self._old.replace(self._work / uuid.uuid4().hex)
            _sync_folders([self._work])
        # NFS keeps a file that is still open, such as the one that the model was loaded from.
        shutil.rmtree(self._work, ignore_errors=True)

    def remove(self, subfolder: Path) -> None:
        """Delete `subfolder` so that no kill leaves a part of it under its name."""
        self._work.mkdir(exist_ok=True)
        try:
            subfolder.replace(self._work / uuid.uuid4().hex)
        except OSError as error:  # Nothing is lost, so training goes on.
            warnings.warn(f"Could not delete {subfolder}: {error}", stacklevel=1)
        self.settle()

    def _switch(self, names: list[Path]) -> None:
        replaced = [name for name in names if os.path.lexists(self._folder / name)]
        for name in replaced:
            if (path := self._folder / name).is_dir():
                raise IsADirectoryError(f"{path} is a folder, but the save needs it for a file.")
            (self._old / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            self._current.symlink_to(self._old.name)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            self._switch_without_links(replaced)
            return
        for name in replaced:
            _duplicate(self._folder / name, self._old / name)
        _sync_folders([*_parents(self._old, replaced), self._work, self._folder])
        for name in names:
            if name != _ADAPTER_CONFIG or name in replaced:
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                self._link(self._folder / name, self._link_for(name))
        _sync_folders(_parents(self._folder, names))
        self._link(self._current, Path(self.path.name))
        _sync_folders([self._work])

    def _switch_without_links(self, replaced: list[Path]) -> None:
        """All old files leave before a new one comes, so readers may see neither but never both."""
        if replaced:
            warnings.warn(
                f"The file system of {self._folder} has no symbolic links, so a kill while its "
                f"files are renamed would leave some of them in {_WORK}. Save to a new folder.",
                stacklevel=1,
            )
        for name in _weights_first(replaced):
            (self._folder / name).replace(self._old / name)
        _sync_folders([*_parents(self._old, replaced), *_parents(self._folder, replaced)])
        self._current.touch()
        _sync_folders([self._work])

    def _link_for(self, name: Path) -> Path:
        """Relative, so that what a kill leaves can be moved, or mounted elsewhere."""
        return Path(os.path.relpath(self._current / name, (self._folder / name).parent.resolve()))

    def _link(self, path: Path, destination: Path) -> None:
        link = self._work / "link"
        link.symlink_to(destination)
        link.replace(path)


def _files_in(root: Path) -> list[Path]:
    paths = root.rglob("*") if root.exists() else ()
    return [path.relative_to(root) for path in paths if not path.is_dir()]


def _parents(root: Path, names: Iterable[Path]) -> set[Path]:
    return {root / parent for name in names for parent in name.parents}


def _weights_first(names: Iterable[Path]) -> list[Path]:
    """An index without all its parts fails to load, but parts without their index might not."""
    return sorted(names, key=lambda name: (not holds_weights(name), name))


def _duplicate(source: Path, target: Path) -> None:
    if source.is_symlink():  # as in the Hub's cache
        target.symlink_to(source.resolve())
        return
    try:
        os.link(source, target)
    except OSError:  # The file system has no hard links, or the file is another user's.
        shutil.copyfile(source, target)
        _sync(target)


def _sync_folders(folders: Iterable[Path]) -> None:
    for folder in folders:
        try:
            _sync(folder)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # Some network file systems sync only files.
                raise


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
