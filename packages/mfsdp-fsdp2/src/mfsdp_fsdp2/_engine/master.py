"""A rank's shard of a group: the memory behind the sharded parameters."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from mfsdp_comm import DBuffer
from mfsdp_layout import GlobalLayout

from .. import _torch_compat as compat
from .mesh import DataParallel
from .parameter import ManagedParameter
from .settings import Settings


class Shard:
    """One flat buffer in the layout's sharded state, and each parameter's rows within it."""

    def __init__(
        self,
        layout: GlobalLayout,
        parameters: Sequence[ManagedParameter],
        mesh: DataParallel,
        dtype: torch.dtype,
        settings: Settings,
    ) -> None:
        states = mesh.states(mesh.depth)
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


class Master:
    """Keeps a group's sharded parameters in one Shard, and copes when the user rebinds them."""

    def __init__(
        self,
        layout: GlobalLayout,
        parameters: Sequence[ManagedParameter],
        mesh: DataParallel,
        settings: Settings,
    ) -> None:
        self._layout, self._parameters = layout, parameters
        self._mesh, self._settings = mesh, settings
        self.shard: Shard | None = None
        self._addresses: list[int] = []

    def pack(self) -> None:
        """Move the parameters into one buffer, unless they are there or not all are real yet."""
        sharded = [each.sharded for each in self._parameters]
        dtypes = {tensor.dtype for tensor in sharded}
        if not self._mesh.axes or any(tensor.is_meta for tensor in sharded) or len(dtypes) > 1:
            self.shard = None
        elif self.shard is None or not self._is_packed() or self.shard.flat.dtype not in dtypes:
            # Always new memory: the user may hold an alias of the old values.
            shard = Shard(self._layout, self._parameters, self._mesh, dtypes.pop(), self._settings)
            compat.foreach_copy(shard.locals, self._locals())
            for tensor, local in zip(sharded, shard.locals, strict=True):
                tensor._local_tensor = local
            self.shard = shard
            self._addresses = [local.data_ptr() for local in shard.locals]

    def copy_into(self, target: DBuffer) -> None:
        if self.shard is not None and self.shard.matches_layout and self._is_packed():
            target.copy_(self.shard.buffer)
            return
        for parameter, local in zip(self._parameters, self._locals(), strict=True):
            parameter.local_rows(target).copy_(local, non_blocking=True)

    def stamp(self) -> tuple[object, ...]:
        """Changes whenever PyTorch sees a parameter modified or rebound."""
        locals_ = self._locals()
        return compat.versions(locals_), [local.data_ptr() for local in locals_]

    def _locals(self) -> list[torch.Tensor]:
        return [each.sharded._local_tensor for each in self._parameters]

    def _is_packed(self) -> bool:
        addresses = [each.sharded._local_tensor.data_ptr() for each in self._parameters]
        return addresses == self._addresses
