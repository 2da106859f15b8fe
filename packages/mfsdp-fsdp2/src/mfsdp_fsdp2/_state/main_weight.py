"""A rank's shard of a group's weights: the memory behind the sharded parameters."""

from __future__ import annotations

import operator
import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch
from mfsdp_comm import DBuffer
from mfsdp_layout import GlobalLayout

from .. import _compat as compat
from .._device.mesh import DataParallel
from .flat_shard import FlatShard
from .parameter import ManagedParameter
from .settings import Settings

_SHARDED = operator.attrgetter("sharded")


class _Steps(threading.local):
    """The steps of all optimizers, even of those that hold no sharded parameter.

    One that keeps fp32 copies may write them back through local tensors, and move no counter.
    Each thread has its own record, since another's steps come at different moments on each rank.
    """

    last: object = None

    def note(self) -> None:
        self.last = object()


any_steps = _Steps()


class Stamp(NamedTuple):
    """Changes whenever the weights may have: by an optimizer, in place, or through `to_local()`."""

    last_step: object
    counters: tuple[int, ...]
    addresses: list[int] | None  # None while the parameters are the shard's own views
    last_step_of_any: object  # counts only while the weights are exposed


class MainWeight:
    """Keeps a group's sharded parameters in one FlatShard, and copes when the user rebinds them."""

    def __init__(
        self,
        layout: GlobalLayout,
        parameters: Sequence[ManagedParameter],
        mesh: DataParallel,
        settings: Settings,
    ) -> None:
        self._layout, self._parameters = layout, parameters
        self._mesh, self._settings = mesh, settings
        self.shard: FlatShard | None = None
        self.is_captured = False
        self._has_stock = any(each.is_stock for each in parameters)
        # A subclass keeps its values in its own way, so its group has no FlatShard.
        self._is_subclass = parameters[0].extension is not None
        self._last_step = object()

    def note_step(self) -> None:
        """Optimizer kernels that write through raw pointers move no version counter."""
        self._last_step = object()

    def mark_captured(self) -> None:
        """A CUDA graph's replays change the weights unseen, so no two stamps may be equal."""
        self.is_captured = True

    def pack(self) -> None:
        """Move the parameters into one buffer, unless they are there, or on another device."""
        if self._is_subclass:
            return
        sharded = [each.sharded for each in self._parameters]
        dtypes = {tensor.dtype for tensor in sharded}
        home = self._settings.home(self._mesh.device).type
        if not self._mesh.axes or len(dtypes) > 1 or any(t.device.type != home for t in sharded):
            self.shard = None
        elif self.shard is None or not self._is_packed() or self.shard.flat.dtype not in dtypes:
            # Always new memory: the user may hold an alias of the old values.
            shard = FlatShard(
                self._layout, self._parameters, self._mesh, dtypes.pop(), self._settings
            )
            if self._has_stock:
                shard.separate_storages()
            compat.foreach_copy(shard.locals, self._locals())
            for tensor, local in zip(sharded, shard.locals, strict=True):
                compat.set_local_tensor(tensor, local)
            self.shard = shard
        else:
            for tensor, local in zip(sharded, self.shard.locals, strict=True):
                compat.set_local_tensor(tensor, local)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._memory())

    def unify_replicas(self) -> None:
        """They may have been initialized from different seeds. Collective."""
        for each in self._memory():
            self._mesh.take_first_rank(each, first_axis=self._mesh.depth)

    def copy_into(self, target: DBuffer, stamp: Stamp) -> None:
        if self.shard is not None and self.shard.matches_layout and stamp.addresses is None:
            target.copy_(self.shard.buffer)
            return
        for parameter, local in zip(self._parameters, self._locals(), strict=True):
            parameter.local_rows(target).copy_(local, non_blocking=True)

    def stamp(self) -> Stamp:
        watched, packed = self._watched()
        counters = (*compat.versions(watched), *map(compat.local_accesses, watched))
        if self._has_stock:  # a stock DTensor's operations move its counter, not its local one's
            counters += (*compat.versions(map(_SHARDED, self._parameters)), compat.list_edits())
        if self._is_subclass:
            inner = self._memory()
            counters += (*compat.versions(inner), *map(compat.local_accesses, inner))
        last_step = object() if self.is_captured else self._last_step
        addresses = None if packed else _addresses(self._memory() if self._is_subclass else watched)
        return Stamp(last_step, counters, addresses, any_steps.last)

    def has_changed(self, since: Stamp) -> bool:
        now = self.stamp()
        # A device's backward runs on a thread that has seen no step.
        any_step = now.last_step_of_any not in (None, since.last_step_of_any)
        return now[:-1] != since[:-1] or (any_step and self.is_exposed)

    @property
    def is_exposed(self) -> bool:
        """Whether the user has ever taken one of its local tensors. A stock DTensor never tells."""
        return self._has_stock or any(map(compat.is_exposed, self._watched()[0]))

    def mark_exposed(self) -> None:
        compat.mark_exposed(self._parameters[0].local)

    def _memory(self) -> list[torch.Tensor]:
        if self._is_subclass:
            return [inner for each in self._locals() for inner in compat.inner_tensors(each)]
        return [self.shard.flat] if self.shard else []

    def _watched(self) -> tuple[list[torch.Tensor], bool]:
        """The local tensors whose counters matter, and whether all are the shard's own views."""
        locals_ = self._locals()
        packed = self.shard is not None and all(map(operator.is_, locals_, self.shard.locals))
        are_views = packed and not self._has_stock  # which share their buffer's counters
        return locals_[:1] if are_views else locals_, packed

    def _locals(self) -> list[torch.Tensor]:
        return compat.local_tensors([*map(_SHARDED, self._parameters)])

    def _is_packed(self) -> bool:
        shard = self.shard
        return shard is not None and _addresses(self._locals()) == _addresses(shard.locals)


def _addresses(tensors: list[torch.Tensor]) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]
