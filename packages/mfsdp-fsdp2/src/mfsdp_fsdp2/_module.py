"""The methods that a sharded module gains."""

from __future__ import annotations

import functools
import math
import types
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import torch
from torch import nn
from torch.distributed import fsdp

from . import _compat as compat
from ._engine import backward, forward
from ._engine.faults import spreading_faults
from ._engine.finalization import Finalization
from ._engine.hooks import Hooks, hooks_of
from ._engine.materialization import Marking
from ._engine.root import root_of
from ._engine.streams import streams_for
from ._engine.unit import Unit, unit_of, units_in
from ._tensor import user_attributes

if TYPE_CHECKING:

    class _Base(fsdp.FSDPModule, nn.Module): ...

else:
    _Base = fsdp.FSDPModule


class ShardedModule(_Base):
    """torch's FSDPModule, with every method pointed at our engine (see docs/migration.md)."""

    _orig_cls_mro_index = 3

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Slicing a Sequential calls its class, and the slice is not sharded as a unit.
        return plain_class(cls)(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _unit(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unit(self).__reduce__()

    def reshard(self) -> None:
        with compat.NoGradGuard():
            backward.recover_if_failed()
            unit = _unit(self)
            unit.stays = unit.requested = False
            if not unit.users:
                unit.release()

    def unshard(self, async_op: bool = False) -> fsdp.UnshardHandle | None:
        unit = _unit(self)
        with compat.NoGradGuard(), spreading_faults(unit):
            backward.recover_if_failed()
            if not compat.in_backward():
                root_of(unit).begin_forward(trains=False, votes=True)
            unit.start_gather()
            unit.stays = unit.requested = True
            if not unit.outermost().users:  # otherwise the end of the pass does
                root_of(unit).finish_reading_host()
        handle = _UnshardHandle(unit)
        return handle if async_op else handle.wait()  # type: ignore[func-returns-value]

    def reset_iter_state(self) -> None:
        unit = _root_unit(self, "reset_iter_state")
        with compat.NoGradGuard():
            root_of(unit).discard_finalization()
            forward.abandon()
            backward.recover_if_failed()
            for each in units_in(self):
                each.discard_gradients()
                each.release()

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Has no effect: every backward ends complete, as if it were the last."""

    def set_manual_backward_finalization(self, enabled: bool) -> None:
        """Allows `finalize_backward`. Each backward still ends as its settings say."""
        _root_unit(self, "set_manual_backward_finalization").settings.manual_finalization = enabled

    def finalize_backward(self, *, async_op: bool = False) -> Finalization | None:
        unit = _root_unit(self, "finalize_backward")
        if not unit.settings.manual_finalization:
            raise RuntimeError(
                "finalize_backward requires manual backward finalization. Call "
                "set_manual_backward_finalization(True) on the root module first."
            )
        with compat.NoGradGuard(), spreading_faults(unit):
            backward.recover_if_failed()
            if compat.in_backward() or any(each.users for each in units_in(self)):
                raise RuntimeError("Call finalize_backward after forward and backward have ended.")
            handle = root_of(unit).finalize_backward()
        return handle if async_op else handle.wait()  # type: ignore[func-returns-value]

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        for unit in _units(self, recurse):
            unit.settings.sync_gradients = requires_gradient_sync
            unit.settings.all_reduce_gradients = requires_gradient_sync

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        for unit in _units(self, recurse):
            unit.settings.all_reduce_gradients = requires_all_reduce

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        if not isinstance(reshard_after_forward, bool):
            raise ValueError(f"reshard_after_forward must be a bool: {reshard_after_forward!r}.")
        for unit in _units(self, recurse):
            unit.settings.reshard_after_forward = reshard_after_forward

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        for unit in _units(self, recurse):
            unit.settings.reshard_after_backward = reshard_after_backward

    def set_keep_unsharded_storage(self, keep: bool, *, recurse: bool = True) -> None:
        for unit in _units(self, recurse):
            if unit.settings.keep_storage != bool(keep):
                unit.settings.keep_storage = bool(keep)
                root_of(unit).invalidate()

    def set_modules_to_forward_prefetch(self, modules: list[fsdp.FSDPModule]) -> None:
        _unit(self).forward_prefetch = _references(modules)

    def set_modules_to_backward_prefetch(self, modules: list[fsdp.FSDPModule]) -> None:
        _unit(self).backward_prefetch = _references(modules)

    def set_custom_all_gather(self, comm: Any) -> None:
        _unit(self).settings.custom_gather = comm
        root_of(_unit(self)).invalidate()

    def set_custom_reduce_scatter(self, comm: Any) -> None:
        _unit(self).settings.custom_reduce = comm
        root_of(_unit(self)).invalidate()

    def set_custom_all_reduce(self, comm: Any) -> None:
        unit = _unit(self)
        if any(not group.mesh.replicate_dims or group.mesh.depth == 2 for group in unit.groups):
            raise ValueError(
                "set_custom_all_reduce requires a replication mesh: this module's gradients are "
                "only reduce-scattered. Shard it on a (replicate, shard) mesh without "
                "spread_optimizer, or use set_custom_reduce_scatter."
            )
        unit.settings.custom_all_reduce = comm
        root_of(unit).invalidate()

    def set_reduce_scatter_input_fn(
        self, fn: Callable[..., Any] | None, /, *, recurse: bool = True
    ) -> None:
        if fn is not None and not callable(fn):
            raise TypeError(f"set_reduce_scatter_input_fn takes a function or None, not {fn!r}.")
        for unit in _units(self, recurse):
            unit.settings.reduce_input_fn = fn

    def set_all_reduce_hook(
        self, hook: Callable[[torch.Tensor], None], *, stream: torch.cuda.Stream | None = None
    ) -> None:
        settings = _unit(self).settings
        settings.reduce_hook, settings.reduce_hook_stream = hook, stream

    def set_post_optim_event(self, event: torch.Event) -> None:
        root_of(_unit(self)).post_optimizer_event = event

    def set_gradient_divide_factor(self, factor: float) -> None:
        if not math.isfinite(factor) or not factor:
            raise ValueError(f"The divide factor must be a finite number other than 0: {factor}.")
        _unit(self).settings.divide_factor = float(factor)

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """Has no effect: reductions are always sums, scaled afterwards."""

    def set_reduce_scatter_unused_params(
        self, reduce_scatter_unused_params: bool, *, recurse: bool = True
    ) -> None:
        """Has no effect: parameters that only some ranks use always work."""

    def set_reduce_scatter_max_input_buffers(
        self, max_input_buffers: int, *, recurse: bool = True
    ) -> None:
        if isinstance(max_input_buffers, bool) or not isinstance(max_input_buffers, int):
            raise TypeError(f"max_input_buffers must be an int, not {max_input_buffers!r}.")
        if max_input_buffers < 1:
            raise ValueError(f"max_input_buffers must be positive, not {max_input_buffers}.")
        for unit in _units(self, recurse):
            unit.settings.max_reductions = max_input_buffers

    def set_separate_reduce_scatter_group(
        self, enable: bool = True, *, recurse: bool = True
    ) -> None:
        for unit in _units(self, recurse):
            unit.settings.separate_reductions = enable
        root_of(_unit(self)).invalidate()

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        _unit(self).settings.gather_in_backward = unshard_in_backward

    def set_unshard_in_current_stream(
        self, unshard_in_current_stream: bool, *, recurse: bool = True
    ) -> None:
        for unit in _units(self, recurse):
            unit.settings.gather_in_current_stream = unshard_in_current_stream

    def get_all_gather_copy_in_stream(self) -> torch.Stream:
        stream: torch.Stream = streams_for(_unit(self).mesh.device).side("gather")
        return stream

    def set_allocate_memory_from_process_group_for_comm(self, enable: bool) -> None:
        if enable:
            _warn_backend_owns_memory(self, "set_allocate_memory_from_process_group_for_comm")

    def set_symm_mem_for_comm(self, backend: Literal["NCCL"] = "NCCL") -> None:
        _warn_backend_owns_memory(self, "set_symm_mem_for_comm")

    def _set_unshard_async_op(self, async_op: bool) -> None:
        """Has no effect: it only chose the stream on which FSDP2 allocates."""

    def _get_fsdp_state(self) -> Hooks:  # type: ignore[override]
        hooks = hooks_of(self)
        assert hooks is not None
        return hooks

    def to_empty(self, *, device: Any, recurse: bool = True) -> Any:
        """Materialize what is on the meta device. Whatever already has values keeps them."""
        return self._apply(
            lambda t: torch.empty_like(t, device=device) if t.is_meta else t.to(device), recurse
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        self.reshard()
        unit = _unit(self)
        with compat.NoGradGuard():
            for gradients in unit.gradients():
                gradients.complete()
        # Conversion swaps each parameter's contents, and with them its attributes and hooks.
        before = [
            (each, user_attributes(each.sharded), compat.hook_tables(each.sharded))
            for each in unit.parameters()
        ]
        convert = fn if isinstance(fn, Marking) else Marking(fn)
        result = super(fsdp.FSDPModule, self)._apply(convert, recurse)  # type: ignore[no-untyped-call]
        with compat.NoGradGuard():
            for parameter, attributes, hooks in before:
                vars(parameter.sharded).update(attributes)
                compat.set_hook_tables(parameter.sharded, hooks)
                parameter.was_meta |= parameter.sharded.is_meta
            for group in unit.groups:
                group.master.pack()
        root_of(unit).invalidate()
        return result


class _UnshardHandle(fsdp.UnshardHandle):
    def __init__(self, unit: Unit) -> None:
        self._unit = unit

    def wait(self) -> None:
        if self._unit.requested:  # otherwise a forward has already waited, and moved on
            with compat.NoGradGuard(), spreading_faults(self._unit):
                self._unit.show()


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Gather around `module.method_name` as around forward. Does nothing to a plain module."""
    if not isinstance(module, ShardedModule):
        return fsdp.register_fsdp_forward_method(module, method_name)
    if not hasattr(module, method_name):
        raise ValueError(f"{type(module).__name__} has no method {method_name!r}.")
    method, owner = getattr(module, method_name), weakref.ref(module)
    # The wrapper is stored on the module, so a bound method in it would be a reference cycle.
    is_bound = isinstance(method, types.MethodType) and method.__self__ is module
    function = method.__func__ if is_bound else method

    @functools.wraps(function)
    def gathering(*args: Any, **kwargs: Any) -> Any:
        target = owner()
        assert isinstance(target, ShardedModule)
        call = functools.partial(function, target) if is_bound else function
        hooks = target._get_fsdp_state()
        args, kwargs = hooks._pre_forward(target, args, kwargs)
        output = None
        try:
            output = call(*args, **kwargs)
        finally:
            output = hooks._post_forward(target, args, output)
        return output

    module._get_fsdp_state().replace_method(module, method_name, gathering)


_sharded_classes: dict[type, type] = {}


def sharded_class(cls: type) -> type:
    if cls not in _sharded_classes:
        refusals = {name: _refusal(name) for name in unserved_methods()}
        _sharded_classes[cls] = type(f"FSDP{cls.__name__}", (ShardedModule, cls), refusals)
    return _sharded_classes[cls]


def unserved_methods() -> list[str]:
    """What a newer torch has added. Inherited, it would look for FSDP2's state in ours."""
    served = {*vars(ShardedModule), "set_reduce_scatter_divide_factor"}  # calls its new name
    return [name for name in dir(fsdp.FSDPModule) if name[0] != "_" and name not in served]


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(
            f"mfsdp does not support FSDPModule.{name} of torch {torch.__version__} yet. Remove "
            "the call, upgrade mfsdp-fsdp2, or keep torch's fully_shard and use mfsdp_fsdp2.attach."
        )

    return refuse


def plain_class(cls: type) -> Any:
    return cls.__mro__[cls.__mro__.index(fsdp.FSDPModule) + 1]


def _unit(module: nn.Module) -> Unit:
    unit = unit_of(module)
    assert unit is not None
    return unit


def _root_unit(module: nn.Module, method: str) -> Unit:
    unit = _unit(module)
    if unit.outermost() is not unit:
        raise RuntimeError(f"Call {method} on the root module.")
    return unit


def _units(module: nn.Module, recurse: bool) -> Sequence[Unit]:
    return units_in(module) if recurse else [_unit(module)]


def _references(modules: Iterable[Any]) -> list[weakref.ref[Unit]]:
    modules = list(modules)
    for module in modules:
        if not isinstance(module, ShardedModule):
            raise ValueError(
                f"Only modules sharded by mfsdp can be prefetched, not a {type(module).__name__}."
            )
    return [weakref.ref(_unit(module)) for module in modules]


def _warn_backend_owns_memory(module: nn.Module, method: str) -> None:
    warnings.warn(
        f"{method} has no effect in mfsdp, where the backend (now "
        f"{_unit(module).mesh.backend.name!r}) provides communication memory. Choose another with "
        "fully_shard(backend=...) or MFSDP_BACKEND.",
        stacklevel=3,
    )
