"""Plays tapes in reverse: gathers each unit before its backward, and reduces after it."""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any

import torch

from .. import _compat as compat
from .._compat import frames
from .._device.ordering import current_stream, wait_stream
from .._device.timing import traced
from .._state.gradient import Gradient, GradientState
from .._state.unit import Pin, Unit
from . import agreement
from .reductions import Reductions
from .root import Root
from .runtime import Runtime, locate
from .schedule import Call, Tape
from .split_backward import WeightPass


class _Finishing:
    """Finishes a backward's reductions, and runs post-accumulate hooks as early as is safe."""

    def __init__(self) -> None:
        self._is_nested = False
        self._has_more: dict[Gradient, bool] = {}  # whether its unit's backward may run again

    def note_call(self, gradient: Gradient, unit: Unit) -> None:
        if gradient.is_awaited:
            self._has_more[gradient] = unit.may_run_backward

    def note_nested_backward(self) -> None:
        """Within one backward a parameter gets one gradient, but nested ones may each add more."""
        self._is_nested = True

    def finish(self, gradient: Gradient) -> None:
        gradient.finish_reduction()
        is_ready = gradient.is_awaited and gradient.state is GradientState.REDUCED
        if is_ready and agreement.is_final(
            gradient, self._is_nested or self._has_more.get(gradient, True)
        ):
            gradient.publish_early()


class BackwardPass:
    """One runtime's part in a backward, and in those that reentrant checkpointing nests in it."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.roots: dict[Root, list[Unit]] = {}
        self._is_abandoned = False
        # For each graph task, its final callback. Autograd drops that uncalled if the task raises.
        self._tasks: dict[int, weakref.ref[Any]] = {}
        self._threads: set[int] = set()  # that autograd has run our hooks on
        self._streams: set[torch.Stream | None] = set()  # autograd uses those of the forward
        self._open: set[Call] = set()
        self._prefetched: list[Unit] = []
        self._finishing = _Finishing()
        self._reductions = Reductions(self._finishing.finish)

    def is_running(self) -> bool:
        if not self._tasks or None in [callback() for callback in self._tasks.copy().values()]:
            return False
        # A device's thread may drop the callback only after backward() has raised.
        return compat.in_backward() or frames.is_any_thread_in_backward()

    def admits_caller(self) -> bool:
        task, thread = compat.graph_task_id(), threading.get_ident()
        if task in self._tasks:
            self._threads.add(thread)
            return True
        if task == compat.NO_GRAPH_TASK:
            return False
        # A nested backward is called from Python, on a thread where the outer one is running.
        if frames.caller() is not None:
            return thread in self._threads
        # If that is the CPU's thread, the device's own thread still runs the device's nodes.
        return any(frames.backward_depth(each) > 1 for each in self._threads.copy())

    def abandon(self) -> None:
        self._is_abandoned = True
        for call in self._open:
            call.unit.end_call(call)
        for root, units in self.roots.items():
            self.runtime.interrupt(root, discard_gradients=True)
            for unit in units:
                unit.drop_uncollected_gradients()
        self.runtime.end(self)
        self._tasks.clear()

    def refuse_if_abandoned(self) -> None:
        if self._is_abandoned:
            raise RuntimeError(
                "This backward's gradients were discarded, because a backward nested in it failed "
                "or another thread used its model. Call zero_grad(), and run the step again."
            )

    def join(self, task: int, callback: Any, root: Root) -> None:
        if task not in self._tasks:
            # After a failure the user's next step is likely to read the parameters.
            self._tasks[task] = weakref.ref(callback, self._on_failure)
            self._threads.add(threading.get_ident())
            if len(self._tasks) > 1:
                self._finishing.note_nested_backward()
        if root not in self.roots:
            self.roots[root] = root.units()
            root.begin_backward()

    def leave(self, task: int, creates_graph: bool) -> None:
        if len(self._tasks) == 1:
            self._end(creates_graph)
            self.runtime.end(self)
        del self._tasks[task]

    def begin_call(self, call: Call, tape: Tape) -> None:
        unit = call.unit
        self._note_stream(unit)
        self._open.add(call)
        unit.begin_call(call)
        unit.bind_sharded()  # so that unsharding it catches up with freezing since the forward
        if unit.settings.gather_in_backward:
            unit.start_gather()
        assert call.exit is not None
        for following in (chosen := unit.backward_prefetch):
            self._prefetched.append(following)
            following.start_gather(unit)
        expected = None if chosen else tape.exit_before(call.exit)
        if expected is not None and expected.unit.settings.gather_in_backward:
            self._prefetched.append(expected.unit)
            expected.unit.start_gather(unit, if_room=True)
        if unit.settings.gather_in_backward:
            unit.unshard()

    def end_call(self, call: Call, creates_graph: bool) -> None:
        unit, settings = call.unit, call.unit.settings
        self._note_stream(unit)
        unit.end_call(call)
        unit.note_backward(call)
        self._open.remove(call)
        if creates_graph:  # that graph carries no hooks of ours
            unit.pin(Pin.DOUBLE_BACKWARD)
        unit.rest_after_backward(reusable=not call.is_first)
        if not call.is_first or not (gradients := unit.gradients()):
            return
        unit.collect_gradients()
        for gradient in gradients:
            gradient.mark_unreduced()
            self._finishing.note_call(gradient, unit)
        if settings.strategy.syncs_gradients:
            self._reductions.add(gradients, settings.max_reductions)
            for gradient in gradients:
                gradient.start_reduction()

    def is_open(self, call: Call) -> bool:
        return call in self._open

    def _note_stream(self, unit: Unit) -> None:
        if unit.mesh.has_streams:
            self._streams.add(current_stream(unit.mesh.device))

    def _end(self, creates_graph: bool) -> None:
        for stream in self._streams:
            wait_stream(stream)
        for unit in self._prefetched:
            unit.reshard_if_idle()
        self._reductions.finish()
        for units in () if creates_graph else self.roots.values():
            for unit in units:
                if Pin.DOUBLE_BACKWARD in unit.pins:
                    unit.unpin(Pin.DOUBLE_BACKWARD)
                    unit.reshard_if_idle()
        for root, units in self.roots.items():
            complete = self.runtime.completion(root)
            traced("end backward of", units[0].name, root.end_backward, complete)

    def _on_failure(self, _: object) -> None:
        self.runtime.settle()


class _GraphTask:
    """One run of autograd's engine, and how far it has played each tape."""

    def __init__(self, identity: int) -> None:
        self._identity = identity
        self._passes: dict[Root, BackwardPass] = {}
        self._positions: dict[Tape, int] = {}
        self._creates_graph = False
        callback = functools.partial(_GraphTask._end, self)  # no traceback keeps a partial alive
        self._callback = weakref.ref(callback)
        compat.after_graph_task(callback)

    def join(self, unit: Unit) -> BackwardPass:
        if (current := self._passes.get(unit.outermost().root)) is None:
            runtime, root = locate(unit)
            current = runtime.run(root, self._join, runtime, root)
        current.refuse_if_abandoned()
        return current

    def reach(self, tape: Tape, position: int, creates_graph: bool) -> None:
        """Autograd runs newer nodes first, so whatever came after `position` is done."""
        self._creates_graph = creates_graph
        if tape not in self._positions:
            for later in [other for other in self._positions if other.began > tape.ended]:
                self._play(later, 0)
            self._positions[tape] = len(tape.events)
        self._play(tape, position)

    def _join(self, runtime: Runtime, root: Root) -> BackwardPass:
        current = next((each for each in runtime.passes if isinstance(each, BackwardPass)), None)
        if current is None:
            runtime.begin(current := BackwardPass(runtime))
        current.join(self._identity, self._callback(), root)
        self._passes[root] = current
        return current

    def _play(self, tape: Tape, stop: int) -> None:
        for position in reversed(range(stop, self._positions[tape])):
            self._positions[tape], call = position, tape.events[position]
            if call.exit == position:
                current = self.join(call.unit)
                traced("before backward of", call.unit.name, current.begin_call, call, tape)
            elif call.exit is not None and (current := self.join(call.unit)).is_open(call):
                arguments = (call, self._creates_graph)
                traced("after backward of", call.unit.name, current.end_call, *arguments)

    @compat.never_compiled
    def _end(self) -> None:
        if self._passes:
            root, first = next(iter(self._passes.items()))
            first.runtime.resume(root, self._finish_tapes)
        for current, root in {each: root for root, each in self._passes.items()}.items():
            current.refuse_if_abandoned()
            current.runtime.resume(root, current.leave, self._identity, self._creates_graph)
        del _tasks[self._identity]

    def _finish_tapes(self) -> None:
        for tape in sorted(self._positions, key=lambda tape: -tape.began):
            self._play(tape, 0)


# Autograd holds each, through its final callback. This only finds them by autograd's number.
_tasks: weakref.WeakValueDictionary[int, _GraphTask] = weakref.WeakValueDictionary()


@compat.never_compiled  # as it would be if a compiled function called backward()
def reach(tape: Tape, position: int, _: Any) -> None:
    """The hook on a call's outputs."""
    runtime, root = locate(tape.events[position].unit)
    if not any(type(each) is WeightPass and each.is_running() for each in runtime.passes):
        runtime.run(root, _this_task().reach, tape, position, torch.is_grad_enabled())


def gradient_arrived(reference: weakref.ref[Unit], _: torch.Tensor) -> None:
    """The hook on unsharded parameters. It catches gradients that passed no call's outputs."""
    unit, task = reference(), compat.graph_task_id()
    if unit is None or (unit.gradient_task == task and not unit.mesh.has_streams):
        return
    if unit.note_gradient(task):
        _join(unit)


@compat.never_compiled
def _join(unit: Unit) -> None:
    _this_task().join(unit)


def finalize(top: Unit) -> Reductions:
    """Reshard a model and start its reductions, as a last backward would with today's settings."""
    runtime, root = locate(top)
    runtime.settle()
    if compat.in_backward() or any(each.is_running for each in root.units()):
        raise RuntimeError("Call finalize_backward after forward and backward have ended.")
    if root.backwards_since_forward > 1:
        _refuse_ddp_children(top)
    for module in top.stock_roots:
        compat.finalize_stock(module)
    return runtime.run(root, root.finalize_backward, runtime.completion(root))


def _refuse_ddp_children(top: Unit) -> None:
    for module in top.modules():
        for name, inner in module.named_modules():
            if compat.runs_on_ddp(inner):
                raise RuntimeError(
                    f"The gradients of {name!r} were not averaged: DDP reduces only the first "
                    "backward after a forward, and a pipeline runs several in a row. Shard that "
                    "module with mfsdp, or use the replicate of replicate_with_fsdp."
                )


def _this_task() -> _GraphTask:
    identity = compat.graph_task_id()
    task = _tasks.get(identity)
    if task is None:
        task = _tasks[identity] = _GraphTask(identity)
    return task
