"""Gathers and reshards units around their forward."""

from __future__ import annotations

import functools
import itertools
import threading
from types import FrameType
from typing import Any, NamedTuple

import torch

from .. import _compat as compat
from .._compat import frames
from .._device.ordering import is_capturing
from .._state.unit import Pin, Unit, UnitState
from . import backward, split_backward
from .capture import refuse_part_of_pass
from .containers import Copy, still_shared
from .root import Root
from .runtime import Runtime, locate
from .schedule import Call, Prediction, Tape
from .tensors import all_tensors, map_tensors, move_tensors


class _Running(NamedTuple):
    unit: Unit
    call: Call | None  # None without gradients
    ends_with_parent: bool  # with the call around it, not with a module of its own
    first_copy: int  # the index in the pass's copies at which its own begin
    arguments: list[Any]  # as the module gets them


class ForwardPass:
    """One outermost forward, or one recomputation by activation checkpointing."""

    def __init__(self, unit: Unit, root: Root, trains: bool) -> None:
        self.task = compat.graph_task_id()
        self.is_recomputation = self.task != compat.NO_GRAPH_TASK
        self.roots: dict[Root, Runtime] = {}
        self._thread, self._trains = threading.get_ident(), trains
        self._caller: FrameType | None = frames.caller()  # None once the pass is over
        self._is_captured = is_capturing(unit.mesh.device)
        self._schedule, self._tape = root.schedule, Tape()
        self._prediction = Prediction([]) if self.is_recomputation else root.schedule.predict(unit)
        self._running: list[_Running] = []  # outermost first
        self._prefetched: list[Unit] = []
        self._expected: list[Unit] = []  # to run next
        self._copies: list[Copy] = []  # that modules may still write to, oldest first

    def is_running(self) -> bool:
        return self._caller is not None and frames.is_running(self._caller, self._thread)

    def admits_caller(self) -> bool:
        if self._thread == threading.get_ident():
            return True
        # A backward that this forward has started runs its hooks on the device's own thread.
        return compat.in_backward() and (
            self.is_recomputation or frames.backward_depth(self._thread) > 0
        )

    def abandon(self) -> None:
        for running in self._running:
            running.unit.end_call(id(running))
        for root, runtime in self.roots.items():
            runtime.interrupt(root)
        self._close()

    def is_inside(self, unit: Unit) -> bool:
        return unit in [running.unit for running in self._running]

    def enter(self, unit: Unit, runtime: Runtime, root: Root, grad_enabled: bool) -> None:
        if unit.mesh.has_streams and not self._is_captured and is_capturing(unit.mesh.device):
            refuse_part_of_pass(unit.name)
        if root not in self.roots:
            self._admit(runtime, root)
        if not self.is_recomputation:
            before, self._expected = self._expected, self._prediction.advance(unit, root.lookahead)
            for skipped in before:
                if skipped is not unit and skipped not in self._expected:
                    skipped.reshard_if_idle()  # it was prefetched, but did not run
            unit.start_gather()  # before the prefetch, which would take its slot
            self._prefetch_after(unit)
        if not grad_enabled and compat.in_custom_function():
            unit.expect_recomputation()
        unit.unshard()
        if self._running and _is_kept_list(unit) and not self.is_inside(unit):
            self._push(unit, grad_enabled, ends_with_parent=True)
        self._push(unit, grad_enabled, ends_with_parent=False)

    def convert_arguments(self, unit: Unit, arguments: Any) -> Any:
        """Move and cast the arguments of the call that has just been entered."""
        if unit.moves_inputs:
            arguments = move_tensors(arguments, unit.mesh.device, self._copies)
        precision = unit.settings.precision
        if precision.cast_forward_inputs and precision.param_dtype is not None:
            cast = functools.partial(_cast, precision.param_dtype)
            arguments = map_tensors(arguments, cast, self._copies)
        self._running[-1].arguments.extend(arguments)
        return arguments

    def ending_with(self, unit: Unit) -> list[Unit]:
        """The units whose calls end when `unit`'s does, innermost first."""
        inner = itertools.takewhile(lambda each: each.unit is not unit, reversed(self._running))
        return [*(each.unit for each in inner if each.ends_with_parent), unit]

    def finish_output(self, unit: Unit, output: Any) -> tuple[Any, bool]:
        """Hook backward onto `unit`'s output. Returns it, and whether it is part of a graph."""
        running = [each for each in self._running if each.unit is unit][-1]
        call, first = running.call, running.first_copy
        for each in reversed(self._copies):
            each.write_back()
        dtype = None if running.ends_with_parent else unit.settings.precision.output_dtype
        finish = functools.partial(_finish_tensor, unit, call is not None, dtype)
        returned: list[Copy] = []
        output = map_tensors(output, finish, returned)
        if returned or len(self._copies) > first:
            converted = self._copies[first:]
            self._copies[first:] = still_shared(converted, returned, running.arguments, output)
        return output, call is not None and _hook_outputs(output, self._tape, call)

    def leave(self, unit: Unit, has_graph: bool) -> None:
        if not self._running:  # abandoned meanwhile
            return
        while self._running[-1].unit is not unit:  # cut short by an exception that a module caught
            runtime, root = locate(self._running[-1].unit)
            runtime.interrupt(root)
            self._pop()
        call = self._pop()
        trains = call is not None and call.exit is not None
        if trains and not self.is_recomputation:
            unit.expect_backward(call)
        if not self.is_recomputation and not unit.is_running:
            _pin_after_forward(unit, trains)
        unit.reshard_if_idle()
        # Unit by unit, so that the next activations reuse the memory at once.
        for gradient in () if self.is_recomputation else unit.gradients():
            gradient.free_if_cleared()
        if not has_graph or unit.settings.kept_by_budget:
            unit.bind_sharded_if_idle()
        if not self._running:
            self._end()

    def close_if_empty(self) -> None:
        """Call when `enter` has raised, since no `leave` will follow."""
        if not self._running:
            self.abandon()

    def _admit(self, runtime: Runtime, root: Root) -> None:
        is_new = runtime not in self.roots.values()
        self.roots[root] = runtime
        if is_new:
            runtime.begin(self)
        if not self.is_recomputation:
            compat.wrap_split_backward(split_backward.for_inputs, split_backward.for_weights)
            root.begin_forward(runtime.resources, backward.gradient_arrived, self._trains)

    def _prefetch_after(self, unit: Unit) -> None:
        for following in (chosen := unit.forward_prefetch) or self._expected:
            runtime, root = locate(following)
            if root not in self.roots:
                runtime.run(root, self._admit, runtime, root)
            self._prefetched.append(following)
            following.start_gather(unit, if_room=not chosen)

    def _push(self, unit: Unit, grad_enabled: bool, ends_with_parent: bool) -> None:
        call = self._tape.record_entry(unit) if grad_enabled else None
        running = _Running(unit, call, ends_with_parent, len(self._copies), [])
        self._running.append(running)
        unit.begin_call(id(running))

    def _pop(self) -> Call | None:
        running = self._running[-1]
        running.unit.end_call(id(running))
        self._running.pop()
        return running.call

    def _end(self) -> None:
        for unit in self._prefetched:
            unit.reshard_if_idle()
        if not self.is_recomputation:
            self._schedule.record(self._prediction.actual)
            for root in self.roots:
                root.finish_reading_host()
        self._close()

    def _close(self) -> None:
        for runtime in self.roots.values():
            runtime.end(self)
        # Its thread may hold a pass that is over until the next forward, but not the model with it.
        self._caller, self.roots, self._running, self._prefetched = None, {}, [], []
        self._tape, self._prediction, self._expected, self._copies = Tape(), Prediction([]), [], []


class _Thread(threading.local):
    """Forwards nest across models and runtimes, so each thread has one stack of them."""

    def __init__(self) -> None:
        self.passes: list[ForwardPass] = []


_this_thread = _Thread()


def enter(unit: Unit, args: Any, kwargs: Any) -> tuple[Any, Any]:
    if unit.state is UnitState.SUSPENDED:
        return args, kwargs
    runtime, root = locate(unit)
    current = runtime.run(root, _enter, unit, runtime, root, torch.is_grad_enabled())
    args, kwargs = current.convert_arguments(unit, (args, kwargs))
    return args, kwargs


def leave(unit: Unit, output: Any) -> Any:
    """Also runs, with None, if the forward or `enter` raised."""
    for current in reversed(_this_thread.passes):
        if current.is_inside(unit):
            for ending in current.ending_with(unit):
                output, has_graph = current.finish_output(ending, output)
                runtime, root = locate(ending)
                runtime.resume(root, current.leave, ending, has_graph)
            break
    return output


def _enter(unit: Unit, runtime: Runtime, root: Root, grad_enabled: bool) -> ForwardPass:
    passes = _this_thread.passes
    # The runtime has just checked its own passes.
    while passes and passes[-1] not in runtime.passes and not passes[-1].is_running():
        passes.pop()
    is_outermost = not passes or passes[-1].task != compat.graph_task_id()
    if is_outermost:
        passes.append(ForwardPass(unit, root, grad_enabled))
    current = passes[-1]
    try:
        current.enter(unit, runtime, root, grad_enabled)
    except BaseException:
        current.close_if_empty()
        raise
    if not current.is_recomputation and unit.mesh.has_streams:
        unit.set_moves_inputs(is_outermost or unit.parent is None)
    return current


def _is_kept_list(unit: Unit) -> bool:
    """Such a unit runs from its first module's call to the end of the call around that.

    As under FSDP2, a fused loss may then read the weight of `[norm, head]` without calling `head`.
    """
    return unit.is_list and unit.parent is not None and not unit.reshards_after_forward


def _pin_after_forward(unit: Unit, trains: bool) -> None:
    """By default a root stays gathered, but only for a backward, or because the user said so."""
    is_default = unit.settings.strategy.weights_after_forward is None
    if (trains or Pin.USER in unit.pins or not is_default) and not unit.reshards_after_forward:
        unit.pin(Pin.STRATEGY)
    else:
        unit.unpin(Pin.STRATEGY, Pin.USER)
        if trains and unit.settings.kept_by_budget:
            unit.pin(Pin.STRATEGY)


def _cast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _finish_tensor(
    unit: Unit, trains: bool, dtype: torch.dtype | None, tensor: torch.Tensor
) -> torch.Tensor:
    tensor = tensor if dtype is None else _cast(dtype, tensor)
    if tensor.layout is not torch.strided or tensor.is_nested:
        return tensor
    if compat.is_transforming():  # which hides its memory and its nodes
        return tensor.clone()
    if unit.is_viewed_by(tensor):  # a weight, or a view of one
        return tensor.clone()
    # Backward must meet our hook before any other node of this call, such as an auxiliary loss
    # computed after the output. Autograd runs the newest node first, so add one if need be.
    # A root's tape is played from its end anyway, and its weights are there.
    matters = unit.groups and (unit.parent or unit.reshards_after_forward)
    if trains and matters and tensor.requires_grad and not compat.is_newest_node(tensor.grad_fn):
        view = tensor.view_as(tensor)
        if type(tensor) is torch.Tensor:
            vars(view).update(vars(tensor))
        return view
    return tensor


def _hook_outputs(output: Any, tape: Tape, call: Call) -> bool:
    """Returns whether any output is part of a graph."""
    nodes: list[Any] = []
    tensors = all_tensors(output)
    if compat.is_transforming():
        tensors = itertools.chain.from_iterable(map(compat.layers_of, tensors))
    for tensor in tensors:
        # An in-place edit of a view takes the view's node out of the graph, but not its base's.
        base = compat.view_base(tensor)
        nodes += [tensor.grad_fn] if base is None else [tensor.grad_fn, base.grad_fn]
    nodes = [node for node in nodes if node is not None]
    if nodes or call.unit.gradients():
        hook = functools.partial(backward.reach, tape, tape.record_exit(call))
        for node in nodes:
            node.register_prehook(hook)
    return bool(nodes)
