"""The methods that a sharded module gains."""

from __future__ import annotations

import functools
import inspect
import math
import types
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar, cast

import torch
from torch import nn
from torch.distributed import fsdp

from . import _compat as compat
from ._runtime import backward
from ._runtime.hooks import Hooks, hooks_of
from ._runtime.reductions import Reductions
from ._runtime.root import Root
from ._runtime.runtime import locate, run_for
from ._setup.materialization import Marking
from ._state.strategy import Strategy
from ._state.unit import Pin, Unit, unit_of, units_in
from ._tensor import user_attributes

if TYPE_CHECKING:

    class _Base(fsdp.FSDPModule, nn.Module): ...

else:
    _Base = fsdp.FSDPModule


_Method = TypeVar("_Method", bound=Callable[..., None])


def _reaching_stock(method: _Method) -> _Method:
    """For a method that covers a whole model, so also the parts that run on FSDP2's own engine."""
    signature = inspect.signature(method)

    @functools.wraps(method)
    def reaching(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        for module in _unit(self).stock_roots:
            recurses = signature.bind(self, *args, **kwargs).arguments.get("recurse", True)
            if recurses and hasattr(module, method.__name__):  # an older torch lacks some
                getattr(module, method.__name__)(*args, **kwargs)

    return cast(_Method, reaching)


class ShardedModule(_Base):
    """torch's FSDPModule, with every method pointed at our engine (see docs/differences.md)."""

    _orig_cls_mro_index = 3

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Slicing a Sequential calls its class, and the slice is not sharded as a unit.
        return plain_class(cls)(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _unit(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unit(self).__reduce__()

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        # After Ctrl-C in a forward, the modules would still hold their unsharded parameters.
        if not torch.compiler.is_compiling() and (unit := unit_of(self)) is not None:
            locate(unit)[0].settle()
        return super().named_parameters(*args, **kwargs)

    def reshard(self) -> None:
        run_for(_unit(self), _reshard, _unit(self))

    def unshard(self, async_op: bool = False) -> fsdp.UnshardHandle | None:
        unit = _unit(self)
        run_for(unit, _start_unshard, unit)
        handle = _UnshardHandle(unit)
        return handle if async_op else handle.wait()  # type: ignore[func-returns-value]

    @_reaching_stock
    def reset_iter_state(self) -> None:
        unit = _root_unit(self, "reset_iter_state")
        run_for(unit, _root(unit).reset, True)

    @_reaching_stock
    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Has no effect: every backward ends complete, as if it were the last."""

    @_reaching_stock
    def set_manual_backward_finalization(self, enabled: bool) -> None:
        """Allows `finalize_backward`. Each backward still ends as its settings say."""
        unit = _root_unit(self, "set_manual_backward_finalization")
        unit.settings.update(manual_finalization=enabled)

    def finalize_backward(self, *, async_op: bool = False) -> _ReductionHandle | None:
        unit = _root_unit(self, "finalize_backward")
        if not unit.settings.manual_finalization:
            raise RuntimeError(
                "finalize_backward requires manual backward finalization. Call "
                "set_manual_backward_finalization(True) on the root module first."
            )
        handle = _ReductionHandle(unit, backward.finalize(unit))
        return handle if async_op else handle.wait()  # type: ignore[func-returns-value]

    @_reaching_stock
    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        _change_strategy(self, recurse, Strategy.with_gradient_sync, requires_gradient_sync)

    @_reaching_stock
    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        _change_strategy(self, recurse, Strategy.with_all_reduce, requires_all_reduce)

    @_reaching_stock
    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        if not isinstance(reshard_after_forward, bool):
            raise ValueError(f"reshard_after_forward must be a bool: {reshard_after_forward!r}.")
        _change_strategy(self, recurse, Strategy.with_reshard_after_forward, reshard_after_forward)

    @_reaching_stock
    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        change = Strategy.with_reshard_after_backward
        _change_strategy(self, recurse, change, reshard_after_backward)

    @_reaching_stock
    def set_keep_unsharded_storage(self, keep: bool, *, recurse: bool = True) -> None:
        for unit in _units(self, recurse):
            if unit.settings.keep_storage != bool(keep):
                _set_up_again(unit, keep_storage=bool(keep))

    def set_modules_to_forward_prefetch(self, modules: list[fsdp.FSDPModule]) -> None:
        _unit(self).set_forward_prefetch(_units_to_prefetch(modules))

    def set_modules_to_backward_prefetch(self, modules: list[fsdp.FSDPModule]) -> None:
        _unit(self).set_backward_prefetch(_units_to_prefetch(modules))

    def set_custom_all_gather(self, comm: Any) -> None:
        _set_up_again(_unit(self), custom_gather=comm)

    def set_custom_reduce_scatter(self, comm: Any) -> None:
        _set_up_again(_unit(self), custom_reduce=comm)

    def set_custom_all_reduce(self, comm: Any) -> None:
        unit = _unit(self)
        if any(not group.mesh.replicate_dims or group.mesh.depth == 2 for group in unit.groups):
            raise ValueError(
                "set_custom_all_reduce requires a replication mesh: this module's gradients are "
                "only reduce-scattered. Shard it on a (replicate, shard) mesh without "
                "spread_optimizer, or use set_custom_reduce_scatter."
            )
        _set_up_again(unit, custom_all_reduce=comm)

    @_reaching_stock
    def set_reduce_scatter_input_fn(
        self, fn: Callable[..., Any] | None, /, *, recurse: bool = True
    ) -> None:
        if fn is not None and not callable(fn):
            raise TypeError(f"set_reduce_scatter_input_fn takes a function or None, not {fn!r}.")
        for unit in _units(self, recurse):
            unit.settings.update(reduce_input_fn=fn)

    def set_all_reduce_hook(
        self, hook: Callable[[torch.Tensor], None], *, stream: torch.cuda.Stream | None = None
    ) -> None:
        _unit(self).settings.update(reduce_hook=hook, reduce_hook_stream=stream)

    def set_post_optim_event(self, event: torch.Event) -> None:
        _root(_unit(self)).wait_before_next_forward(event)

    def set_gradient_divide_factor(self, factor: float) -> None:
        if not math.isfinite(factor) or not factor:
            raise ValueError(f"The divide factor must be a finite number other than 0: {factor}.")
        _unit(self).settings.update(divide_factor=float(factor))

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """Has no effect: reductions are always sums, scaled afterwards."""

    @_reaching_stock
    def set_reduce_scatter_unused_params(
        self, reduce_scatter_unused_params: bool, *, recurse: bool = True
    ) -> None:
        """Give zeros where no rank got a gradient. Parameters that some ranks use always work."""
        for unit in _units(self, recurse):
            unit.settings.update(zeros_for_unused=bool(reduce_scatter_unused_params))

    @_reaching_stock
    def set_reduce_scatter_max_input_buffers(
        self, max_input_buffers: int, *, recurse: bool = True
    ) -> None:
        if isinstance(max_input_buffers, bool) or not isinstance(max_input_buffers, int):
            raise TypeError(f"max_input_buffers must be an int, not {max_input_buffers!r}.")
        if max_input_buffers < 1:
            raise ValueError(f"max_input_buffers must be positive, not {max_input_buffers}.")
        for unit in _units(self, recurse):
            unit.settings.update(max_reductions=max_input_buffers)

    @_reaching_stock
    def set_separate_reduce_scatter_group(
        self, enable: bool = True, *, recurse: bool = True
    ) -> None:
        for unit in _units(self, recurse):
            _set_up_again(unit, separate_reductions=enable)

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        _unit(self).settings.update(gather_in_backward=unshard_in_backward)

    @_reaching_stock
    def set_unshard_in_current_stream(
        self, unshard_in_current_stream: bool, *, recurse: bool = True
    ) -> None:
        for unit in _units(self, recurse):
            unit.settings.update(gather_in_current_stream=unshard_in_current_stream)

    def get_all_gather_copy_in_stream(self) -> torch.Stream:
        unit = _unit(self)
        name = "upload" if unit.settings.offload else "gather"
        stream: torch.Stream = _root(unit).streams.side(name)
        return stream

    def set_allocate_memory_from_process_group_for_comm(self, enable: bool) -> None:
        if enable:
            _warn_backend_owns_memory(self, "set_allocate_memory_from_process_group_for_comm")

    def set_symm_mem_for_comm(self, backend: Literal["NCCL"] = "NCCL") -> None:
        _warn_backend_owns_memory(self, "set_symm_mem_for_comm")

    def _set_unshard_async_op(self, async_op: bool) -> None:
        """Has no effect: it only chose the stream on which FSDP2 allocates."""

    def _get_fsdp_state(self) -> Any:
        return compat.fully_shard_state(self)

    def to_empty(self, *, device: Any, recurse: bool = True) -> Any:
        """Materialize what is on the meta device. Whatever already has values keeps them."""
        return self._apply(
            lambda t: torch.empty_like(t, device=device) if t.is_meta else t.to(device), recurse
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        self.reshard()
        unit = _unit(self)
        _root(unit).invalidate()
        for gradient in unit.gradients():
            run_for(unit, gradient.complete)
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
                parameter.note_conversion()
                parameter.follow_memory_format(parameter.sharded)
            for group in unit.groups:
                group.main.pack()
        return result


class _UnshardHandle(fsdp.UnshardHandle):
    def __init__(self, unit: Unit) -> None:
        self._unit = unit

    def wait(self) -> None:
        if Pin.USER in self._unit.pins:  # otherwise a forward has already waited, and moved on
            run_for(self._unit, self._unit.unshard)


class _ReductionHandle(compat.GradientReductionHandle):
    """The reductions that `finalize_backward` has started. Reading a gradient also waits."""

    def __init__(self, unit: Unit, reductions: Reductions) -> None:
        self._unit, self._reductions = unit, reductions

    def wait(self) -> None:
        run_for(self._unit, self._reductions.finish)
        if self._reductions.were_discarded:
            raise RuntimeError(
                "reset_iter_state() discarded the gradients that this handle was reducing. "
                "Wait before the reset, or drop the handle and run the backward again."
            )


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
        hooks = _hooks(target)
        args, kwargs = hooks.pre_forward(target, args, kwargs)
        output = None
        try:
            output = call(*args, **kwargs)
        finally:
            output = hooks.post_forward(target, args, output)
        return output

    _hooks(module).replace_method(module, method_name, gathering)


@functools.cache
def sharded_class(cls: type) -> type:
    refusals = {name: _refusal(name) for name in unserved_methods()}
    return type(f"FSDP{cls.__name__}", (ShardedModule, cls), refusals)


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


def _hooks(module: nn.Module) -> Hooks:
    hooks = hooks_of(module)
    assert hooks is not None
    return hooks


def _root(unit: Unit) -> Root:
    return locate(unit)[1]


def _reshard(unit: Unit) -> None:
    unit.unpin(Pin.STRATEGY, Pin.USER)
    if not unit.is_running:
        unit.reshard()


def _start_unshard(unit: Unit) -> None:
    runtime, root = locate(unit)
    if not compat.in_backward():
        root.begin_forward(runtime.resources, backward.gradient_arrived, trains=False, votes=True)
    unit.start_gather()
    unit.pin(Pin.USER)
    if not unit.outermost().is_running:  # otherwise the end of the pass does
        root.finish_reading_host()


def _change_strategy(
    module: nn.Module, recurse: bool, change: Callable[[Strategy, bool], Strategy], value: bool
) -> None:
    for unit in _units(module, recurse):
        unit.settings.update(strategy=change(unit.settings.strategy, value))


def _set_up_again(unit: Unit, **options: Any) -> None:
    """For the options that decide which slots and process groups a model needs."""
    _root(unit).invalidate()
    unit.settings.update(**options)


def _root_unit(module: nn.Module, method: str) -> Unit:
    unit = _unit(module)
    if unit.outermost() is not unit:
        raise RuntimeError(f"Call {method} on the root module.")
    return unit


def _units(module: nn.Module, recurse: bool) -> Sequence[Unit]:
    return units_in(module) if recurse else [_unit(module)]


def _units_to_prefetch(modules: Iterable[Any]) -> list[Unit]:
    modules = list(modules)
    for module in modules:
        if not isinstance(module, ShardedModule):
            raise ValueError(
                f"Only modules sharded by mfsdp can be prefetched, not a {type(module).__name__}."
            )
    return list(map(_unit, modules))


def _warn_backend_owns_memory(module: nn.Module, method: str) -> None:
    warnings.warn(
        f"{method} has no effect in mfsdp, where the backend (now "
        f"{_unit(module).mesh.backend.name!r}) provides communication memory. Choose another with "
        "fully_shard(backend=...) or MFSDP_BACKEND.",
        stacklevel=3,
    )
