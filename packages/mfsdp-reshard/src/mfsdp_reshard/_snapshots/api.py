"""`Snapshots`, whose calls put the other files' work in order."""

import contextlib
import operator
import os
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import torch.distributed as dist

from .._coordinator import Coordinator, coordinator_of, live_group
from .files import Folder
from .loading import load
from .matching import RULES
from .peers import Nodes, wait_for_saves
from .pitfalls import Pitfalls
from .state import FlatState, require_dictionary
from .survey import Found, Survey
from .votes import SnapshotError, poll, require_same, vote
from .writer import Writer


class Snapshots:
    """Keeps a job's latest state in a node-local `folder`, on `copies` different nodes.

    Every rank of `group`, by default the world, makes each call, and errors are raised on all.
    Give each job a folder of its own, such as /dev/shm/JOB.

    On a device, the work that follows a `save` waits for its copy. With `overlap=True` only the
    next `optimizer.step()` waits, so nothing else may change a sharded tensor before that.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        copies: int = 2,
        group: dist.ProcessGroup | None = None,
        overlap: bool = False,
    ) -> None:
        if type(copies) is not int or copies < 1:
            raise ValueError(f"copies must be an int, 1 or more, not {copies!r}.")
        if not os.fspath(folder):
            raise ValueError("folder is empty. Name one, such as /dev/shm/JOB.")
        self._folder = Folder(Path(folder).expanduser().absolute())
        self._copies, self._group, self._overlap = copies, live_group(group), overlap
        self._writer: Writer | None = None
        self._pitfalls = Pitfalls()
        self._has_warned = False

    def save(self, step: int, state: Mapping[str, Any]) -> None:
        """Copy `state`, which is as for `dcp.save`, and return. Training may go on at once.

        The copies for other nodes travel in the background. This first waits for those of the
        last call, and raises if they failed.
        """
        notes: list[str] = []
        with self._call() as coordinator:
            writer = self._writer
            if writer is None:
                survey = self._survey(coordinator)
                newest = survey.newest_covered()
                writer = self._start_run(coordinator, survey)
                writer.inherited = newest
                self._tell(coordinator, survey.notes)

            def reserve() -> tuple[Any, Any]:
                flat = FlatState(state)  # First, since a `state_dict` may communicate.
                writer.raise_failure()
                number = _as_step(step)
                notes.extend(self._pitfalls.check(number, flat))
                reserved = writer.reserve(flat.leaves)
                return reserved, [number, time.time_ns(), writer.peers.is_closed]

            with writer.closing_on_fault():
                reserved, answers = poll(coordinator, "saving a snapshot", reserve)
                steps, times, closed = zip(*answers, strict=True)
                require_same(coordinator, "the step", steps)
                if any(closed):
                    writer.peers.connect(coordinator)
                writer.start(steps[0], max(writer.serial + 1, times[0]), reserved)
        for note in notes:
            warnings.warn(note, stacklevel=2)

    def wait(self) -> None:
        """Return once the last `save` has all its copies. Raises if it failed."""
        with self._call() as coordinator:
            self._raise_failure(coordinator)

    def restore(
        self,
        state: Mapping[str, Any],
        *,
        per_rank: Mapping[str, Literal["keep", "first"]] | None = None,
    ) -> int | None:
        """Fill `state` in place from the newest whole step, and return that step.

        Returns None if nothing was ever saved. If no step is whole, or it does not fit, this raises
        `SnapshotError` and changes nothing. The ranks, nodes and layout may all have changed.

        What differed between ranks goes back to the same rank. With another number of ranks it is
        refused, unless `per_rank` has a rule for its key: "keep" leaves all under that key as it
        is, and "first" gives every rank the first one's.
        """
        with self._call() as coordinator:
            self._raise_failure(coordinator)
            stage = "restoring a snapshot"
            _, rules = poll(coordinator, stage, lambda: (None, _as_rules(per_rank, state)))
            require_same(coordinator, "per_rank", rules)
            vote(coordinator, stage, lambda: self._pitfalls.expect(state))
            survey = self._survey(coordinator)
            if (found := survey.find()) is None:
                return None
            load(coordinator, found, state, rules[0])
            self._adopt(coordinator, survey, found)
            self._tell(coordinator, survey.notes)
        return found.record.step

    def remove(self) -> None:
        """Delete the snapshots in every rank's folder, and the folder if that leaves it empty."""
        with self._call() as coordinator:
            stage = "removing snapshots"
            vote(coordinator, stage, self._writer.close if self._writer else _nothing)
            self._writer = None
            vote(coordinator, stage, lambda: self._folder.prune(None))
            vote(coordinator, stage, self._folder.remove_if_empty)

    @contextlib.contextmanager
    def _call(self) -> Iterator[Coordinator]:
        coordinator = coordinator_of(self._group)
        with coordinator.abort_unless_agreed():
            wait_for_saves(self._folder.path)
            try:
                yield coordinator
            except SnapshotError:
                if self._writer is not None:
                    self._writer.settle(coordinator)
                raise

    def _raise_failure(self, coordinator: Coordinator) -> None:
        action = self._writer.raise_failure if self._writer else _nothing
        vote(coordinator, "waiting for a snapshot", action)

    def _survey(self, coordinator: Coordinator) -> Survey:
        _, copies = poll(coordinator, "opening snapshots", lambda: (None, self._copies))
        require_same(coordinator, "copies", copies)
        return Survey(coordinator, self._folder)

    def _start_run(self, coordinator: Coordinator, survey: Survey) -> Writer:
        """From here on earlier runs cannot write."""
        run, nodes = survey.next_run, Nodes(survey.nodes, self._copies)
        self._writer = None
        vote(coordinator, "opening snapshots", lambda: self._folder.make(run))
        self._writer = Writer(coordinator, self._folder, nodes, run, self._overlap)
        if nodes.copies < self._copies and not self._has_warned:
            self._has_warned = True
            count = "one node" if nodes.copies == 1 else f"{nodes.copies} nodes"
            held = "one copy" if nodes.copies == 1 else f"{nodes.copies} copies"
            survey.notes.append(
                f"The job runs on {count}, so snapshots keep {held}, not {self._copies}. They "
                f"outlive a killed process, but not the loss of {count}."
            )
        return self._writer

    def _adopt(self, coordinator: Coordinator, survey: Survey, found: Found) -> None:
        """Give the restored step back the copies that it lost, in case another host fails soon."""
        save, record, holders, failure = found.save, found.record, survey.holders(found), None
        try:
            writer = self._start_run(coordinator, survey)
            writer.inherit(found)
            vote(coordinator, "deleting damaged files", survey.delete_damaged)
            vote(coordinator, "writing the record", lambda: writer.write_record(save, record))
            if writer.nodes.missing_copies(holders):
                with coordinator.abort_on_error(), writer.closing_on_fault():
                    writer.peers.connect(coordinator)
                    failure = writer.recopy(found, holders)
        except SnapshotError as error:
            failure = str(error)
        if failure is not None:
            survey.notes.append(
                f"Step {record.step} was restored, but its lost copies could not be made "
                f"again: {failure}"
            )

    def _tell(self, coordinator: Coordinator, notes: list[str]) -> None:
        for note in notes if coordinator.rank == 0 else ():
            warnings.warn(note, stacklevel=3)


def _nothing() -> None:
    pass


def _as_step(step: Any) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(step, bool) and (number := operator.index(step)) >= 0:
            return number
    raise SnapshotError(f"The step must be an int, 0 or more, not {step!r:.40}.")


def _as_rules(per_rank: Any, state: Any) -> dict[str, str]:
    require_dictionary(state)
    rules = {} if per_rank is None else per_rank
    if not isinstance(rules, Mapping) or not all(
        isinstance(key, str) and rule in RULES for key, rule in rules.items()
    ):
        raise SnapshotError(f"per_rank must give keys one of {RULES}, but is {per_rank!r}.")
    return dict(rules)
