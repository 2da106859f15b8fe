"""The memory behind a group's sharded parameters, or behind their gradients."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from mfsdp_comm import DBuffer
from mfsdp_layout import GlobalLayout

from .._device.mesh import DataParallel
from .parameter import ManagedParameter
from .settings import Settings


class FlatShard:
    """One flat buffer in the layout's sharded state, and each parameter's rows within it."""

    def __init__(
        self,
        layout: GlobalLayout,
        parameters: Sequence[ManagedParameter],
        mesh: DataParallel,
        dtype: torch.dtype,
        settings: Settings,
    ) -> None:
        states = mesh.sharded_states
        self.flat = torch.zeros(
            DBuffer.numel(layout, mesh.axes, states),
            dtype=dtype,
            device=settings.home(mesh.device),
            pin_memory=settings.pin_memory and mesh.device.type != "cpu",
        )
        self.buffer = DBuffer(layout, mesh.axes, states, self.flat)
        self.locals = [self.buffer.tensor(each.key).view(each.local_shape) for each in parameters]
        # Rows cut along another dimension are stored in the parameter's order, not the layout's.
        self.matches_layout = not any(each.dim for each in parameters)

    def separate_storages(self) -> None:
        """Keeps the memory. Stock DTensors within one storage cannot be copied, and look tied."""
        for index, view in enumerate(self.locals):
            start = view.storage_offset() * view.itemsize
            storage = view.untyped_storage()[start : start + view.nbytes]
            self.locals[index] = view.new_empty(0).set_(storage, 0, view.shape, view.stride())
