"""The control group of each process group."""

import atexit
import contextlib
import contextvars
import os
import threading
from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from mfsdp_comm import _compat as compat
from mfsdp_comm._backoff import Backoff
from mfsdp_comm._control.address import Endpoint
from mfsdp_comm._control.channel import Channel, neighbours
from mfsdp_comm._control.decision import Decision
from mfsdp_comm._control.generation import fresh_store
from mfsdp_comm._control.link import Link
from mfsdp_comm._control.monitor import Monitor
from mfsdp_comm._control.rendezvous import Rendezvous, could_not_connect
from mfsdp_comm._control.time_limit import call_store, store_is_silent
from mfsdp_comm._errors import CommunicationError, list_by_rank

# How long a store that is alive may take to answer.
_STORE_SECONDS = 10.0

#: Within an `Opening`, the channels that take the place of the common ones.
stand_in_channels: contextvars.ContextVar[dict["ControlGroup", Channel]] = contextvars.ContextVar(
    "stand_in_channels"
)


class ControlGroup:
    """The tree's connections, and the channels that share them. Get it from `control_group`.

    Each backend has a channel of its own, with an odd number. Everything else takes turns on the
    *common channel*, which the next even number replaces when it fails.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self._store: compat.Store | None = None
        self._endpoint = Endpoint()
        alone = group.size() == 1 or compat.is_fake(group)
        self._monitor = None if alone else Monitor(group.rank(), self._connect_tree)
        self._common: Channel | None = None
        self.last_number = -1  # of the odd ones
        self._issue_marks: Counter[str] = Counter()  # by device type

    @property
    def stand_in(self) -> Channel | None:
        return stand_in_channels.get({}).get(self)

    def common_channel(self) -> Channel:
        """Each rank meets a failure of this channel once, and then gets the next."""
        if self.stand_in is not None:
            return self.stand_in
        if self._common is None or not self._common.usable:
            number = 0 if self._common is None else self._common.number + 2
            self._common = Channel(self.group, self._monitor, number)
        return self._common

    def abort(self, reason: str) -> None:
        """Break the common channel, unless it has just failed, so that waiting peers raise."""
        (self.stand_in or self._common or self.common_channel()).leave(reason)

    def new_channel(self) -> Channel:
        """Collective, on the common channel."""
        # After an interrupt, some ranks may have counted a channel that others have not.
        numbers = self.common_channel().exchange(b"%d" % self.last_number, b"opening a channel")
        return self.channel_after(max(map(int, set(numbers))))

    def channel_after(self, last_number: int) -> Channel:
        """A new channel, given a number that no rank's `last_number` exceeds."""
        self.last_number = last_number + 2
        return Channel(self.group, self._monitor, self.last_number)

    def new_decision(self, channel: Channel) -> Decision:
        """Ranks get the same one if they have finished as many rounds on `channel`."""
        prefix = f"decision/{channel.number}/{channel.rounds}"
        store = None if self._store is None else compat.PrefixStore(prefix, self._store)
        return Decision(store, self.group.size(), self._store_seconds())

    def abandon(self, reason: str) -> None:
        """Break the common channel without waiting. Ranks yet to connect hear of it later."""
        if self._monitor is not None:
            self._monitor.start()
        self.common_channel().leave(reason)

    def mark_issue(self, device_type: str) -> None:
        """Call before and after issuing a torch collective. An odd count shows one cut short."""
        self._issue_marks[device_type] += 1

    def check_in_step(self, channel: Channel, device: torch.device) -> None:
        """Raise if a fault left a collective that only some ranks issued. Collective.

        The next collective on the process group would pair with it.
        """
        header = b"counting earlier collectives"
        marks = set(channel.exchange(b"%d" % self._issue_marks[device.type], header))
        if len(marks) > 1 or int(marks.pop()) % 2:
            # Torch's count is exact, but may also differ because of the job's own sends.
            issued = channel.exchange(b"%d" % compat.collectives_issued(self.group, device), header)
            if len(set(issued)) > 1:
                counts = [f"{int(count)} operations" for count in issued]
                raise CommunicationError(
                    "an earlier fault left the process group with a collective that only some "
                    "ranks have issued. Make a new process group, or restart the job. Issued:"
                    + list_by_rank(dict(zip(channel.global_ranks, counts, strict=True)))
                )
        self._issue_marks[device.type] = 0

    def connect(self, channel: Channel, peers: Collection[int], header: bytes) -> Any:
        """A new gloo backend for bulk data, connected to `peers` only, which must list this rank.

        Collective, on `channel`. The connections close when the backend is dropped.
        """
        outcome: list[Any] = []
        channel.exchange(b"", header)
        assert self._store is not None
        store = compat.PrefixStore(f"data/{channel.number}/{channel.rounds}", self._store)

        def connect() -> None:
            try:
                outcome.append(Rendezvous(self.group, store).connect(self._endpoint, peers))
            except Exception as error:
                outcome.append(error)

        # Nothing wakes a thread that waits for a connection, so another must watch for faults.
        threading.Thread(target=connect, name="mfsdp-connect", daemon=True).start()
        backoff = Backoff(self.group, 0)
        while not outcome:
            if backoff.pause():
                channel.raise_if_lost_or_aborted(header)
                self._raise_if_store_is_silent(backoff)
        if isinstance(result := outcome.pop(), Exception):
            raise could_not_connect(result) from result
        return result

    def first_failure(self, channel: Channel, reason: str) -> str:
        if self._store is not None:
            with contextlib.suppress(RuntimeError):  # The store may have died with its rank.
                ask = partial(self._store.compare_set, f"failure/{channel.number}", "", reason)
                first: bytes = call_store(ask, _STORE_SECONDS)
                return first.decode()
        return reason

    def wait_until_connected(self) -> None:
        if self._monitor is None or self._monitor.links is not None:
            return
        self._monitor.start()
        backoff = Backoff(self.group, 0)
        while self._monitor.links is None:
            if self._monitor.failure is not None:
                _groups.pop(self.group, None)
                raise could_not_connect(self._monitor.failure) from self._monitor.failure
            if backoff.pause():
                self._raise_if_store_is_silent(backoff)

    def close(self) -> None:
        if self._common is not None:
            self._common.linger()
        if self._monitor is not None:
            self._monitor.stop()
        self._store = None

    def _store_seconds(self) -> float:
        return compat.timeout_seconds(self.group) + _STORE_SECONDS

    def _raise_if_store_is_silent(self, backoff: Backoff) -> None:
        """The connecting thread would have named a late rank by now, unless it is blocked."""
        if backoff.waited > (seconds := compat.timeout_seconds(self.group) + self._store_seconds()):
            raise store_is_silent(seconds)

    def _connect_tree(self) -> list[Link]:
        group = self.group
        ranks, seconds = dist.get_process_group_ranks(group), compat.timeout_seconds(group)
        self._store = fresh_store(compat.store_of(group), group.rank(), ranks, seconds)
        rendezvous = Rendezvous(group, self._store)
        self._endpoint = rendezvous.choose_endpoint()
        peers = neighbours(group.rank(), group.size())
        gloo = rendezvous.connect(self._endpoint, peers)
        return [Link(gloo, peer) for peer in peers]


# Threads share this without a lock: each uses its own group's entry, or copies the keys at once.
_groups: dict[dist.ProcessGroup, ControlGroup] = {}
# A forked child, such as a data loader's worker, must never destroy its copy of a gloo backend:
# that joins threads which it does not have. So it holds every control group for good.
_inherited: list[ControlGroup] = []


def control_group(group: dist.ProcessGroup) -> ControlGroup:
    """Collective the first time, when it connects the ranks."""
    control = _find_or_make(group)
    control.wait_until_connected()
    return control


def abandon(group: dist.ProcessGroup, reason: str) -> None:
    """Stay out of the next piece of work by the ranks of `group`. They raise with `reason`."""
    _find_or_make(group).abandon(reason)


def _find_or_make(group: dist.ProcessGroup) -> ControlGroup:
    for known in list(_groups):
        if compat.is_destroyed(known) and (stale := _groups.pop(known, None)):
            stale.close()
    return _groups.get(group) or _groups.setdefault(group, ControlGroup(group))


@atexit.register
def _close_all() -> None:
    while _groups:
        _groups.popitem()[1].close()


def _disown_all() -> None:
    _inherited.extend(_groups.values())
    _groups.clear()


os.register_at_fork(after_in_child=_disown_all)
