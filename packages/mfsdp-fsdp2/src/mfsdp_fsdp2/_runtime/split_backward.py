"""A backward in two halves, as in zero-bubble pipelines: first the inputs, later the weights."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _compat as compat
from .._compat import frames
from .._state.group import Group
from .._state.parameter import STANDS_FOR
from .._state.unit import Unit, owners_of
from .root import Root
from .runtime import Runtime, locate

_Half = Callable[[Sequence[Any]], Any]
_Leaves = dict[Group, list[Any]]


class WeightPass:
    """Many small runs of autograd in no order of units, which count as one backward of a root.

    All units stay gathered throughout, and no tape is played.
    """

    def __init__(self, runtime: Runtime, root: Root) -> None:
        self.roots, self._runtime, self._root = (root,), runtime, root
        self._units = [unit for unit in root.units() if unit.has_been_unsharded]
        self._thread, self._caller = threading.get_ident(), frames.caller()

    def is_running(self) -> bool:
        return frames.is_running(self._caller, self._thread)

    def admits_caller(self) -> bool:
        if self._thread == threading.get_ident():
            return True
        return compat.in_backward() and frames.backward_depth(self._thread) > 0  # a device's thread

    def abandon(self) -> None:
        for unit in self._units:
            unit.end_call(self)
        self._runtime.interrupt(self._root, discard_gradients=True)
        self._runtime.end(self)

    def begin(self) -> None:
        self._runtime.run(self._root, self._gather)

    def end(self, leaves: _Leaves) -> None:
        self._runtime.resume(self._root, self._deliver, leaves)

    def _gather(self) -> None:
        self._runtime.begin(self)
        for unit in self._units:
            unit.begin_call(self)
            unit.start_gather()
        for unit in self._units:
            unit.unshard()

    def _deliver(self, leaves: _Leaves) -> None:
        self._root.begin_backward()
        for group in self._root.groups():
            if group.gradient is not None and group in leaves:
                found = [leaf.grad for leaf in leaves.pop(group)]
                group.gradient.accumulate(zip(group.parameters, found, strict=True), borrowed=True)
        for unit in self._units:
            unit.end_call(self)
            unit.rest_after_backward(reusable=False)
        self._root.end_backward(self._runtime.completion(self._root))
        self._runtime.end(self)


def for_inputs(parameters: list[torch.Tensor], half: _Half) -> Any:
    """An ordinary backward, once torch has found the weights in the graph."""
    own, owners = _resolve(parameters)
    for top in dict.fromkeys(unit.outermost() for unit, _ in owners):
        _refuse_torchs_modules(top)
    return half([*own, *(leaf for group in _leaves(owners).values() for leaf in group)])


def for_weights(parameters: list[torch.Tensor], half: _Half) -> Any:
    own, owners = _resolve(parameters)
    passes = [WeightPass(*each) for each in dict.fromkeys(locate(unit) for unit, _ in owners)]
    for each in passes:
        each.begin()
    leaves = _leaves(owners)
    result = half([*own, *(leaf for group in leaves.values() for leaf in group)])
    for each in passes:
        each.end(leaves)
    return result[: len(own)]


def _resolve(parameters: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[tuple[Unit, Group]]]:
    """Sharded parameters stay among the weights, since a penalty in the loss may use them."""
    own = [vars(each).get(STANDS_FOR, each) for each in parameters]
    return own, owners_of(own)


def _leaves(owners: list[tuple[Unit, Group]]) -> _Leaves:
    tensors = {group: group.unsharded.tensors for _, group in owners if group.unsharded}
    return {group: list(map(compat.graph_leaf, each)) for group, each in tensors.items() if each}


def _refuse_torchs_modules(top: Unit) -> None:
    for module in top.modules():
        for name, inner in module.named_modules():
            if compat.is_managed_by_torch(inner):
                raise NotImplementedError(
                    f"A zero-bubble schedule would give wrong gradients to {name!r}, which DDP, "
                    "replicate or torch's fully_shard manages. Shard it with mfsdp too."
                )
