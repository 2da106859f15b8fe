"""What the ranks' folders hold, and which step of it is whole. Every rank reaches one answer."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._coordinator import Coordinator
from .._errors import name_ranks, some
from .._transfer import _node_name
from .checksum import checksum
from .files import Folder, Mapped, Run, Save, Stored
from .record import Record
from .votes import SnapshotError, poll

_STAGE = "looking for snapshots"


class Holding(NamedTuple):
    """A file that a rank can see."""

    rank: int
    file: Stored
    nbytes: int


class Found(NamedTuple):
    save: Save
    record: Record
    parts: dict[str, Mapped]
    """Those that this rank has checked, and serves to the others."""
    readers: dict[str, list[int]]
    """The ranks that did so for each part."""


class Survey:
    """Making one is collective, as are `find` and `newest_covered`."""

    def __init__(self, coordinator: Coordinator, folder: Folder) -> None:
        self._coordinator, self._folder = coordinator, folder

        def look() -> tuple[None, Any]:
            fresh = [time.time_ns(), secrets.token_hex(8)]
            return None, [_node_name(), folder.runs(), folder.sizes(), fresh]

        _, answers = poll(coordinator, _STAGE, look)
        self.nodes: list[str] = [answer[0] for answer in answers]
        self._holdings: dict[tuple[Save, str], list[Holding]] = {}
        self._records: dict[Save, str] = {}
        for rank, answer in enumerate(answers):
            for name, nbytes in answer[2].items():
                file = Stored.parse(name)
                assert file is not None
                key = (file.save, file.checksum)
                self._holdings.setdefault(key, []).append(Holding(rank, file, nbytes))
                if file.kind == "record":
                    self._records[file.save] = file.checksum
        self._damaged: list[Holding] = []
        self.notes: list[str] = []
        """What the user should hear, though it stops nothing."""
        runs = [Run(*run) for answer in answers for run in answer[1]]
        now, new_job = answers[0][3]
        self._job, self._conflict = self._choose_job()
        inherited = max(runs).job if runs and not self._records else new_job
        # The clock orders runs that never saw each other's folders.
        generation = max([now, *(run.generation + 1 for run in runs)])
        self.next_run = Run(generation, self._job or inherited)

    def find(self) -> Found | None:
        """The newest step whose parts all pass their checksums."""
        if self._conflict:
            raise SnapshotError(self._conflict)
        losses = []
        for save, record in self._candidates():
            if record is None:
                losses.append("Every copy of a step's record is damaged.")
                continue
            found, missing = self._read_parts(save, record)
            if not missing:
                self.notes += self._damage("Other copies are used.")
                self.notes += [f"{loss} Step {record.step} is used." for loss in losses]
                return found
            losses.append(_describe_loss(record, missing))
        if not losses:
            return None
        raise SnapshotError(
            " ".join([f"No step in {self._folder.path} is whole.", *losses, *self._damage("")])
            + " Nothing was changed. Bring back those nodes, or load a checkpoint."
        )

    def newest_covered(self) -> Save | None:
        """As `find`, but it trusts parts of the right size."""
        for save, record in self._candidates():
            if record is not None and not self._missing(save, record):
                return save
        return None

    def holders(self, found: Found) -> dict[str, list[int]]:
        """The ranks that see each part, led by those that have checked it."""
        return {
            part: readers + [each.rank for each in self._holdings[found.save, part]]
            for part, readers in found.readers.items()
        }

    def delete_damaged(self) -> None:
        for rank, file, _ in self._damaged:
            if rank == self._coordinator.rank:
                (self._folder.path / file.name).unlink(missing_ok=True)

    def _choose_job(self) -> tuple[str | None, str | None]:
        """A host may bring a folder of the same name from another job."""
        nodes: dict[str, set[str]] = {}
        for save, digest in self._records.items():
            seen = (self.nodes[each.rank] for each in self._holdings[save, digest])
            nodes.setdefault(save.job, set()).update(seen)
        if len(nodes) < 2:
            return next(iter(nodes), None), None
        latest = max(self._records, key=lambda save: save.serial).job
        jobs = "; ".join(f"one on {some(sorted(each))}" for each in nodes.values())
        clash = f"{self._folder.path} holds snapshots of {len(nodes)} different jobs: {jobs}."
        if all(len(nodes[latest]) > len(each) for job, each in nodes.items() if job != latest):
            self.notes.append(f"{clash} The latest, which most nodes have, is used.")
            return latest, None
        return None, f"{clash} Delete the other job's, and give each job a folder of its own."

    def _candidates(self) -> Iterator[tuple[Save, Record | None]]:
        """The job's last step, and the one that it came from. Others are of abandoned timelines."""
        saves = sorted((save for save in self._records if save.job == self._job), reverse=True)
        if not saves:
            return
        record = self._read_record(saves[0])
        yield saves[0], record
        earlier = next((save for save in saves[1:] if save.run == saves[0].run), None)
        if (previous := record.previous if record else earlier) in self._records:
            assert previous is not None
            yield previous, self._read_record(previous)

    def _read_record(self, save: Save) -> Record | None:
        digest = self._records[save]

        def read(file: Stored) -> tuple[None, str] | None:
            content = (self._folder.path / file.name).read_bytes()
            return (None, content.decode()) if checksum(content) == digest else None

        _, shared, _ = self._read(save, {digest: []}, read)
        return Record.decode(shared[digest]) if shared else None

    def _read_parts(self, save: Save, record: Record) -> tuple[Found, list[str]]:
        def read(file: Stored) -> tuple[Mapped, None] | None:
            mapped = Mapped(self._folder.path / file.name)
            return (mapped, None) if checksum(mapped.bytes) == file.checksum else None

        if missing := self._missing(save, record):
            return Found(save, record, {}, {}), missing
        owners: dict[str, list[int]] = {part: [] for part in record.sizes}
        if len(record.ranks) == len(self.nodes):
            for rank, parts in enumerate(record.ranks):
                for part in parts:
                    owners[part].append(rank)
        kept, _, readers = self._read(save, owners, read)
        return Found(save, record, kept, readers), [part for part in owners if part not in readers]

    def _missing(self, save: Save, record: Record) -> list[str]:
        for part, nbytes in record.sizes.items():
            for each in list(self._holdings.get((save, part), [])):
                if each.nbytes != nbytes:
                    self._discard(each)
        return [part for part in record.sizes if not self._holdings.get((save, part))]

    def _read(
        self,
        save: Save,
        owners: Mapping[str, Sequence[int]],
        read: Callable[[Stored], tuple[Any, Any] | None],
    ) -> tuple[dict[str, Any], dict[str, Any], dict[str, list[int]]]:
        """Try each file's copies until one is sound: what `read` keeps and shares, and who read.

        Each of a file's `owners` that sees a copy reads it, so that an unchanged layout needs no
        traffic.
        """
        kept: dict[str, Any] = {}
        shared: dict[str, Any] = {}
        readers: dict[str, list[int]] = {}
        load: Counter[int] = Counter()

        def read_own() -> tuple[None, Any]:
            results = {}
            for _, file, _ in (each for each in chosen if each.rank == self._coordinator.rank):
                try:
                    result = read(file)
                except (FileNotFoundError, ValueError):
                    result = None
                if result is not None:
                    kept[file.checksum], results[file.checksum] = result
            return None, results

        while True:
            chosen: list[Holding] = []
            for digest, ranks in owners.items():
                if digest not in readers and (copies := self._holdings[save, digest]):
                    by_rank = {each.rank: each for each in copies}
                    by_rank |= {each.rank: each for each in copies if each.file.writer == each.rank}
                    near = [rank for rank in ranks if rank in by_rank]
                    for rank in near or [min(by_rank, key=load.__getitem__)]:
                        chosen.append(by_rank[rank])
                        load[rank] += by_rank[rank].nbytes
            if not chosen:
                return kept, shared, readers
            _, answers = poll(self._coordinator, _STAGE, read_own)
            for each in chosen:
                if (digest := each.file.checksum) in answers[each.rank]:
                    shared[digest] = answers[each.rank][digest]
                    readers.setdefault(digest, []).append(each.rank)
                else:
                    self._discard(each)

    def _discard(self, bad: Holding) -> None:
        """The node's other ranks see the same file."""
        copies = self._holdings[bad.file.save, bad.file.checksum]
        if bad in copies:
            self._damaged.append(bad)
        node = self.nodes[bad.rank]
        copies[:] = [c for c in copies if (c.file, self.nodes[c.rank]) != (bad.file, node)]

    def _damage(self, outcome: str) -> list[str]:
        files = (f"{self._folder.path / f.name} on {self.nodes[r]}" for r, f, _ in self._damaged)
        return [f"Corrupt or truncated: {some(files)}. {outcome}".strip()] if self._damaged else []


def _describe_loss(record: Record, missing: Sequence[str]) -> str:
    lost = set(missing)
    ranks = [rank for rank, parts in enumerate(record.ranks) if lost.intersection(parts)]
    nodes = some(dict.fromkeys(record.nodes[rank] for rank in ranks))
    return (
        f"Step {record.step} lacks state of {name_ranks(ranks)} (of {len(record.ranks)}), which "
        f"ran on {nodes}."
    )
