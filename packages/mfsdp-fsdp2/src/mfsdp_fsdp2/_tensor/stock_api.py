"""Makes PyTorch's own DTensor functions right when they are given one of our placements.

They would take it for an even `Shard`, and silently pick other rows. Optimizers would also load
another rank's rows. Any other call goes through.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
    empty,
    rand,
    randn,
)

from .. import _compat as compat
from .placements import sharding_for, sharding_in
from .sharding import EVEN_CURE, RowShard, Sharding
from .tensor import ShardedDTensor, shard_like, whole_of
from .unpickled import check_loaded


def _distribute(
    original: Callable[..., DTensor],
    tensor: torch.Tensor,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    **options: Any,
) -> DTensor:
    known = sharding_in(placements or ())
    if known is None or isinstance(tensor, DTensor):
        return original(tensor, device_mesh, placements, **options)
    if not known.has_rows_of(tensor.shape):  # then PyTorch's even chunks are as good as any
        even = [Shard(p.dim) if isinstance(p, RowShard) else p for p in placements or ()]
        return original(tensor, device_mesh, even, **options)
    sharding = sharding_for(device_mesh or known.mesh, placements or (), tensor.shape)
    # A broadcast would overwrite the caller's tensor.
    source = tensor.detach() if options.get("src_data_rank", 0) is None else tensor.detach().clone()
    whole = original(source, sharding.mesh, [Replicate()] * sharding.mesh.ndim, **options)
    local = compat.local_tensor(whole)
    local = sharding.local_copy(local) if sharding.is_member else local.view(sharding.local_shape)
    result = ShardedDTensor(local, sharding)
    result.requires_grad = tensor.requires_grad
    return result


def _from_local(
    original: Callable[..., DTensor],
    local_tensor: torch.Tensor,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    **options: Any,
) -> DTensor:
    known = sharding_in(placements or ())
    if known is not None and options.get("shape") is None:
        # PyTorch would multiply this rank's rows by the number of ranks.
        lengths = {cut.dim: known.shape[cut.dim] for cut in known.cuts if known.shape}
        sizes = [lengths.get(dim, size) for dim, size in enumerate(local_tensor.shape)]
        whole = Sharding(known.mesh, torch.Size(sizes if known.shape else ()))
        options.update(shape=whole.shape, stride=whole.stride)
    return original(local_tensor, device_mesh, placements, **options)


def _redistribute(
    original: Callable[..., DTensor],
    self: DTensor,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    **options: Any,
) -> DTensor:
    if sharding_in(placements or ()) is None:
        return original(self, device_mesh, placements, **options)
    whole = original(self, device_mesh, [Replicate()] * self.device_mesh.ndim, **options)
    sharding = sharding_for(self.device_mesh, placements or (), self.shape)
    moved: DTensor = _FromWhole.apply(whole.to_local(), sharding)  # type: ignore[no-untyped-call]
    return moved


class _FromWhole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, sharding: Sharding) -> ShardedDTensor:
        return shard_like(compat.wait_for_tensor(whole), sharding)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return whole_of(gradient), None


def _draw(fill: str, original: Callable[..., DTensor], *size: Any, **options: Any) -> DTensor:
    if sharding_in(options.get("placements") or ()) is None:
        return original(*size, **options)
    tensor: DTensor = empty(*size, **options)
    getattr(tensor.detach(), fill)()
    return tensor


def _claim(tensor: DTensor) -> None:
    """No stock DTensor may keep our placements, since its operations assume even chunks."""
    if sharding_in(tensor.placements) is None:
        return
    sharding = sharding_for(tensor.device_mesh, tensor.placements, tensor.shape)
    local = compat.local_tensor(tensor)
    if sharding.is_member and local.shape != sharding.local_shape:
        raise ValueError(
            f"Under these mfsdp placements, this rank holds {tuple(sharding.local_shape)} of a "
            f"tensor of shape {tuple(tensor.shape)}, not {tuple(local.shape)}. {EVEN_CURE}"
        )
    ShardedDTensor._convert(tensor, sharding)


def _cast_loaded_state(
    original: Callable[..., Any], parameter: torch.Tensor, value: Any, *args: Any, **kwargs: Any
) -> Any:
    """Otherwise an optimizer would find out only halfway through its next step, or never."""
    check_loaded(value, parameter)
    return original(parameter, value, *args, **kwargs)


compat.mark_unpickled_meshes()
compat.intercept(compat.cast_loaded_state, _cast_loaded_state)
compat.intercept(distribute_tensor, _distribute)
compat.intercept(DTensor.from_local, _from_local)
compat.intercept(DTensor.redistribute, _redistribute)
compat.intercept(rand, functools.partial(_draw, "uniform_"))
compat.intercept(randn, functools.partial(_draw, "normal_"))
compat.on_new_dtensor(_claim)
