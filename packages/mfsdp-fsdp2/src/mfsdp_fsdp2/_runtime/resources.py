"""What the models on one process group share."""

from __future__ import annotations

import weakref

import torch
from mfsdp_comm import Backend
from mfsdp_comm.control import Control

from .._device.slots import SlotPool
from .._device.streams import Streams
from .._device.transient_slots import new_pool
from .._setup.groups import OwnerLoads


class Resources:
    def __init__(self) -> None:
        self.owner_loads: OwnerLoads = {}
        self._streams: dict[torch.device, Streams] = {}
        self._pools: weakref.WeakValueDictionary[Backend, SlotPool] = weakref.WeakValueDictionary()
        self._models = 0

    def absorb(self, other: Resources) -> None:
        self.owner_loads = other.owner_loads | self.owner_loads
        self._streams = other._streams | self._streams
        self._pools.update(other._pools)
        self._models = max(self._models, other._models)

    def streams(self, device: torch.device) -> Streams:
        if device not in self._streams:
            self._streams[device] = Streams(device)
        return self._streams[device]

    def pool(self, backend: Backend) -> SlotPool:
        """The backend's pool; a new one unless a model on every rank still holds it. Collective."""
        pool = self._pools.get(backend)
        is_missing = pool is None or pool.is_captured
        if Control(backend).union(is_missing, "set-up of the slots") or pool is None:
            pool = self._pools[backend] = new_pool(backend)
        return pool

    def model_suffix(self, control: Control) -> str:
        """Tells apart the operations of two models whose modules have equal names. Collective."""
        counts = control.gather(self._models, "set-up of the model")
        self._models = 1 + max(count for count, _ in counts)
        return f" in model {self._models}" if self._models > 1 else ""
