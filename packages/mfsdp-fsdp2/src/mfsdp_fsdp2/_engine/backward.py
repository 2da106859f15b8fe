"""Plays tapes in reverse: gathers each unit before its backward, and reduces after it."""

from __future__ import annotations

import contextlib
import operator
import weakref
from collections import deque
from typing import Any

import torch
from mfsdp_comm import CommunicationError

from .. import _compat as compat
from .faults import spreading_faults
from .gradients import Gradients
from .root import Root, root_of
from .streams import current_stream, follow
from .tape import Call, Tape
from .timing import traced
from .unit import Unit, living


class _Backward:
    """One backward, with those nested in it by reentrant checkpointing."""

    def __init__(self) -> None:
        self.failed = False
        # For each graph task, the position that each of its tapes has been played down to.
        self.tasks: dict[int, dict[Tape, int]] = {}
        self._roots: dict[Root, list[Unit]] = {}
        self._open: set[Call] = set()
        self._reducing: deque[list[Gradients]] = deque()
        self._prefetched: list[Unit] = []
        self._streams: set[torch.Stream | None] = set()  # autograd uses those of the forward

    def admit(self, unit: Unit) -> None:
        root = root_of(unit)
        if root not in self._roots:
            self._roots[root] = root.units()
            root.begin_backward()

    def reach(self, task: int, tape: Tape, position: int) -> None:
        """Autograd runs newer nodes first, so whatever came after `position` is done."""
        playing = self.tasks[task]
        if tape not in playing:
            for later in [other for other in playing if other.began > tape.ended]:
                self._play(playing, later, 0)
            playing[tape] = len(tape.events)
        self._play(playing, tape, position)

    def end_task(self, task: int) -> None:
        playing = self.tasks[task]
        for tape in sorted(playing, key=lambda tape: -tape.began):
            self._play(playing, tape, 0)
        del self.tasks[task]

    def end(self) -> None:
        for stream in self._streams:
            follow(stream)
        for unit in self._prefetched:
            unit.release_if_idle()
        self._make_room(0)
        for units in () if _creates_graph else self._roots.values():
            for unit in filter(operator.attrgetter("is_held"), units):
                unit.is_held = False
                unit.release_if_idle()
        for root, units in self._roots.items():
            with spreading_faults(units[0]):
                traced("end backward of", units[0].name, root.end_backward)

    def hide(self) -> None:
        for units in self._roots.values():
            for unit in units:
                unit.hide()

    def abandon(self) -> None:
        for call in self._open:
            call.unit.users -= 1
        for units in self._roots.values():
            for unit in units:
                # If its backend broke, this model is lost, but the next one must not be.
                with contextlib.suppress(CommunicationError):
                    unit.discard_gradients()
                    if not unit.users:
                        unit.release()

    def _play(self, playing: dict[Tape, int], tape: Tape, stop: int) -> None:
        while playing[tape] > stop:
            position = playing[tape] = playing[tape] - 1
            call = tape.events[position]
            self._streams.add(current_stream(call.unit.mesh.device))
            with spreading_faults(call.unit):
                if call.exit == position:
                    traced("before backward of", call.unit.name, self._begin_call, call, tape)
                elif call in self._open:
                    traced("after backward of", call.unit.name, self._end_call, call)

    def _begin_call(self, call: Call, tape: Tape) -> None:
        unit = call.unit
        self.admit(unit)
        self._open.add(call)
        unit.users += 1
        unit.hide()  # so that showing it again catches up with freezing since the forward
        if unit.settings.gather_in_backward:
            unit.start_gather()
        assert call.exit is not None
        for chosen in living(unit.backward_prefetch):
            chosen.start_gather(unit)
            self._prefetched.append(chosen)
        following = None if unit.backward_prefetch else tape.exit_before(call.exit)
        if following is not None and following.unit.settings.gather_in_backward:
            following.unit.prefetch(unit)
            self._prefetched.append(following.unit)
        if unit.settings.gather_in_backward:
            unit.show()

    def _end_call(self, call: Call) -> None:
        unit, settings = call.unit, call.unit.settings
        self._open.remove(call)
        unit.users -= 1
        # The graph that create_graph=True builds reads the weights, and carries no hooks.
        unit.is_held |= _creates_graph
        if not unit.users:
            unit.stays, unit.requested = not settings.reshard_after_backward, False
            unit.hide()
            unit.release_if_idle(reusable=not call.is_first)
        if not call.is_first or not (all_gradients := unit.gradients()):
            return
        unit.collect_gradients()
        for gradients in all_gradients:
            gradients.has_local = True
        if settings.sync_gradients:
            self._make_room(settings.max_reductions - 1)
            for gradients in all_gradients:
                gradients.start_reduction(settings.all_reduce_gradients)
            self._reducing.append(all_gradients)

    def _make_room(self, in_flight: int) -> None:
        while len(self._reducing) > in_flight:
            for gradients in self._reducing.popleft():
                gradients.finish_reduction()


_current: _Backward | None = None
_creates_graph = False


class _EndOfTask:
    """Autograd calls this when a graph task ends, and drops it uncalled if the task raised."""

    def __init__(self, backward: _Backward, task: int) -> None:
        self._backward: _Backward | None = backward
        self._task = task

    def __call__(self) -> None:
        global _current
        backward = self._backward
        assert backward is not None
        with compat.NoGradGuard():
            backward.end_task(self._task)
            if not backward.tasks:
                backward.end()
                _current = None
        self._backward = None

    def __del__(self) -> None:
        # Nothing that waits for peers belongs here. But the user's next step is likely to be
        # zero_grad() or a checkpoint, and those must find the sharded parameters.
        if self._backward is not None and self._backward is _current:
            self._backward.failed = True
            with compat.NoGradGuard():
                self._backward.hide()


def reach(tape: Tape, position: int, _: Any) -> None:
    """The hook on a call's outputs."""
    global _creates_graph
    _creates_graph = torch.is_grad_enabled()
    with compat.NoGradGuard():
        backward, task = _join()
        backward.reach(task, tape, position)


def gradient_arrived(reference: weakref.ref[Unit], _: torch.Tensor) -> None:
    """The hook on gathered parameters: it catches gradients that passed no call's outputs."""
    unit = reference()
    if unit is not None and unit.mesh.device.type != "cpu":
        unit.gradient_streams.add(current_stream(unit.mesh.device))
    if unit is not None and not (unit.has_new_gradients and _current and not _current.failed):
        unit.has_new_gradients = True
        if not unit.users or _current is None:
            with compat.NoGradGuard():
                _join()[0].admit(unit)


def recover_if_failed() -> None:
    global _current
    if _current is not None and (_current.failed or not compat.in_backward()):
        failed, _current = _current, None
        failed.abandon()


def _join() -> tuple[_Backward, int]:
    global _current
    recover_if_failed()
    if _current is None:
        _current = _Backward()
    task = compat.graph_task_id()
    if task not in _current.tasks:
        _current.tasks[task] = {}
        compat.after_graph_task(_EndOfTask(_current, task))
    return _current, task
