"""Waits for messages between accelerators without blocking on them.

NCCL does not fail an operation whose peer has died, and nothing wakes a host that waits for it.
So the host polls, and watches the peers meanwhile.
"""

import contextlib
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from . import _compat as compat
from ._coordinator import Coordinator


class DeviceWaits:
    """The host stays at most `lead` batches ahead, since a full launch queue blocks it too."""

    def __init__(self, coordinator: Coordinator, device: torch.device, lead: int) -> None:
        self._coordinator, self._device, self._lead = coordinator, device, lead
        self._pending: deque[tuple[Sequence[Any], Collection[int]]] = deque()

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Connects the group, and at the end waits for all that is pending."""
        group = self._coordinator.group
        try:
            # NCCL connects on a group's first call, which all of its ranks must make.
            work = dist.all_reduce(torch.zeros(1, device=self._device), group=group, async_op=True)
            self.add([work], set(range(group.size())) - {self._coordinator.rank})
            yield
            self._keep_only(0)
        except BaseException:
            # Its unmatched messages would block the device for good, and any save with it.
            compat.abort(group, self._device)
            raise

    def add(self, works: Sequence[Any], peers: Collection[int]) -> None:
        """Order the current stream after `works`."""
        self._pending.append((works, peers))
        self._keep_only(self._lead)
        for work in works:
            work.wait()

    def _keep_only(self, count: int) -> None:
        while len(self._pending) > count:
            works, peers = self._pending.popleft()
            for work in works:
                self._coordinator.wait_for(peers, work.is_completed)
                work.wait()  # A failed operation counts as completed. This raises its error.
