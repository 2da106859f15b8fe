"""The connection over which a group's ranks agree, vote, and send CPU tensors.

It is a gloo group of our own. So it never meets the job's messages, it works in a job that has
only NCCL, and after a fault it can be cut and made anew without harm to the job's groups.
"""

import atexit
import contextlib
import json
import os
import struct
import time
from collections.abc import Callable, Collection, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from . import _torch_compat as compat
from ._errors import LayoutError, ReshardError, by_rank, some
from ._outboxes import Outboxes
from ._recall import Recall

T = TypeVar("T")

_INLINE_BYTES = 248
_FRAME = struct.Struct(f"<Q{_INLINE_BYTES}s")
_UNANSWERED_TAG = 1
_MAX_REASON_CHARACTERS = 2000
_LONGEST_SLEEP, _PROBE_SECONDS = 0.005, 0.25

_lines: dict[dist.ProcessGroup, "Line"] = {}
# A forked child must never destroy its copy of a gloo group: that joins threads it does not have.
_inherited: list["Line"] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited.extend(_lines.values()))


def line_of(group: dist.ProcessGroup | None) -> "Line":
    """The line of `group`, by default the world. Collective."""
    if not dist.is_initialized():
        raise ReshardError("There is no process group. Call init_process_group first.")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup) or compat.is_destroyed(group):
        raise LayoutError(
            f"group must be a live process group that rank {dist.get_rank()} belongs to, not "
            f"{group!r}. Ranks outside a group make no call."
        )
    for destroyed in [known for known in _lines if compat.is_destroyed(known)]:
        _lines[destroyed].close()
    if group not in _lines:
        _lines[group] = Line(group)
    return _lines[group]


@atexit.register
def _close_all() -> None:
    for line in list(_lines.values()):
        line.close()


class Line:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank = group, group.rank()
        self.global_ranks = dist.get_process_group_ranks(group)
        self.plans: dict[str, Any] = {}
        """The latest transfer plans by digest, oldest first."""
        self.recall = Recall(self.global_ranks)
        self.outboxes = Outboxes()
        store = compat.store_of(group)
        # Counted in the store, which can outlive this process's groups and keeps their old keys.
        generation = store.add(f"mfsdp-reshard/generation/{self.rank}", 1)
        self._store = compat.PrefixStore(f"mfsdp-reshard/{generation}", store)
        try:
            self.gloo = compat.new_private_group(group, self._store)
        except RuntimeError as error:
            raise ReshardError(
                "Could not connect the ranks over gloo. Every rank of the group must make the "
                f"call; between hosts, GLOO_SOCKET_IFNAME may have to name the interface. {error}"
            ) from error

    def vote(self, stage: str, action: Callable[[], T]) -> T:
        """Run `action` on every rank. If it raises on any, raise on all."""
        return self.poll(stage, lambda: (action(), None))[0]

    def poll(self, stage: str, action: Callable[[], tuple[T, Any]]) -> tuple[T, list[Any]]:
        """Like `vote`, for an action that returns a result to keep and a JSON value to share."""
        failure = None
        with self.guard():
            try:
                result, shared = action()
                ballot = json.dumps([stage, None, shared])
            except Exception as error:
                if self.is_cut:
                    raise
                failure = error
                ballot = json.dumps([stage, isinstance(error, LayoutError), _reason(error)])
            ballots = [json.loads(each) for each in self.exchange(ballot.encode())]
        try:
            self._count(stage, ballots, failure)
        finally:
            del failure  # Its traceback holds this frame, and the action's tensors.
        return result, [shared for _, _, shared in ballots]

    def exchange(self, payload: bytes) -> list[bytes]:
        """Every rank's payload."""
        with self.guard():
            frames = [_FRAME.unpack(f) for f in self._gather(_FRAME.pack(len(payload), payload))]
            longest = max(size for size, _ in frames)
            if longest <= _INLINE_BYTES:
                return [inline[:size] for size, inline in frames]
            padded = self._gather(payload.ljust(longest))
            return [each[:size] for each, (size, _) in zip(padded, frames, strict=True)]

    def wait_for(self, peers: Collection[int], is_done: Callable[[], bool]) -> None:
        """Poll for something that `peers` do. Raises if one has left, or at the group's timeout."""
        started = probed = time.monotonic()
        while not is_done():
            now = time.monotonic()
            time.sleep(min((now - started) / 16, _LONGEST_SLEEP))
            if now - probed > _PROBE_SECONDS:
                probed = now
                for peer in peers:
                    self._listen_in_vain(peer)
                if now - started > compat.timeout_of(self.group).total_seconds():
                    ranks = some(f"rank {self.global_ranks[peer]}" for peer in sorted(peers))
                    raise TimeoutError(f"Timed out waiting for {ranks}.")

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """An error in here leaves ranks out of step, so it cuts the line and they all raise."""
        try:
            yield
        except BaseException as error:
            if self.is_cut:
                raise
            first = self._cut(f"rank {self.global_ranks[self.rank]}: {_reason(error)}")
            if not isinstance(error, Exception):
                raise
            raise ReshardError(
                f"Resharding was cut short; the source is unchanged. The first error was on {first}"
                "\nIf it tells of a timeout or a closed connection, look for a rank that is stuck "
                "or has died."
            ) from error

    @property
    def is_cut(self) -> bool:
        return _lines.get(self.group) is not self

    def close(self) -> None:
        self.plans.clear()
        self.outboxes.close()
        del _lines[self.group]
        compat.forget_private_group(self.gloo)

    def _cut(self, reason: str) -> str:
        """Wake every peer that waits for us, and return the first reason that any rank gave."""
        with contextlib.suppress(RuntimeError):  # The store may have died with its rank.
            reason = self._store.compare_set("first-error", "", reason).decode()
        # Gloo has no abort, but a wait that times out closes all of the group's connections.
        for peer in range(len(self.global_ranks)):
            if peer != self.rank:
                with contextlib.suppress(RuntimeError):
                    self._listen_in_vain(peer).wait(timedelta(milliseconds=1))
        self.close()
        return reason

    def _listen_in_vain(self, peer: int) -> Any:
        """Post a receive that nobody answers. It raises if the connection is closed."""
        return self.gloo.recv([torch.empty(1, device="cpu")], peer, _UNANSWERED_TAG)

    def _gather(self, payload: bytes) -> list[bytes]:
        gathered = torch.empty(
            len(self.global_ranks), len(payload), dtype=torch.uint8, device="cpu"
        )
        ours = torch.frombuffer(bytearray(payload), dtype=torch.uint8)
        self.gloo.allgather([list(gathered)], [ours]).wait()
        return [row.tobytes() for row in gathered.numpy()]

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


def _reason(error: BaseException) -> str:
    text = str(error) if isinstance(error, LayoutError) else f"{type(error).__name__}: {error}"
    return text[:_MAX_REASON_CHARACTERS].encode(errors="backslashreplace").decode()
