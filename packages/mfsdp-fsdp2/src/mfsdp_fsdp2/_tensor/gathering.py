"""Operations that need whole tensors."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import _compat as compat
from .dispatch import Kind, handles
from .operands import Operands, map_value, tensors_in
from .sharding import Sharding
from .tensor import ShardedDTensor, sharding_of

_warned: set[compat.OpOverload] = set()


@handles(Kind.OTHER, "_foreach_max", "_foreach_powsum", "_foreach_mm")
def gather(op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run `op` on whole tensors, and store what it modified back into the shards."""
    operands = Operands()
    result = _run_whole(op, args, kwargs, operands)
    tensors = list(tensors_in(args, kwargs))
    check_gradient_path(op, tensors, result)
    warn_if_gathered(op, operands)
    return operands.finish(result, wrapper_for(tensors))


@handles(Kind.RANDOM)
def draw(op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Random operations draw the whole tensor, so values and generator state match unsharded."""
    source, *others = tensors_in(args, kwargs)
    name = op.overloadpacket.__name__
    sharding = sharding_of(source)
    if others or sharding is None or not name.endswith(("_", "_like")):
        operands = Operands()
        result = _run_whole(op, args, kwargs, operands)
        mesh = next(t.device_mesh for t in (source, *others) if isinstance(t, ShardedDTensor))
        if isinstance(source, ShardedDTensor):  # else the result is each rank's own
            drawn = {id(each): each for each in (*tensors_in((result,), {}), *operands.stand_ins)}
            for whole in drawn.values():
                Sharding(mesh, whole.shape).unify_replicas(whole)
        check_gradient_path(op, [source, *others], result)
        return operands.finish(result, wrapper_for([source, *others]))
    # Under CPU offload, each rank's CPU would take minutes to draw all of a large model.
    is_tied_to_device = any(map(kwargs.get, ("generator", "device", "pin_memory")))
    device = sharding.mesh.device_type if source.is_cpu and not is_tied_to_device else source.device
    whole = torch.empty(source.shape, dtype=source.dtype, device=device)
    local = sharding.local_copy(op(whole, *args[1:], **kwargs))
    sharding.unify_replicas(local)  # ranks may have been seeded differently
    if name.endswith("_"):
        return source.copy_(ShardedDTensor(local, sharding))
    return ShardedDTensor(local.to(kwargs.get("device") or source.device), sharding)


@handles(Kind.COLLECTIVE)
def collective(op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def local(tensor: torch.Tensor) -> torch.Tensor:
        if sharding_of(tensor):
            raise RuntimeError(
                f"{op} was given a sharded tensor, of which each rank holds different rows. "
                "Gradients are already averaged; otherwise pass to_local() or full_tensor()."
            )
        return compat.local_or_self(tensor)

    return op(*map_value(args, local), **kwargs)


def _rank_into(op: compat.OpOverload, *args: Any, out: torch.Tensor, **kwargs: Any) -> torch.Tensor:
    """Given a tensor subclass, torch's `matrix_rank` leaves `out` unwritten."""
    if not any(isinstance(each, ShardedDTensor) for each in tensors_in(args, kwargs)):
        result: torch.Tensor = op.decompose(*args, out=out, **kwargs)
        return result
    rank = op.overloadpacket(*args, **kwargs)
    return out.resize_(rank.shape).copy_(rank)


for _overload in ("out", "out_tol_tensor", "atol_rtol_float_out", "atol_rtol_tensor_out"):
    compat.before_autograd(getattr(torch.ops.aten.linalg_matrix_rank, _overload), _rank_into)


def wrapper_for(operands: list[torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    """A result is a replicated DTensor, unless a plain operand may have made ranks differ."""
    if not all(isinstance(operand, DTensor) for operand in operands):
        return lambda whole: whole
    mesh = next(operand.device_mesh for operand in operands if isinstance(operand, DTensor))
    return lambda whole: (
        ShardedDTensor(whole, Sharding(mesh, whole.shape))
        if whole.layout == torch.strided
        else whole
    )


def warn_if_gathered(op: compat.OpOverload, operands: Operands) -> None:
    if operands.gathered_numel > 1 and op not in _warned:
        _warned.add(op)
        warnings.warn(
            f"mfsdp gathers whole tensors to run {op}. The result is right, but it is slow and "
            "every rank must make the same call.",
            stacklevel=6,
        )


def check_gradient_path(op: compat.OpOverload, tensors: list[torch.Tensor], result: Any) -> None:
    """Refuse to mix a trainable shard with a rank's own data: no one averages that gradient."""
    if not torch.is_grad_enabled():
        return
    trainable = [t for t in tensors if t.requires_grad and isinstance(t, ShardedDTensor)]
    results = tensors_in((result,), {})
    if not trainable or not any(t.is_floating_point() or t.is_complex() for t in results):
        return
    # A penalty on the weights may be added to a loss: its gradient is the same on every rank.
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    adds = name in ("add", "add_", "sub", "sub_", "stack")
    for tensor in tensors:
        # A stock DTensor on the parameter's mesh is one tensor for all ranks, as ours are.
        is_shared = isinstance(tensor, DTensor) and tensor.device_mesh == trainable[0].device_mesh
        if not (is_shared or isinstance(tensor, ShardedDTensor)) and (tensor.ndim or not adds):
            raise RuntimeError(
                f"{op} mixes a sharded parameter (shape {tuple(trainable[0].shape)}) with this "
                "rank's own data outside the forward of the module that gathers it, so its "
                "gradient would not be averaged. Use it inside that forward, declare the method "
                "with register_fsdp_forward_method, or detach() it if it needs no gradient."
            )


def _run_whole(
    op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], operands: Operands
) -> Any:
    written = compat.written_arguments(op)

    def take(key: int | str, value: Any) -> Any:
        if key in written:
            return map_value(value, lambda each: operands.take(each, None, True))
        if op.namespace == "aten":
            return map_value(value, operands.whole)
        # An extension's schema may have been inferred from C++, and then declares no writes.
        return map_value(value, lambda t: operands.take(t, None, isinstance(t, ShardedDTensor)))

    return op(
        *[take(position, value) for position, value in enumerate(args)],
        **{name: take(name, value) for name, value in kwargs.items()},
    )
