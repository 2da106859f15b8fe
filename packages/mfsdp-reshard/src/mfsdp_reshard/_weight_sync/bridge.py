"""The process group that spans two jobs: the trainer's ranks, then the server's."""

from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch.distributed as dist
from mfsdp_comm import CommunicationError
from mfsdp_comm.control import call_with_check

from .. import _compat as compat
from .._coordinator import Coordinator, coordinator_of
from .._errors import LayoutError, ReshardError
from .heartbeat import Heartbeat

T = TypeVar("T")


class Terms(NamedTuple):
    """What two jobs have settled on."""

    ticket: int
    trainers: int
    servers: int
    transport: str | None
    """Such as "cuda:nccl", if both jobs have it."""

    def __str__(self) -> str:
        return (
            f"Here the trainer's {self.trainers} ranks come first, so the server's first rank is "
            f"rank {self.trainers}."
        )


class Bridge:
    """It serves until its first fault. `connect` opens a connection to the trainer's store."""

    def __init__(
        self, connect: Callable[[], compat.Store], terms: Terms, rank: int, timeout: timedelta
    ) -> None:
        self.terms, self._rank, self._timeout = terms, rank, timeout
        self._store = compat.PrefixStore(f"{terms.ticket}/group", connect())
        self._coordinator: Coordinator | None = None
        self._group: dist.ProcessGroup | None = None
        self._is_busy = False
        beats = compat.PrefixStore(f"{terms.ticket}/heartbeat", connect())
        self._heartbeat = Heartbeat(beats, rank, terms.trainers + terms.servers, self._interrupt)

    def run(self, action: Callable[[Coordinator], T]) -> T:
        """Call `action` with the coordinator of both jobs, and raise if a rank goes silent."""
        self._is_busy = True
        try:
            return call_with_check(self._heartbeat.check, lambda: self._run(action))
        except LayoutError:
            raise
        except ReshardError as error:
            try:
                self._heartbeat.check()
            except CommunicationError as silence:
                raise ReshardError(str(silence)) from error
            raise
        finally:
            self._is_busy = False

    def close(self) -> None:
        self._heartbeat.stop()
        if self._coordinator is not None:
            self._coordinator.leave("the weight sync was closed")
        if self._group is not None:
            compat.end_joint_group(self._group)
        self._coordinator = self._group = None

    def _run(self, action: Callable[[Coordinator], T]) -> T:
        if self._coordinator is None:
            size = self.terms.trainers + self.terms.servers
            self._group = compat.new_joint_group(
                self._store, self._rank, size, self._timeout, self.terms.transport
            )
            self._coordinator = coordinator_of(self._group)
        with self._coordinator.abort_unless_agreed():
            return action(self._coordinator)

    def _interrupt(self) -> None:
        if self._is_busy and (coordinator := self._coordinator) is not None:
            coordinator.cut_connections()
