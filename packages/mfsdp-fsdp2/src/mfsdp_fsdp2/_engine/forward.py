"""Gathers and releases units around their forward."""

from __future__ import annotations

import functools
import sys
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from .. import _compat as compat
from . import backward
from .capture import refuse_part_of_pass
from .faults import spreading_faults
from .root import Root, root_of
from .streams import is_capturing
from .tape import Call, Tape
from .tensors import all_tensors, map_tensors, move_tensors
from .unit import Unit, living


class _Pass:
    """One outermost forward."""

    def __init__(self, unit: Unit, task: int, trains: bool) -> None:
        self.task, self._trains = task, trains
        self.is_recomputation = task != compat.NO_GRAPH_TASK
        self.is_captured = is_capturing(unit.mesh.device)
        self.tape = Tape()
        self.caller = _calling_frame()
        self._unit = unit
        self._roots: set[Root] = set()
        self._expected = [] if self.is_recomputation else living(unit.forward_order)
        self._position = 0
        self._order: list[Unit] = []
        self._prefetched: list[Unit] = []

    def admit(self, unit: Unit) -> None:
        root = root_of(unit)
        if root not in self._roots and not self.is_recomputation:
            root.begin_forward(self._trains)
            self._roots.add(root)

    def prefetch_after(self, unit: Unit) -> None:
        if self.is_recomputation:
            return
        self._order.append(unit)
        expected = self._expected_after(unit)
        for chosen in living(unit.forward_prefetch):
            self.admit(chosen)
            chosen.start_gather(unit)
            self._prefetched.append(chosen)
        if expected is not None and not unit.forward_prefetch:
            self.admit(expected)
            expected.prefetch(unit)
            self._prefetched.append(expected)

    def drop_wrong_guess(self, unit: Unit) -> None:
        """Free the slot of a prefetched unit that is not the one that came."""
        if self._position < len(self._expected) and self._expected[self._position] is not unit:
            self._expected[self._position].release_if_idle()

    def end(self) -> None:
        for unit in self._prefetched:
            unit.release_if_idle()
        if not self.is_recomputation:
            self._unit.forward_order = list(map(weakref.ref, self._order))
        for root in self._roots:
            root.finish_reading_host()

    def _expected_after(self, unit: Unit) -> Unit | None:
        """The unit that followed this one last time."""
        try:
            self._position = self._expected.index(unit, self._position) + 1
            return self._expected[self._position]
        except (ValueError, IndexError):
            return None


@dataclass
class _Running:
    unit: Unit
    within: _Pass
    call: Call | None


# Calls nest across models too, so like autograd's own state this is one per process.
_running: list[_Running] = []


def enter(unit: Unit, args: Any, kwargs: Any) -> tuple[Any, Any]:
    if unit.is_suspended:
        return args, kwargs
    grad_enabled, task = torch.is_grad_enabled(), compat.graph_task_id()
    with compat.NoGradGuard(), spreading_faults(unit):
        if unit.users:
            _recover_if_interrupted(unit)
        backward.recover_if_failed()
        is_outermost = not _running or _running[-1].within.task != task
        within = _Pass(unit, task, grad_enabled) if is_outermost else _running[-1].within
        if not within.is_captured and is_capturing(unit.mesh.device):
            refuse_part_of_pass(unit.name)
        within.admit(unit)
        within.drop_wrong_guess(unit)
        unit.start_gather()
        within.prefetch_after(unit)
        unit.show()
        unit.users += 1
        call = within.tape.record_entry(unit) if grad_enabled else None
        _running.append(_Running(unit, within, call))
    device, precision = unit.mesh.device, unit.settings.precision
    if not within.is_recomputation:  # which repeats what the forward did
        unit.moves_inputs = (is_outermost or unit.parent is None) and device.type != "cpu"
    if unit.moves_inputs:
        args, kwargs = move_tensors((args, kwargs), device)
    if precision.cast_forward_inputs and precision.param_dtype is not None:
        args, kwargs = map_tensors((args, kwargs), functools.partial(_cast, precision.param_dtype))
    return args, kwargs


def leave(unit: Unit, output: Any) -> Any:
    """Also runs, with None, if the forward raised."""
    if not _running or _running[-1].unit is not unit:  # `enter` did not finish
        return output
    running = _running.pop()
    within, call = running.within, running.call
    unit.users -= 1
    output = map_tensors(output, functools.partial(_finish_output, unit, call is not None))
    has_graph = call is not None and _hook_outputs(output, within.tape, call)
    trains = call is not None and call.exit is not None
    if not within.is_recomputation and not unit.users:
        # A root stays gathered for its backward, or because the user said so.
        is_wanted = trains or unit.requested or unit.settings.reshard_after_forward is not None
        unit.stays = is_wanted and not unit.reshards_after_forward
        unit.requested &= unit.stays
    with compat.NoGradGuard(), spreading_faults(unit):
        unit.release_if_idle()
        # Unit by unit: activations then fill the gaps before malloc returns them to the system.
        for gradients in () if within.is_recomputation else unit.gradients():
            gradients.vacate_if_cleared()
        if not has_graph and not unit.users:
            unit.hide()
        if not _running or _running[-1].within is not within:
            within.end()
    return output


def abandon() -> None:
    """Forget the forwards that never finished."""
    while _running:
        running = _running.pop()
        running.unit.users -= 1
        running.unit.release()
        running.within.end()


def _cast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _finish_output(unit: Unit, trains: bool, tensor: torch.Tensor) -> torch.Tensor:
    if (dtype := unit.settings.precision.output_dtype) is not None:
        tensor = _cast(dtype, tensor)
    if tensor.layout is not torch.strided or tensor.is_nested:
        return tensor
    if unit.is_viewed_by(compat.local_part(tensor)):  # a weight, or a view of one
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
    for tensor in all_tensors(output):
        # An in-place edit of a view takes the view's node out of the graph, but not its base's.
        base = compat.view_base(tensor)
        nodes += [tensor.grad_fn] if base is None else [tensor.grad_fn, base.grad_fn]
    nodes = [node for node in nodes if node is not None]
    if nodes or call.unit.gradients():
        hook = functools.partial(backward.reach, tape, tape.record_exit(call))
        for node in nodes:
            node.register_prehook(hook)
    return bool(nodes)


def _calling_frame() -> FrameType | None:
    """The frame that will call `leave`: the nearest one outside this package and dynamo."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_WRAPPERS):
        frame = frame.f_back
    return frame


_WRAPPERS = ("mfsdp_fsdp2._engine", "torch._dynamo", "torch._compile")


def _recover_if_interrupted(unit: Unit) -> None:
    """Tell a unit that calls itself from one whose forward was cut short, as by Ctrl-C."""
    if compat.in_backward() or not _running:
        return
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not _running[0].within.caller:
        frame = frame.f_back
    if frame is None:
        abandon()
