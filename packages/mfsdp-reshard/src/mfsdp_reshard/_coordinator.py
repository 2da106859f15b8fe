"""How a group's ranks vote on each stage of a transfer, and reach each other with CPU tensors.

Votes go over the group's control group. CPU tensors go over a gloo group of our own. So they never
meet the job's messages, they work in a job that has only NCCL, and after a fault the connections
can be closed without harm to the job's groups.
"""

import atexit
import contextlib
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from mfsdp_comm import CommunicationError
from mfsdp_comm.control import Decision, GroupChannel

from . import _compat as compat
from ._errors import LayoutError, ReshardError, by_rank, reason_for
from ._metadata_cache import MetadataCache
from ._outboxes import Outboxes

T = TypeVar("T")

_TAG = "resharding"
_UNANSWERED_TAG = 1
# Up to this size, a group connects all its ranks once. Larger ones connect what each plan needs.
_ALWAYS_CONNECTED = 8

_coordinators: dict[dist.ProcessGroup, "Coordinator"] = {}
# A forked child must never destroy its copy of a gloo group: that joins threads it does not have.
_inherited: list["Coordinator"] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited.extend(_coordinators.values()))


def live_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """`group`, by default the world."""
    if not dist.is_initialized():
        raise ReshardError("There is no process group. Call init_process_group first.")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup) or compat.is_destroyed(group):
        raise LayoutError(
            f"group must be a live process group that rank {dist.get_rank()} belongs to, not "
            f"{group!r}. Ranks outside a group make no call."
        )
    return group


def coordinator_of(group: dist.ProcessGroup | None) -> "Coordinator":
    """The coordinator of `group`, by default the world. Collective."""
    group = live_group(group)
    for known, coordinator in _coordinators.copy().items():
        if compat.is_destroyed(known) or (known is group and not coordinator.usable):
            coordinator.close()
    if group not in _coordinators:
        _coordinators[group] = Coordinator(group)
    return _coordinators[group]


@atexit.register
def _close_all() -> None:
    for coordinator in list(_coordinators.values()):
        coordinator.close()


class Coordinator:
    """What a process group's transfers share. After a fault, the group gets a new one."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        try:
            self._channel = GroupChannel(group)
        except CommunicationError as error:
            raise ReshardError(str(error)) from error
        self.group, self.rank = group, group.rank()
        self.global_ranks = dist.get_process_group_ranks(group)
        self.plans: dict[str, Any] = {}
        """The latest transfer plans by digest, oldest first."""
        self.metadata_cache = MetadataCache(self.global_ranks)
        self.outboxes = Outboxes()
        self.cpu_group: dist.ProcessGroup | None = None
        """Carries CPU tensors, after `connect`."""
        self.before_voting: Callable[[], None] | None = None
        """Runs after each vote's action, and counts as part of it."""
        self._peers: set[int] = set()  # Those that it reaches.
        self._connected_plans: set[str] = set()
        self._closed = False

    @property
    def usable(self) -> bool:
        return self._channel.usable

    def vote(self, stage: str, action: Callable[[], T]) -> T:
        """Run `action` on every rank. If it raises on any, raise on all."""
        return self.poll(stage, lambda: (action(), None))[0]

    def poll(self, stage: str, action: Callable[[], tuple[T, Any]]) -> tuple[T, list[Any]]:
        """Like `vote`, for an action that returns a result to keep and a JSON value to share."""
        failure = None
        with self.abort_on_error():
            try:
                result, shared = action()
                if self.before_voting is not None:
                    self.before_voting()
                ballot = json.dumps([stage, None, shared])
            except Exception as error:
                if self._closed:
                    raise
                failure = error
                ballot = json.dumps([stage, isinstance(error, LayoutError), reason_for(error)])
            ballots = [json.loads(each) for each in self.exchange(ballot.encode())]
        try:
            self._count(stage, ballots, failure)
        finally:
            del failure  # Its traceback holds this frame, and the action's tensors.
        return result, [shared for _, _, shared in ballots]

    def exchange(self, payload: bytes) -> list[bytes]:
        """Every rank's payload."""
        with self.abort_on_error():
            return self._channel.exchange(payload, tag=_TAG)

    def new_decision(self) -> Decision:
        """Local. Every rank must ask between the same two votes, and at most once."""
        return self._channel.new_decision()

    def decide(self, decision: Decision) -> None:
        """Consent, and wait for the answer. If this raises, `settle` tells what it is."""
        decision.consent()
        self.wait_for(set(range(len(self.global_ranks))) - {self.rank}, decision.is_made)
        if not decision.settle():
            # The rank that said no gives its reason when it aborts.
            self.wait_for([], lambda: False)

    def watch(self, action: Callable[[], T]) -> T:
        """Run `action`, whose waits on other groups raise once a rank has aborted or died."""
        return self._channel.watch(action, _TAG)

    def connect(self, plan: str, peers: Iterable[int]) -> None:
        """Have `cpu_group` reach the `peers` that this rank has in `plan`. Collective."""
        size = len(self.global_ranks)
        if size <= _ALWAYS_CONNECTED:
            plan, peers = "any", set(range(size)) - {self.rank}
        if size > 1 and plan not in self._connected_plans:
            with self.abort_on_error():
                wanted, plans = self._peers.union(peers), self._connected_plans | {plan}
                self._disconnect()
                self.cpu_group = compat.wrap_gloo(self.group, self._channel.connect(wanted, _TAG))
                self._peers, self._connected_plans = wanted, plans

    def release(self) -> None:
        """Give up what only pays if transfers repeat. Every rank must, at the same point."""
        self.outboxes.close()
        if len(self.global_ranks) > _ALWAYS_CONNECTED:
            self._disconnect()

    def wait_for(self, peers: Collection[int], is_done: Callable[[], bool]) -> None:
        """Poll for something that `peers` do. Raises if a rank has left, or at the timeout."""
        self._channel.wait_for(peers, is_done, _TAG)

    @contextlib.contextmanager
    def abort_on_error(self) -> Iterator[None]:
        """An error in here leaves ranks out of step, so it makes them all raise."""
        try:
            yield
        except BaseException as error:
            if self._closed:
                raise
            first = self._abort(error)
            if not isinstance(error, Exception):
                raise
            raise ReshardError(
                f"Resharding was cut short; the source is unchanged. The first error was on {first}"
                "\nIf it tells of a timeout or a closed connection, look for a rank that is stuck "
                "or has died."
            ) from error

    @contextlib.contextmanager
    def abort_unless_agreed(self) -> Iterator[None]:
        """Around a whole call. All ranks raise a `ReshardError` together, but no other error."""
        try:
            yield
        except ReshardError:
            raise
        except BaseException:
            with self.abort_on_error():
                raise

    def close(self) -> None:
        self._closed = True
        self.plans.clear()
        self.outboxes.close()
        self._disconnect()
        if _coordinators.get(self.group) is self:
            _coordinators.pop(self.group, None)

    def leave(self, reason: str) -> None:
        """Close, and have every peer that waits for this rank raise with `reason`."""
        self._channel.abort(reason)
        self.cut_connections()
        self.close()

    def cut_connections(self) -> None:
        """End every wait for a CPU tensor. Any thread may call this."""
        # Gloo has no abort, but a wait that times out closes all of the group's connections.
        gloo: Any = self.cpu_group
        for peer in self._peers if gloo is not None else ():
            with contextlib.suppress(RuntimeError):
                unanswered = gloo.recv([torch.empty(1, device="cpu")], peer, _UNANSWERED_TAG)
                unanswered.wait(timedelta(milliseconds=1))

    def _abort(self, error: BaseException) -> str:
        """Wake every peer that waits for us, and return the first reason that any rank gave."""
        reason = f"rank {self.global_ranks[self.rank]}: {reason_for(error)}"
        reason = self._channel.first_failure(reason)
        self.leave(reason_for(error))
        return reason

    def _disconnect(self) -> None:
        self._peers, self._connected_plans = set(), set()
        if self.cpu_group is not None:
            compat.forget_private_group(self.cpu_group)
            self.cpu_group = None

    def _count(self, stage: str, ballots: list[Any], failure: Exception | None) -> None:
        cast = dict(zip(self.global_ranks, ballots, strict=True))
        if any(ballot[0] != stage for ballot in ballots):
            doing = by_rank({rank: ballot[0] for rank, ballot in cast.items()})
            raise LayoutError(
                f"Ranks are doing different things:{doing}\nMake the same call on all."
            )
        if against := {rank: ballot for rank, ballot in cast.items() if ballot[1] is not None}:
            reasons = by_rank({rank: ballot[2] for rank, ballot in against.items()})
            if all(ballot[1] for ballot in against.values()):
                raise LayoutError(f"Refused; nothing has moved.{reasons}") from failure
            raise ReshardError(
                f"Failed while {stage}; the source is unchanged.{reasons}"
            ) from failure
