"""Changes a live model on every rank or on none, under exceptions, signals and deaths.

Signals are held throughout, and their handlers run just before a vote. The switch to the new
tensors can be undone, and stands only once every rank is known to have made it.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import torch.distributed as dist
from mfsdp_comm.control import Decision, abandon, call_with_check

from ._coordinator import Coordinator, coordinator_of, live_group
from ._errors import InterruptError, ReshardError, reason_for
from ._report import Report
from ._signals import HeldSignals


class Prepared(NamedTuple):
    """A change whose tensors have moved. `roll_back` undoes all or any part of `commit`."""

    report: Report
    commit: Callable[[], None]
    roll_back: Callable[[], None]


def all_or_nothing(
    group: dist.ProcessGroup | None, prepare: Callable[[Coordinator], Prepared]
) -> Report:
    """Run `prepare`, which changes nothing, and then commit on every rank or on none."""
    return _Transaction(group).run(prepare)


class _Transaction:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group, self._signals = group, HeldSignals()
        self._coordinator: Coordinator | None = None
        self._prepared: Prepared | None = None
        self._decision: Decision | None = None

    def run(self, prepare: Callable[[Coordinator], Prepared]) -> Report:
        # Not `finally`: this way a clean-up that is cut short is tried a second time.
        try:
            report = self._change(prepare)
            self._clean_up()
        except BaseException:
            self._clean_up()
            raise
        return report

    def _change(self, prepare: Callable[[Coordinator], Prepared]) -> Report:
        try:
            self._signals.hold()
            self._attempt(prepare)
        except BaseException as error:
            if self._coordinator is None:
                self._stay_away(error)
                raise
            if self._decision is None or not self._decision.settle():
                self._give_up(self._coordinator)
            # All ranks have switched, so an error can only be about waiting for that news.
            if not isinstance(error, Exception):
                raise
        assert self._prepared is not None
        return self._prepared.report

    def _attempt(self, prepare: Callable[[Coordinator], Prepared]) -> None:
        # A peer that got the same signal a moment earlier will never come.
        coordinator = call_with_check(self._signals.deliver, self._meet)
        coordinator.before_voting = self._signals.deliver
        self._prepared = prepare(coordinator)
        coordinator.vote("freeing staging memory", coordinator.release)
        coordinator.before_voting = None  # No handler may see a layout that could yet be undone.
        self._decision = coordinator.new_decision()
        coordinator.vote("switching to the new layout", self._prepared.commit)
        coordinator.decide(self._decision)

    def _meet(self) -> Coordinator:
        self._coordinator = coordinator_of(self._group)
        self._coordinator.vote("starting to reshard", lambda: None)
        return self._coordinator

    def _stay_away(self, error: BaseException) -> None:
        """Tell the peers of an error that came before this rank had met them."""
        # Our other errors here say that the group is no use.
        if isinstance(error, InterruptError) or not isinstance(error, ReshardError):
            with contextlib.suppress(ReshardError):
                abandon(live_group(self._group), reason_for(error))

    def _give_up(self, coordinator: Coordinator) -> NoReturn:
        """Undo the change, release the peers, and raise the error that is being handled."""
        with coordinator.abort_unless_agreed():
            if self._prepared is not None:
                self._prepared.roll_back()
            raise

    def _clean_up(self) -> None:
        self._prepared = None  # A traceback holds this object, and would hold the old shards.
        if self._coordinator is not None:
            self._coordinator.before_voting = None
        self._signals.release()
