"""Working out why a peer is not coming."""

import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from mfsdp_comm import _errors
from mfsdp_comm._backoff import Backoff
from mfsdp_comm._compat import blocking_group, collectives_issued
from mfsdp_comm._shm.control_block import DONE, ISSUED, STUCK, ControlBlock
from mfsdp_comm.thread_support import innermost_frames

_WATCH_SECONDS = 1.0
_DEADLOCK_SECONDS = 3.0


class Process(NamedTuple):
    """The start time tells a process from a later one with the same id."""

    pid: int
    started: str | None

    @classmethod
    def find(cls, pid: int) -> "Process":
        try:
            # The fields that follow the command's name, which may hold any character.
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        except (FileNotFoundError, ProcessLookupError):
            return cls(pid, None)
        return cls(pid, None if fields[0] in (b"Z", b"X") else fields[19].decode())

    def is_running(self) -> bool:
        return self.started is not None and Process.find(self.pid) == self


class Faults:
    """Checks that raise when an operation can no longer finish. `index` is its position."""

    def __init__(
        self, control: ControlBlock, group: dist.ProcessGroup, processes: Sequence[Process]
    ) -> None:
        self.thread = threading.get_ident()  # The one that used the backend last.
        self._control = control
        self._group = group
        self._processes = processes
        self._global_ranks = dist.get_process_group_ranks(group)
        self._stopped = threading.Event()
        if control.peers:
            arguments = (weakref.ref(self), self._stopped)
            threading.Thread(target=_watch, args=arguments, name="mfsdp-shm", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def check_headers(self, index: int, header: bytes) -> None:
        """Compare with the peers that have got as far. Their notes last until we are done."""
        control = self._control
        headers = {
            self._global_ranks[rank]: (
                header if rank == control.rank else control.note(rank, index).header
            )
            for rank in range(len(self._global_ranks))
            if rank == control.rank or control.words[rank][ISSUED] > index
        }
        if len(set(headers.values())) > 1:
            raise _errors.mismatch(headers)

    def check_no_abort(self, header: bytes) -> None:
        """After reading peers' buffers: one that has aborted may have overwritten its own."""
        for peer, reason in self._control.departures().items():
            if reason is not None:
                raise _errors.peer_left(self._global_ranks[peer], reason, header)

    def check_blocked(
        self, index: int, header: bytes, condition: tuple[int, int], backoff: Backoff
    ) -> None:
        """Pause, then raise if the peers that have not met `condition` never will."""
        check_due = backoff.pause()
        departures = self._control.departures()
        if not (departures or check_due):
            return
        # Found before the counters are read: a peer may finish its part and then exit.
        lost = {p for p in self._control.peers if check_due and not self._is_running(p)}
        if self._control.own_words[DONE] == index:
            self.check_headers(index, header)
        behind = self._control.behind(*condition)
        if lost := lost.intersection(behind).difference(departures):
            raise _errors.peer_gone(self._names(sorted(lost)), header)
        for peer in self._control.behind(DONE, index + 1):
            if peer in departures and behind:
                raise _errors.peer_left(self._global_ranks[peer], departures[peer], header)
        if check_due and behind:
            self._check_stalled(behind, header, backoff)

    def _check_stalled(self, behind: list[int], header: bytes, backoff: Backoff) -> None:
        if timeout := backoff.expired_timeout():
            raise _errors.stalled(self._names(behind), header, timeout)
        stuck = [peer for peer in behind if self._waits_for_us_in_torch(peer)]
        if stuck and backoff.waited > _DEADLOCK_SECONDS:
            doing = {self._global_ranks[self._control.rank]: header}
            elsewhere = b"a torch.distributed collective, such as barrier()"
            raise _errors.mismatch(doing | dict.fromkeys(self._names(stuck), elsewhere))

    def _is_running(self, peer: int) -> bool:
        return self._processes[peer].is_running()

    def _names(self, peers: Sequence[int]) -> list[int]:
        return [self._global_ranks[peer] for peer in peers]

    # STUCK holds the number of the collective that a rank sits in: positive on the backend's
    # group, negative on the world.

    def publish_torch_collective(self) -> None:
        frame = innermost_frames().get(self.thread)
        group = None if frame is None else blocking_group(frame)
        number = 0
        if group is self._group:
            number = collectives_issued(group)
        elif group is not None and group is dist.group.WORLD:
            number = -collectives_issued(group)
        self._control.own_words[STUCK] = number

    def _waits_for_us_in_torch(self, peer: int) -> bool:
        """A collective that needs every rank, and that we have not issued, is a sure deadlock."""
        number = self._control.words[peer][STUCK]
        group = self._group if number > 0 else dist.group.WORLD
        return number != 0 and group is not None and abs(number) > collectives_issued(group)


def _watch(reference: "weakref.ref[Faults]", stopped: threading.Event) -> None:
    """A rank that is blocked inside torch cannot say so itself."""
    while not stopped.wait(_WATCH_SECONDS):
        faults = reference()
        if faults is None:
            return
        faults.publish_torch_collective()
        del faults
