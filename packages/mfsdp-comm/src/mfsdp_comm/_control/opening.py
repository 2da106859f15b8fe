"""Opening backends on several groups, as a step that any rank may drop out of."""

import contextvars
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch.distributed as dist

from mfsdp_comm import _errors
from mfsdp_comm._backoff import call_with_check
from mfsdp_comm._control.channel import Channel
from mfsdp_comm._control.group import ControlGroup, control_group, stand_in_channels

_T = TypeVar("_T")


class Opening:
    """Has backends open over channels of their own, so that a failure leaves nothing out of step.

    Every rank calls the methods in this order, and all must have finished one before any starts
    the next. `groups` are those that this rank will open backends on.
    """

    def __init__(self, groups: Iterable[dist.ProcessGroup]) -> None:
        """Connect the groups' ranks. Collective."""
        self._controls = [control_group(group) for group in groups]
        self._channels: dict[ControlGroup, Channel] = {}
        self.last_number = max((each.last_number for each in self._controls), default=-1)

    def reserve(self, last_number: int) -> None:
        """Make the channels, given the highest `last_number` of all ranks. Local."""
        self._channels = {each: each.channel_after(last_number) for each in self._controls}

    def run(self, action: Callable[[], _T]) -> _T:
        """If `action` raises on one rank, it raises on those that wait for that rank."""
        context = contextvars.copy_context()
        context.run(stand_in_channels.set, self._channels)
        try:
            return context.run(call_with_check, self._raise_if_failed, action)
        except BaseException as error:
            for channel in self._channels.values():
                channel.leave(_errors.describe(error))
            raise

    def _raise_if_failed(self) -> None:
        for channel in self._channels.values():
            channel.raise_if_lost_or_aborted(b"opening a backend")
