"""The DTensor subclass that sharded parameters, gradients and optimizer state are made of."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from .. import _compat as compat
from .._compat import frames
from . import checkpoint, dispatch
from .averaging import average_gradient
from .bounds import Bounds
from .collectives import resolved
from .placements import sharding_for, sharding_from, sharding_in, sharding_of_stock
from .sharding import Cut, Sharding

_OWN_ATTRIBUTES = frozenset({"_sharding", "_lazy_view", "_produce", compat.PARAMETER_FLAG})


class LazyView(NamedTuple):
    """A view that no rank holds a piece of: `apply` takes it from the gathered `base`."""

    base: ShardedDTensor
    apply: Callable[[torch.Tensor], torch.Tensor]


class ShardedDTensor(compat.DTensorBase):
    """A DTensor whose ranks hold uneven row ranges, and which behaves as the whole tensor would.

    It must not declare `__slots__`: asynchronous checkpoints copy the nearest class's only.
    """

    _sharding: Sharding
    _lazy_view: LazyView | None = None
    _produce: Callable[[], None] | None = None  # set while its values are deferred

    def __new__(cls, local: torch.Tensor, sharding: Sharding) -> ShardedDTensor:
        if not sharding.cuts and local.shape == sharding.shape:
            self = compat.make_wrapper_like(cls, local, local.device)
        else:
            shape, stride = sharding.shape, sharding.stride
            self = compat.make_wrapper(cls, shape, stride, local.dtype, local.device)
        self._sharding = sharding
        compat.set_local_tensor(self, local)
        compat.set_spec(self, sharding.spec(local.dtype))
        return self

    def __init__(self, local: torch.Tensor, sharding: Sharding) -> None:
        pass

    @classmethod
    def _lazy(cls, view: LazyView, like: torch.Tensor) -> ShardedDTensor:
        compat.run_uncompiled("a view that cuts across shards")
        self = compat.make_wrapper_like(cls, like, view.base.device)
        self._lazy_view = view
        self._sharding = Sharding(view.base.device_mesh, like.shape)
        compat.set_spec(self, self._sharding.spec(like.dtype))
        return self

    def _become(self, other: ShardedDTensor) -> None:
        """Take on another tensor's rows and memory, while staying the same object."""
        compat.take_metadata(self, other)
        compat.set_local_tensor(self, compat.local_tensor(other))
        self._set_sharding(other._sharding)

    def _become_view(self, view: ShardedDTensor) -> None:
        """Stand for a view of this tensor from now on. The caller corrects shape and strides."""
        if view._lazy_view is None:
            compat.set_local_tensor(self, compat.local_tensor(view))
        elif self._lazy_view is None:
            compat.drop_local_tensor(self)
        self._lazy_view = view._lazy_view
        self._set_sharding(view._sharding)

    def _set_sharding(self, sharding: Sharding) -> None:
        self._sharding = sharding
        compat.set_spec(self, sharding.spec(self.dtype))

    @classmethod
    def _convert(cls, tensor: DTensor, sharding: Sharding) -> None:
        """Turn a stock DTensor into one of ours, in place."""
        converted: Any = tensor
        converted.__class__ = cls
        converted._set_sharding(sharding)

    @compat.never_compiled
    def _provide_local(self) -> None:
        if self._produce is not None:
            self._produce()
        elif self._lazy_view is not None:
            raise RuntimeError(
                "This view of a sharded tensor cuts across its shards, so it has no local "
                "part. Call clone() or full_tensor() on it first, on every rank."
            )

    @classmethod
    @compat.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: compat.OpOverload,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return dispatch.run(func, args, kwargs or {})

    # DTensor's interface

    @compat.never_compiled
    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> torch.Tensor:
        if grad_placements is not None and tuple(grad_placements) != self.placements:
            raise NotImplementedError(
                "to_local() of an mfsdp tensor cannot take other grad_placements. "
                "Use full_tensor(grad_placements=...)."
            )
        compat.run_uncompiled("to_local()")
        # A process on its own may join the rows from all ranks' files.
        if self._sharding.origin and dist.is_initialized() and dist.get_world_size() > 1:
            self._sharding.origin.check_rows()
        # The caller may write to it in ways that move no version counter.
        compat.count_local_access(compat.local_tensor(self))
        if self.requires_grad and torch.is_grad_enabled():
            local: torch.Tensor = _ToLocal.apply(self)  # type: ignore[no-untyped-call]
            compat.honor_dispatch_in_backward(local)
            replicas = [dim for dim, each in enumerate(self.placements) if each.is_replicate()]
            average_gradient(local, self, replicas if grad_placements is None else ())
            return local
        return compat.local_tensor(self)

    @compat.never_compiled
    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> torch.Tensor:
        compat.run_uncompiled("full_tensor()")
        whole: torch.Tensor = _ToWhole.apply(self, grad_placements or ())  # type: ignore[no-untyped-call]
        compat.honor_dispatch_in_backward(whole)
        if grad_placements is None:
            average_gradient(whole, self, range(self.device_mesh.ndim))
        return whole

    @compat.never_compiled
    def redistribute(
        self,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        **options: Any,
    ) -> DTensor:
        if placements is None:
            raise RuntimeError("redistribute() needs placements.")
        mesh = device_mesh or self.device_mesh
        if mesh != self.device_mesh:
            raise NotImplementedError("redistribute() cannot change the device mesh.")
        if sharding_in(placements) is not None:
            sharding = sharding_for(mesh, placements, self.shape)
            target = self.to(options.get("forward_dtype") or self.dtype)
            moved = ShardedDTensor(
                torch.empty(sharding.local_shape, dtype=target.dtype, device=self.device), sharding
            )
            moved.copy_(target)
            return moved
        whole = DTensor.from_local(self.full_tensor(), mesh, [Replicate()] * mesh.ndim)
        return whole.redistribute(mesh, placements, **options)

    # Tensor methods that bypass dispatch

    @compat.never_compiled
    def _set_data(self, value: torch.Tensor) -> None:
        if value.shape != self.shape:
            raise ValueError(
                f"A sharded tensor of shape {tuple(self.shape)} cannot take data of shape "
                f"{tuple(value.shape)}. Resize before fully_shard, or after unshard_model."
            )
        self._become(shard_like(value, self._sharding))

    data: Any = property(compat.raw_data.__get__, _set_data)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        # A channels-last weight's shard is contiguous, so torch would ignore this request.
        if kwargs.get("memory_format") is torch.contiguous_format and self.ndim > 3:
            return super().to(*args, **kwargs).clone(memory_format=torch.contiguous_format)
        return super().to(*args, **kwargs)

    def __add__(self, other: Any) -> torch.Tensor:
        return torch.Tensor.__add__(self._as_addend_of(other), other)

    def __radd__(self, other: Any) -> torch.Tensor:
        return torch.Tensor.__radd__(self._as_addend_of(other), other)

    def _as_addend_of(self, other: Any) -> torch.Tensor:
        """Ranks may weight a penalty differently in their own losses, so its gradient is a mean."""
        if type(other) is torch.Tensor and self.requires_grad and self.ndim == other.ndim == 0:
            return self.full_tensor(grad_placements=[Partial("avg")] * self.device_mesh.ndim)
        return self

    def tolist(self) -> Any:
        return whole_of(self).tolist()

    # These bypass dispatch. torch's own would read the wrapper's memory, and it has none.

    def numpy(self, *, force: bool = False) -> Any:
        return self._local_if_whole("share memory with an array").numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        return self._local_if_whole("share memory with an array").__dlpack__(**options)

    def apply_(self, callable: Callable[[Any], Any]) -> ShardedDTensor:
        self._local_if_whole("run apply_()").apply_(callable)
        return self

    def share_memory_(self) -> ShardedDTensor:
        if self.is_cpu:  # elsewhere torch's does nothing too
            self._local_if_whole("move to shared memory").share_memory_()
        return self

    def _local_if_whole(self, action: str) -> torch.Tensor:
        if self._sharding.cuts or self._lazy_view is not None:
            raise RuntimeError(
                f"A sharded tensor cannot {action}. Call full_tensor() or to_local() first, "
                "or unshard_model for a whole model."
            )
        return self.to_local()

    def __format__(self, format_spec: str) -> str:
        if self.ndim == 0 and not self.is_meta and (format_spec or not self._sharding.cuts):
            return format(self.item(), format_spec)
        return object.__format__(self, format_spec)

    def __repr__(self) -> str:  # type: ignore[override]
        # Printing on one rank must not communicate.
        held = self._lazy_view is None and self._produce is None
        return (
            f"DTensor(local_tensor={compat.local_tensor(self) if held else '<not computed yet>'}, "
            f"device_mesh={self.device_mesh}, placements={self.placements})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        duplicate = self.detach().clone().requires_grad_(self.requires_grad)
        vars(duplicate).update(copy.deepcopy(user_attributes(self), memo))
        if isinstance(self, torch.nn.Parameter):
            vars(duplicate)[compat.PARAMETER_FLAG] = True
        return duplicate

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        cuts = [tuple(cut._replace(bounds=cut.bounds[:])) for cut in self._sharding.cuts]
        is_parameter = isinstance(self, torch.nn.Parameter)
        state = (compat.local_tensor(self), self.device_mesh, tuple(self.shape), cuts)
        return restore, (*state, self.requires_grad, is_parameter)

    # torch.compile's protocol. It insists that every DTensor flattens as a stock one does.

    def __tensor_flatten__(self) -> Any:
        if compat.is_tracing() and not self._may_be_compiled():
            compat.break_graph("operations on sharded tensors, except an optimizer's update")
        return super().__tensor_flatten__()  # type: ignore[no-untyped-call]

    def _may_be_compiled(self) -> bool:
        # Compiled kernels move no version counter, so a write could leave gathered weights stale.
        # An optimizer's step is safe, because the engine counts those.
        is_traceable = self._lazy_view is None and not compat.BYPASSES_SUBCLASSES
        return is_traceable and frames.in_optimizer_step()

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], context: Any, *_: Any) -> ShardedDTensor:
        local, mesh, placements, shape = compat.read_flattened(inner, context)
        return ShardedDTensor(local, sharding_from(mesh, placements, shape))

    def _describe_local(self) -> str:
        sharding = self._sharding
        return repr((sharding.mesh.shape, sharding.shape, sharding.cuts, sharding.box))

    # torch.distributed.checkpoint's protocol

    def __create_write_items__(self, fqn: str, object: Any) -> list[Any]:
        return checkpoint.write_items(fqn, compat.local_tensor(self), self._sharding)

    def __create_chunk_list__(self) -> list[Any]:
        return checkpoint.chunks(self._sharding)

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        local = compat.local_tensor(self)
        return local if self.ndim else local.view(())


def restore(
    local: torch.Tensor,
    mesh: DeviceMesh,
    shape: tuple[int, ...],
    cuts: list[tuple[Any, ...]],
    requires_grad: bool,
    is_parameter: bool,
) -> torch.Tensor:
    """Files written by `torch.save` name this function: its path and arguments must stay."""
    compat.mark_unpickled(mesh)
    stored = [Cut(*cut) for cut in cuts]
    compact = [cut if cut.stock else cut._replace(bounds=Bounds.of(cut.bounds)) for cut in stored]
    sharding = Sharding(mesh, torch.Size(shape), tuple(compact))
    if sharding.is_member and local.shape != sharding.local_shape:
        raise RuntimeError(
            f"This file is damaged. Its writer held {tuple(sharding.local_shape)} of a tensor of "
            f"shape {tuple(shape)}, but it has {tuple(local.shape)}. Load another checkpoint."
        )
    tensor = ShardedDTensor(local, sharding).requires_grad_(requires_grad)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor


def user_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(tensor).items()
        if name not in _OWN_ATTRIBUTES and not name.startswith("_mfsdp_")
    }


def make_dtensor(local: torch.Tensor, sharding: Sharding, stock: bool) -> DTensor:
    if stock:
        return DTensor(local, sharding.spec(local.dtype), requires_grad=False)
    return ShardedDTensor(local, sharding)


def become(tensor: DTensor, other: DTensor) -> None:
    """Give `tensor` the class, rows and memory of `other`. It stays the same object."""
    vars(tensor).pop("_sharding", None)
    tensor.__class__ = type(other)
    if isinstance(tensor, ShardedDTensor) and isinstance(other, ShardedDTensor):
        tensor._become(other)
    else:
        compat.take_metadata(tensor, other)
        compat.set_local_tensor(tensor, compat.local_tensor(other))
        compat.set_spec(tensor, compat.spec_of(other))


def sharding_of(tensor: torch.Tensor) -> Sharding | None:
    """The sharding of a tensor, ours or stock, of which each rank holds a box; None if whole."""
    sharding = any_sharding_of(tensor)
    return sharding if sharding and sharding.cuts else None


def any_sharding_of(tensor: torch.Tensor) -> Sharding | None:
    """Like `sharding_of`, but a replicated DTensor has one too."""
    if isinstance(tensor, ShardedDTensor):
        return tensor._sharding
    return sharding_of_stock(tensor) if isinstance(tensor, DTensor) else None


def gather_rows(tensor: DTensor) -> torch.Tensor:
    """All ranks' rows of one of our tensors or of a stock one. Collective."""
    if isinstance(tensor, ShardedDTensor):
        return tensor._sharding.gather(compat.local_tensor(tensor))
    if compat.is_unpickled(tensor.device_mesh) and (sharding := sharding_of(tensor)):
        sharding.check_origin(sharding.cut_mesh_dims)
    return tensor.full_tensor()


def whole_of(
    tensor: torch.Tensor, gather: Callable[[DTensor], torch.Tensor] = gather_rows
) -> torch.Tensor:
    """All of any tensor, as a plain one. It calls `gather` only if other ranks hold part of it."""
    if isinstance(tensor, ShardedDTensor):
        if tensor._lazy_view is not None:
            return tensor._lazy_view.apply(whole_of(tensor._lazy_view.base, gather))
        if not tensor._sharding.cuts:
            return compat.local_tensor(tensor)
    return gather(tensor) if isinstance(tensor, DTensor) else tensor


def local_in(tensor: torch.Tensor, sharding: Sharding) -> torch.Tensor | None:
    """The local tensor, if `tensor` is held in exactly this sharding."""
    if isinstance(tensor, DTensor) and sharding_of(tensor) == sharding:
        return compat.local_tensor(tensor)
    return None


def shard_like(value: torch.Tensor, sharding: Sharding) -> ShardedDTensor:
    """`value` in the given sharding; an alias if it is already in it."""
    with torch.no_grad():
        local = local_in(value, sharding)
        if local is None:
            local = sharding.local_copy(whole_of(value))
        return ShardedDTensor(resolved(local.detach()), sharding)


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedDTensor) -> torch.Tensor:
        ctx.sharding = tensor._sharding
        local = compat.local_tensor(tensor)
        return local.view_as(local)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> ShardedDTensor:
        return ShardedDTensor(resolved(gradient), ctx.sharding)


class _ToWhole(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: ShardedDTensor, grad_placements: Sequence[Placement]
    ) -> torch.Tensor:
        ctx.sharding, ctx.grad_placements = tensor._sharding, grad_placements
        return whole_of(tensor).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[ShardedDTensor, None]:
        mesh = ctx.sharding.mesh
        for mesh_dim, placement in enumerate(ctx.grad_placements):
            if isinstance(placement, Partial):
                gradient = gradient.clone(memory_format=torch.contiguous_format)
                dist.all_reduce(gradient, group=mesh.get_group(mesh_dim))
                if placement.reduce_op == "avg":
                    gradient /= mesh.size(mesh_dim)
        return shard_like(gradient, ctx.sharding), None


compat.allow_foreach(ShardedDTensor)
compat.honor_dispatch(ShardedDTensor)
torch.serialization.add_safe_globals([restore])
