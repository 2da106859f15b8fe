"""The DTensor subclass that sharded parameters, gradients and optimizer state are made of."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from .. import _compat as compat
from . import checkpoint
from .sharding import Cut, RowShard, Sharding

_OWN_ATTRIBUTES = frozenset({"_sharding", "_lazy_view", "_produce", "_is_param"})


class LazyView(NamedTuple):
    """A view that no rank holds a piece of: `apply` takes it from the gathered `base`."""

    base: ShardedDTensor
    apply: Callable[[torch.Tensor], torch.Tensor]


class ShardedDTensor(DTensor):
    """A DTensor whose ranks hold uneven row ranges, and which behaves as the whole tensor would.

    It must not declare `__slots__`: asynchronous checkpoints copy the nearest class's only.
    """

    _sharding: Sharding
    _lazy_view: LazyView | None = None
    _produce: Callable[[], None] | None = None

    def __new__(cls, local: torch.Tensor, sharding: Sharding) -> ShardedDTensor:
        stride = sharding.stride if sharding.cuts else local.stride()
        self = compat.make_wrapper(cls, sharding.shape, stride, local.dtype, local.device)
        self._local_tensor = local
        self._sharding = sharding
        self._spec = sharding.spec(local.dtype)
        return self

    def __init__(self, local: torch.Tensor, sharding: Sharding) -> None:
        pass

    @classmethod
    def _lazy(cls, view: LazyView, like: torch.Tensor) -> ShardedDTensor:
        self = compat.make_wrapper(cls, like.shape, like.stride(), like.dtype, view.base.device)
        self._lazy_view = view
        self._sharding = Sharding(view.base.device_mesh, like.shape)
        self._spec = self._sharding.spec(like.dtype)
        return self

    def _become(self, other: ShardedDTensor) -> None:
        """Take on another tensor's rows and memory, while staying the same object."""
        compat.take_metadata(self, other)
        self._local_tensor, self._spec = other._local_tensor, other._spec
        self._sharding = other._sharding

    def _defer(self, produce: Callable[[], None]) -> None:
        """Withhold the values until first use; `produce` must then call `_resume`."""
        self._produce = produce
        del self._local_tensor

    @property
    def _is_deferred(self) -> bool:
        return self._produce is not None

    def _resume(self, local: torch.Tensor) -> None:
        """End a deferral: the values are now in `local`."""
        self._local_tensor, self._produce = local, None

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name == "_local_tensor" and self._produce is not None:
                self._produce()
                return DTensor._local_tensor.__get__(self)
            if name == "_local_tensor" and self._lazy_view is not None:
                raise RuntimeError(
                    "This view of a sharded tensor cuts across its shards, so it has no local "
                    "part. Call clone() or full_tensor() on it first, on every rank."
                )
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: compat.OpOverload,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return dispatch.run(func, args, kwargs or {})

    # DTensor's interface

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> torch.Tensor:
        if grad_placements is not None and tuple(grad_placements) != self.placements:
            raise NotImplementedError(
                "to_local() of an mfsdp tensor cannot take other grad_placements. "
                "Use full_tensor(grad_placements=...)."
            )
        # The caller may write to it in ways that move no version counter.
        compat.count_local_access(self._local_tensor)
        if self.requires_grad and torch.is_grad_enabled():
            local: torch.Tensor = _ToLocal.apply(self)  # type: ignore[no-untyped-call]
            compat.honor_dispatch_in_backward(local)
            return local
        return self._local_tensor

    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> torch.Tensor:
        whole: torch.Tensor = _ToWhole.apply(self, grad_placements or ())  # type: ignore[no-untyped-call]
        compat.honor_dispatch_in_backward(whole)
        return whole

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
        if (sharding := sharding_in(placements)) is not None:
            if sharding.shape != self.shape:
                raise ValueError(
                    f"These placements describe shape {tuple(sharding.shape)}, "
                    f"not {tuple(self.shape)}."
                )
            target = self.to(options.get("forward_dtype") or self.dtype)
            moved = ShardedDTensor(
                torch.empty(sharding.local_shape, dtype=target.dtype, device=self.device), sharding
            )
            moved.copy_(target)
            return moved
        whole = DTensor.from_local(self.full_tensor(), mesh, [Replicate()] * mesh.ndim)
        return whole.redistribute(mesh, placements, **options)

    # Tensor methods that bypass dispatch

    @property
    def data(self) -> torch.Tensor:
        alias: torch.Tensor = compat.raw_data.__get__(self)
        return alias

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value.shape != self.shape:
            raise ValueError(
                f"A sharded tensor of shape {tuple(self.shape)} cannot take data of shape "
                f"{tuple(value.shape)}. Resize before fully_shard, or after unshard_model."
            )
        self._become(shard_like(value, self._sharding))

    def __add__(self, other: Any) -> torch.Tensor:
        return torch.Tensor.__add__(self._joining(other), other)

    def __radd__(self, other: Any) -> torch.Tensor:
        return torch.Tensor.__radd__(self._joining(other), other)

    def _joining(self, other: Any) -> torch.Tensor:
        """A penalty that joins a rank's own loss may be weighted differently on each rank."""
        if type(other) is torch.Tensor and self.requires_grad and self.ndim == other.ndim == 0:
            return self.full_tensor(grad_placements=[Partial("avg")] * self.device_mesh.ndim)
        return self

    def tolist(self) -> Any:
        return Operands().whole(self).tolist()

    # These bypass dispatch. torch's own would read the wrapper's memory, and it has none.

    def numpy(self, *, force: bool = False) -> Any:
        return self._held_whole("share memory with an array").numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        return self._held_whole("share memory with an array").__dlpack__(**options)

    def apply_(self, callable: Callable[[Any], Any]) -> ShardedDTensor:
        self._held_whole("run apply_()").apply_(callable)
        return self

    def share_memory_(self) -> ShardedDTensor:
        if self.is_cpu:  # elsewhere torch's does nothing too
            self._held_whole("move to shared memory").share_memory_()
        return self

    def _held_whole(self, action: str) -> torch.Tensor:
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
            f"DTensor(local_tensor={self._local_tensor if held else '<not computed yet>'}, "
            f"device_mesh={self.device_mesh}, placements={self.placements})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        duplicate = self.detach().clone().requires_grad_(self.requires_grad)
        vars(duplicate).update(copy.deepcopy(user_attributes(self), memo))
        if isinstance(self, torch.nn.Parameter):
            vars(duplicate)["_is_param"] = True
        return duplicate

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        cuts = [tuple(cut) for cut in self._sharding.cuts]
        is_parameter = isinstance(self, torch.nn.Parameter)
        state = (self._local_tensor, self.device_mesh, tuple(self.shape), cuts)
        return restore, (*state, self.requires_grad, is_parameter)

    def __tensor_flatten__(self) -> tuple[list[str], Sharding]:
        return ["_local_tensor"], self._sharding

    @staticmethod
    def __tensor_unflatten__(
        inner_tensors: dict[str, torch.Tensor], sharding: Sharding, *_: Any
    ) -> ShardedDTensor:
        return ShardedDTensor(inner_tensors["_local_tensor"], sharding)

    # torch.distributed.checkpoint's protocol

    def __create_write_items__(self, fqn: str, object: Any) -> list[Any]:
        return checkpoint.write_items(fqn, self._local_tensor, self._sharding)

    def __create_chunk_list__(self) -> list[Any]:
        return checkpoint.chunks(self._sharding)

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        return self._local_tensor if self.ndim else self._local_tensor.view(())


def restore(
    local: torch.Tensor,
    mesh: DeviceMesh,
    shape: tuple[int, ...],
    cuts: list[tuple[Any, ...]],
    requires_grad: bool,
    is_parameter: bool,
) -> torch.Tensor:
    """Files written by `torch.save` name this function: its path and arguments must stay."""
    compat.update_unpickled_mesh(mesh)
    sharding = Sharding(mesh, torch.Size(shape), tuple(Cut(*cut) for cut in cuts))
    tensor = ShardedDTensor(local, sharding).requires_grad_(requires_grad)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor


def user_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(tensor).items()
        if name not in _OWN_ATTRIBUTES and not name.startswith("_mfsdp_")
    }


def sharding_in(placements: Sequence[Placement]) -> Sharding | None:
    return next((each.sharding for each in placements if isinstance(each, RowShard)), None)


def sharding_of(tensor: torch.Tensor) -> Sharding | None:
    """The sharding of a tensor that is cut in our way; None for any other."""
    if isinstance(tensor, ShardedDTensor):
        return tensor._sharding if tensor._sharding.cuts else None
    # PyTorch's checkpoint helpers build stock DTensors from a parameter's placements.
    if isinstance(tensor, DTensor) and (sharding := sharding_in(tensor.placements)):
        if (tensor.shape, tensor._local_tensor.shape) != (sharding.shape, sharding.local_shape):
            raise ValueError(
                f"A DTensor of shape {tuple(tensor.shape)} borrows the placements of an mfsdp "
                f"tensor of shape {tuple(sharding.shape)}, but not its rows. Build it with "
                "distribute_tensor(), or with torch.zeros_like(parameter)."
            )
        return sharding
    return None


def shard_like(value: torch.Tensor, sharding: Sharding) -> ShardedDTensor:
    """`value` in the given sharding; an alias if it is already in it."""
    with torch.no_grad():
        operands = Operands()
        local = operands.local_in(value, sharding)
        if local is None:
            local = sharding.local_copy(operands.whole(value))
        return ShardedDTensor(local.detach().contiguous(), sharding)


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedDTensor) -> torch.Tensor:
        ctx.sharding = tensor._sharding
        return tensor._local_tensor.view_as(tensor._local_tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> ShardedDTensor:
        return ShardedDTensor(gradient.contiguous(), ctx.sharding)


class _ToWhole(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: ShardedDTensor, grad_placements: Sequence[Placement]
    ) -> torch.Tensor:
        ctx.sharding, ctx.grad_placements = tensor._sharding, grad_placements
        return Operands().whole(tensor).detach()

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

# These import the class above.
from . import dispatch  # noqa: E402
from .operands import Operands  # noqa: E402
