"""How ranks agree on small values."""

import itertools
import json
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mfsdp_comm import _errors
from mfsdp_comm._backend import Backend
from mfsdp_comm._backoff import Backoff, call_with_check
from mfsdp_comm._control.decision import Decision
from mfsdp_comm._control.generation import fresh_store
from mfsdp_comm._control.group import abandon, control_group
from mfsdp_comm._control.opening import Opening
from mfsdp_comm._control.time_limit import call_store
from mfsdp_comm._errors import CommunicationError
from mfsdp_comm._masks import digest_of
from mfsdp_comm._operation import make_header

__all__ = [
    "Control",
    "Decision",
    "GroupChannel",
    "Opening",
    "abandon",
    "call_store",
    "call_with_check",
    "first_difference",
    "fresh_store",
    "name_ranks",
]

_T = TypeVar("_T")


class GroupChannel:
    """For one piece of work by the ranks of a process group, where there is no backend.

    It runs on the group's control group, in order with the opening of backends and with other
    such work. After an error it stays broken; make another. The first for a group is collective.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._control = control_group(group)
        self._channel = self._control.common_channel()
        self.group, self.global_ranks = group, self._channel.global_ranks

    @property
    def usable(self) -> bool:
        return self._channel.usable

    def exchange(self, payload: bytes, *, tag: str = "") -> list[bytes]:
        """Every rank's `payload`, by rank."""
        return self._channel.exchange(payload, make_header("exchange", tag))

    def check_in_step(self, device: torch.device) -> None:
        """Raise if a backend's fault left the process group unusable for `device`. Collective."""
        self._control.check_in_step(self._channel, device)

    def connect(self, peers: Collection[int], tag: str) -> Any:
        """A new gloo backend that reaches only `peers`, which must list this rank. Collective."""
        return self._control.connect(self._channel, peers, make_header("connecting", tag))

    def wait_for(self, peers: Collection[int], done: Callable[[], bool], tag: str) -> None:
        """Poll for something that `peers` do. Raises on any rank's fault, or at the timeout."""
        backoff = Backoff(self.group, 0)
        while not done():
            if backoff.pause():
                self._channel.raise_if_lost_or_aborted(tag.encode())
                if timeout := backoff.expired_timeout():
                    ranks = _errors.name_ranks(self.global_ranks[peer] for peer in sorted(peers))
                    raise CommunicationError(
                        f"Timed out waiting for {ranks} in {tag}, after {timeout:g} s."
                    )

    def watch(self, action: Callable[[], _T], tag: str) -> _T:
        """Run `action`, whose waits on other channels raise at any rank's fault on this one."""
        return call_with_check(lambda: self._channel.raise_if_lost_or_aborted(tag.encode()), action)

    def new_decision(self) -> Decision:
        """Local. Every rank must ask between the same two exchanges, and at most once."""
        return self._control.new_decision(self._channel)

    def abort(self, reason: str) -> None:
        """Break the channel, so that peers waiting for this rank raise with `reason`."""
        self._channel.leave(reason)

    def first_failure(self, reason: str) -> str:
        """The first `reason` that any rank gave here, for faults that outrun the news of them."""
        return self._control.first_failure(self._channel, reason)

    def _check_usable(self) -> None:
        """The channel checks this itself."""

    def _union(self, mask: int, digest: bytes, header: bytes) -> int | None:
        return self._channel.union(mask, digest, header)


class Control:
    """The ranks that `axes` span, as the axes of a mesh. With none, this rank alone.

    Every method is collective, and is ordered with the axes' other operations. `tag` says in
    words what a call is for; ranks compare it, and errors quote it.
    """

    def __init__(self, *axes: Backend | GroupChannel) -> None:
        self._axes = axes
        self.size = math.prod(len(axis.global_ranks) for axis in axes)

    @classmethod
    def of(cls, group: dist.ProcessGroup | None = None) -> "Control":
        """The ranks of `group`, by default the world, with no backend. Use it for one task."""
        group = dist.group.WORLD if group is None else group
        if group is None:
            raise CommunicationError("There is no process group. Call init_process_group first.")
        return cls(GroupChannel(group))

    def gather(self, value: Any, tag: str) -> list[tuple[Any, list[int]]]:
        """Each distinct JSON value that ranks gave, with their global ranks, lowest first."""
        own = json.dumps(value)
        senders = self._along_all_axes(lambda: self._senders(own, tag))
        answers = [(json.loads(text), sorted(ranks)) for text, ranks in senders.items()]
        return sorted(answers, key=lambda answer: answer[1])

    def union(self, mask: int, tag: str, digest: int = 0) -> int | None:
        """The OR of all ranks' masks, or None on every rank if their digests differ.

        On the `torch` backend and its subclasses, a rank's work does not grow with the world.
        """
        if mask < 0:
            raise ValueError(f"`mask` must not be negative, but is {mask}.")
        return self._along_all_axes(lambda: self._union(mask, tag, digest))

    def agree(
        self,
        properties: Sequence[tuple[str, str]],
        tag: str,
        cure: str,
        kind: type[Exception] = ValueError,
    ) -> None:
        """Raise on every rank unless all have the same (subject, text) pairs, in the same order."""
        digest = digest_of(json.dumps(properties).encode())
        if self.union(0, tag, int.from_bytes(digest, "little")) is None:
            raise kind(f"{first_difference(self.gather(properties, tag))} {cure}")

    def raise_together(self, error: Exception | None, tag: str) -> None:
        """Raise on every rank if any has an error."""
        if not self.union(error is not None, tag):
            return
        report = None if error is None else [isinstance(error, ValueError), str(error)]
        (is_value_error, message), ranks = next(a for a in self.gather(report, tag) if a[0])
        if error is not None and len(ranks) == self.size:
            raise error
        kind = ValueError if is_value_error else RuntimeError
        raise kind(f"On {name_ranks(ranks)}: {message}") from error

    def _along_all_axes(self, collective: Callable[[], _T]) -> _T:
        """A rank that stops on one axis would leave the ranks on the next one waiting."""
        try:
            return collective()
        except BaseException as error:
            for axis in self._axes if self.size > 1 else ():
                axis.abort(_errors.describe(error))
            raise

    def _senders(self, own: str, tag: str) -> dict[str, list[int]]:
        if not self._axes:
            return {own: [dist.get_rank()]}
        first, *others = self._axes
        senders: dict[str, list[int]] = {}
        received = first.exchange(own.encode(), tag=tag)
        for rank, payload in zip(first.global_ranks, received, strict=True):
            senders.setdefault(payload.decode(), []).append(rank)
        for axis in others:
            received, senders = axis.exchange(json.dumps(senders).encode(), tag=tag), {}
            for payload in received:
                for text, ranks in json.loads(payload).items():
                    senders.setdefault(text, []).extend(ranks)
        return senders

    def _union(self, mask: int, tag: str, digest: int) -> int | None:
        # Errors call this an exchange, but the space keeps it from ever pairing with a real one.
        header = make_header("exchange", tag) + b" "
        short = digest_of(b"%x" % digest)
        flagged = mask << 1  # The lowest bit tells later axes that digests differed on this one.
        for axis in self._axes:
            axis._check_usable()
            total = axis._union(flagged, short, header)
            flagged = 1 if total is None else total
        return None if flagged & 1 else flagged >> 1


def first_difference(answers: Sequence[tuple[Any, list[int]]]) -> str:
    """Where two lists of (subject, text) from `Control.gather` first differ, as a sentence."""
    (ours, our_ranks), (theirs, their_ranks) = answers[:2]
    first, second = name_ranks(our_ranks), name_ranks(their_ranks)
    for one, other in itertools.zip_longest(ours, theirs, fillvalue=["nothing", ""]):
        if one[0] != other[0]:
            return f"Ranks disagree: {first} has {one[0]} where {second} has {other[0]}."
        if one[1] != other[1]:
            return f"Ranks disagree on {one[0]}: {first} has {one[1]}, {second} has {other[1]}."
    raise AssertionError("The answers are equal.")


def name_ranks(ranks: Sequence[int]) -> str:
    """'rank 2', or 'rank 2 (like 3 more)' for ranks that gave the same answer."""
    others = f" (like {len(ranks) - 1} more)" if len(ranks) > 1 else ""
    return f"rank {ranks[0]}{others}"
