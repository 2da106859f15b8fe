"""One run's saves. See Note [Snapshot terms].

Two sets of files take turns. `reserve` takes those of the step before the last whole one, and
renames them before anything overwrites them. So a file with a step's name is always whole.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .._coordinator import Coordinator
from .._planner.boxes import ceil_div
from .checksum import checksum
from .files import Folder, Mapped, Run, Save, Stored
from .parts import Layout, Packer, Part
from .peers import Nodes, Peers
from .record import Record
from .staging import Staging
from .survey import Found
from .votes import SnapshotError, explain, poll

# Sizes are rounded up, so that a file still fits when a plain value has grown a little.
_PAGE_BYTES = 4096


class Writer:
    """Its fields belong to the background thread from `start` until it ends."""

    def __init__(
        self, coordinator: Coordinator, folder: Folder, nodes: Nodes, run: Run, overlap: bool
    ) -> None:
        self._folder, self.nodes, self._run = folder, nodes, run
        self._rank = coordinator.rank
        self._packer, self._staging = Packer(coordinator.global_ranks), Staging(overlap)
        self.peers = Peers(coordinator, nodes)
        self.inherited: Save | None = None
        """The step of an earlier run that stays until this run has a whole one."""
        self._whole: tuple[int, Save] | None = None  # The last step saved or restored.
        self.serial = 0
        self._has_pruned = False
        self._kept: list[Mapped] = []  # The files of `_whole`.
        self._kept_record: Path | None = None
        self._others: list[Mapped] = []  # All other files.
        self._other_record: Path | None = None
        self._unconfirmed: tuple[int, Save, list[Mapped]] | None = None  # In its last vote.
        self._spare: list[Mapped] = []  # Those of the others that this save has not taken yet.

    def close(self) -> None:
        self._staging.release()
        self._folder.require_newest(self._run)

    @contextlib.contextmanager
    def closing_on_fault(self) -> Iterator[None]:
        """Other ranks may have started a save, and would wait for this one's part in it."""
        try:
            yield
        except SnapshotError:
            raise
        except BaseException:
            self.peers.close()
            raise

    def raise_failure(self) -> None:
        """Once for each failed save."""
        self._staging.release()
        failure, self.peers.failure = self.peers.failure, None
        if failure is not None:
            raise SnapshotError(failure)

    def settle(self, coordinator: Coordinator) -> None:
        """Collective, after a failure. Ranks must keep the same step, or none would stay whole.

        A connection that breaks during a save's last vote lets only some ranks hear the result.
        """
        own = self._whole[1].serial if self._whole else 0
        _, serials = poll(coordinator, "waiting for a snapshot", lambda: (None, own))
        if self._unconfirmed and self._unconfirmed[1].serial in serials:
            self._confirm()

    def reserve(self, leaves: Mapping[str, Any]) -> list[tuple[Part, Mapped]]:
        parts = self._packer.split(leaves)
        self._folder.require_newest(self._run)
        if not self._has_pruned:
            self._folder.prune(self._run, None if self._kept else self.inherited)
            self._has_pruned = bool(self._kept)
        if self._other_record is not None:
            self._other_record.unlink(missing_ok=True)
        self._others = [file for file in self._others if file.withdraw()]
        self._spare = list(self._others)
        return [(part, self._file_for(part.layout)) for part in parts]

    def start(self, step: int, serial: int, reserved: Sequence[tuple[Part, Mapped]]) -> None:
        self.serial = serial
        files, error = [file for _, file in reserved], None
        try:
            self._staging.start([part for part, _ in reserved], [file.views for file in files])
        except Exception as caught:  # The other ranks hear of it at the first vote.
            error = explain(caught)
        work = partial(self._in_background, step, Save(*self._run, serial), files, error)
        self.peers.run_in_background(self._folder.path, work)

    def inherit(self, found: Found) -> None:
        """Continue from an earlier run's step."""
        self.inherited, self._whole = found.save, (found.record.step, found.save)

    def recopy(self, found: Found, holders: Mapping[str, Sequence[int]]) -> str | None:
        """Give the inherited step all its copies. Returns why that failed. Collective."""
        try:
            self.peers.vote(lambda: self._folder.prune(self._run, self.inherited))
            self._copy_parts(found.save, found.record, holders, found.parts)
        except SnapshotError as error:
            return str(error)
        finally:
            for file in self._others:
                if file.path.suffix == ".partial":
                    file.delete()
            self._others = []  # They must not be reused.
        return None

    def write_record(self, save: Save, record: Record) -> Path:
        self._folder.require_newest(self._run)
        content = record.encode()
        return self._folder.write(Stored(save, checksum(content), self._rank, "record"), content)

    def _copy_parts(
        self,
        save: Save,
        record: Record,
        holders: Mapping[str, Sequence[int]],
        held: Mapping[str, Mapped],
    ) -> list[Mapped]:
        """Give each part its copies. Returns the new files. Collective."""
        copies = self.nodes.missing_copies(holders)
        wanted = [each.part for each in copies if each.receiver == self._rank]
        received: dict[str, Mapped] = {}

        def allocate() -> None:
            for part in wanted:
                received[part] = self._take(save.run, record.sizes[part], b"")
                received[part].header = b""
            self._drop_spares()

        def publish() -> None:
            self._folder.require_newest(self._run)
            for part, file in received.items():
                file.publish(Stored(save, part, self._rank, "part"))

        self.peers.vote(allocate)
        self.peers.move(copies, {part: file.bytes for part, file in {**held, **received}.items()})
        self.peers.vote(publish)
        return list(received.values())

    def _in_background(self, step: int, save: Save, files: list[Mapped], error: str | None) -> None:
        try:
            self._complete(step, save, files, error)
        except SnapshotError as failure:
            reasons = str(failure).replace("\n", "\n  ")
            self.peers.failure = f"The snapshot of step {step} failed in the background:{reasons}"
        except BaseException as failure:
            self.peers.close()
            self.peers.failure = (
                f"The snapshot of step {step} failed in the background: {explain(failure)}\n  "
                "Look for a rank that is stuck or has died. The last whole step is kept."
            )

    def _complete(self, step: int, save: Save, files: list[Mapped], error: str | None) -> None:
        def publish() -> tuple[dict[str, Mapped], dict[str, int]]:
            if error is not None:
                raise SnapshotError(error)
            self._staging.finish()
            held = {checksum(file.bytes): file for file in files}
            self._folder.require_newest(self._run)
            for part, file in held.items():
                file.publish(Stored(save, part, self._rank, "part"))
            return held, {part: len(file.bytes) for part, file in held.items()}

        held, answers = self.peers.poll(publish)
        holders: dict[str, list[int]] = {}
        for rank, answer in enumerate(answers):
            for part in answer:
                holders.setdefault(part, []).append(rank)
        sizes = {part: size for answer in answers for part, size in answer.items()}
        ranks = [list(answer) for answer in answers]
        # A later step is of a timeline that the job has left.
        previous = self._whole[1] if self._whole and self._whole[0] <= step else None
        record = Record(step, previous, list(self.nodes.names), ranks, sizes)
        received = self._copy_parts(save, record, holders, held)

        def commit() -> None:
            self._other_record = self.write_record(save, record)
            self._unconfirmed = step, save, files + received

        self.peers.vote(commit)
        self._confirm()

    def _confirm(self) -> None:
        assert self._unconfirmed is not None
        (step, save, files), self._unconfirmed = self._unconfirmed, None
        self._others, self._kept, self._whole = self._kept, files, (step, save)
        self._other_record, self._kept_record = self._kept_record, self._other_record

    @torch.inference_mode()
    def _file_for(self, layout: Layout) -> Mapped:
        nbytes = ceil_div(layout.nbytes, _PAGE_BYTES) * _PAGE_BYTES
        file = self._take(self._run, nbytes, layout.header)
        if file.header != layout.header:
            # Equal contents must give equal files, so nothing may be left between the tensors.
            file.bytes.zero_()
            header = torch.frombuffer(bytearray(layout.header), dtype=torch.uint8)
            file.bytes[: len(header)] = header
            file.header, file.views = layout.header, layout.views(file.bytes)
        return file

    def _take(self, run: Run, nbytes: int, header: bytes) -> Mapped:
        if fitting := [file for file in self._spare if len(file.bytes) == nbytes]:
            file = max(fitting, key=lambda each: each.header == header)
            self._spare.remove(file)
            return file
        try:
            file = self._folder.allocate(run, nbytes)
        except SnapshotError:
            if not self._spare:
                raise
            self._drop_spares()  # The state's size has changed, and they take the room.
            file = self._folder.allocate(run, nbytes)
        self._others.append(file)
        return file

    def _drop_spares(self) -> None:
        while self._spare:
            self._others.remove(self._spare[-1])
            self._spare.pop().delete()
