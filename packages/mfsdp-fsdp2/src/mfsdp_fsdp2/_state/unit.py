"""What one `fully_shard` call manages."""

from __future__ import annotations

import contextlib
import enum
import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from mfsdp_comm import CommunicationError
from torch import nn

from .. import _compat as compat
from .._device.mesh import DataParallel
from .._device.ordering import current_stream, wait_stream
from .._tensor import DIVIDE_FACTOR
from .gradient import Gradient
from .group import Group
from .parameter import Location, ManagedParameter, is_sharded
from .routes import GroupContext
from .settings import Settings
from .strategy import WHOLE
from .transitions import FastEnum, refuse_move
from .unsharded_weight import UnshardedWeight

_T = TypeVar("_T")

UNIT = "_mfsdp_unit"  # the attribute of a sharded module that holds its unit
_OWNER = "_mfsdp_owner"  # the attribute of a sharded parameter that leads to its unit and group


class UnitState(FastEnum):
    SHARDED = enum.auto()  # holds no slot
    GATHERING = enum.auto()  # some groups hold slots, which may not be filled yet
    GATHERED = enum.auto()  # all weights are in slots, but modules have the sharded parameters
    UNSHARDED = enum.auto()  # modules have the unsharded parameters
    SUSPENDED = enum.auto()  # modules have the copies of full_parameters(), and hooks do nothing


# Before Python 3.12, reading a member from its class is slow.
_SHARDED, _GATHERING, _GATHERED, _UNSHARDED, _SUSPENDED = UnitState
_NEXT = {
    _SHARDED: (_GATHERING, _SUSPENDED),
    _GATHERING: (_GATHERED, _SHARDED),
    _GATHERED: (_UNSHARDED, _GATHERING, _SHARDED),
    _UNSHARDED: (_GATHERED,),
    _SUSPENDED: (_SHARDED,),
}


class Pin(FastEnum):
    """A reason to stay gathered while no forward or backward of the unit is running."""

    STRATEGY = enum.auto()  # it does not reshard after the pass that ran last
    USER = enum.auto()  # unshard() was called
    DOUBLE_BACKWARD = enum.auto()  # the graph that create_graph=True built reads the weights


class Unit:
    """Modules hold their unit and nothing here holds them, so a dropped model is freed at once."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        groups: list[Group],
        mesh: DataParallel,
        settings: Settings,
        ignored: list[Location],
    ) -> None:
        self._modules = [weakref.ref(module) for module in modules]
        self.groups, self.mesh, self.settings, self.ignored = groups, mesh, settings, ignored
        self.name, self.is_list = type(modules[0]).__name__, len(modules) > 1
        self.state = _SHARDED
        self.has_been_unsharded = False
        # The outermost modules within it that run on FSDP2's own engine.
        self.stock_roots = [root for each in modules for root in compat.stock_roots_in(each)]
        self.pins: set[Pin] = set()
        self.weights: list[UnshardedWeight] = []  # the groups', once they are prepared
        self.root: Any = None  # the runtime's state of the model, for while this unit is outermost
        self.runtime: Any = None
        self._calls: set[object] = set()  # the forwards and backwards that are running
        self._awaiting_backward: weakref.WeakSet[object] = weakref.WeakSet()  # graphs hold these
        self._may_be_recomputed = False
        self._parent: weakref.ref[Unit] | None = None
        self._forward_prefetch: list[weakref.ref[Unit]] = []
        self._backward_prefetch: list[weakref.ref[Unit]] = []
        self.moves_inputs = False  # to the device; a recomputation repeats what the forward did
        self.gradient_task: int | None = None  # the backward whose gradients wait for collection
        self._gradient_streams: set[torch.Stream | None] = set()  # that autograd made those on

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise RuntimeError(
            "A sharded module cannot be copied or pickled. Copy it before fully_shard, turn it "
            "back with unshard_model, or save its state_dict."
        )

    def __reduce__(self) -> NoReturn:
        self.__deepcopy__({})

    # Its place in the model

    def modules(self) -> list[nn.Module]:
        return living(self._modules)

    @property
    def parent(self) -> Unit | None:
        return self._parent() if self._parent else None

    def outermost(self) -> Unit:
        unit = self
        while parent := unit._parent and unit._parent():
            unit = parent
        return unit

    def place(self, name: str, parent: Unit | None) -> None:
        self.name = name
        if parent is not None:
            self._parent = weakref.ref(parent)

    def join_runtime(self, runtime: object, root: object) -> None:
        self.runtime, self.root = runtime, root

    def parameters(self) -> Iterator[ManagedParameter]:
        for group in self.groups:
            yield from group.parameters

    def meshes(self) -> list[DataParallel]:
        return [self.mesh, *(group.mesh for group in self.groups)]

    def gradients(self) -> list[Gradient]:
        return [group.gradient for group in self.groups if group.gradient is not None]

    @property
    def reshards_after_forward(self) -> bool:
        after_forward = self.settings.strategy.weights_after_forward
        # A root's weights are the first that backward needs.
        return self.parent is not None if after_forward is None else after_forward != WHOLE

    @property
    def forward_prefetch(self) -> list[Unit]:
        return living(self._forward_prefetch) if self._forward_prefetch else []

    @property
    def backward_prefetch(self) -> list[Unit]:
        return living(self._backward_prefetch) if self._backward_prefetch else []

    def set_forward_prefetch(self, units: Iterable[Unit]) -> None:
        self._forward_prefetch = list(map(weakref.ref, units))

    def set_backward_prefetch(self, units: Iterable[Unit]) -> None:
        self._backward_prefetch = list(map(weakref.ref, units))

    def set_moves_inputs(self, moves: bool) -> None:
        self.moves_inputs = moves

    # Set-up

    def split_groups_by_dtype(self) -> None:
        self.groups = [part for group in self.groups for part in group.split_by_dtype()]

    def prepare(
        self,
        contexts: Sequence[GroupContext],
        on_gradient: Callable[[weakref.ref[Unit], Any], None],
    ) -> None:
        """Call while sharded, with a context for each group. `on_gradient` gets every gradient."""
        reference = weakref.ref(self)
        for group, context in zip(self.groups, contexts, strict=True):
            group.prepare(context, functools.partial(on_gradient, reference))
            owner = (reference, weakref.ref(group))
            for parameter in group.parameters:
                if not parameter.is_stock:  # a stock DTensor pickles its attributes
                    vars(parameter.sharded)[_OWNER] = owner
                marks = {_OWNER: owner, DIVIDE_FACTOR: functools.partial(_factor_of, reference)}
                vars(parameter.local.untyped_storage()).update(marks)
        self.weights = [group.unsharded for group in self.groups if group.unsharded]

    def move_to(self, mesh: DataParallel, groups: list[Group]) -> None:
        """Take on a new layout. Call while sharded."""
        self.mesh, self.groups, self.weights = mesh, groups, []

    # Why it stays gathered

    @property
    def is_running(self) -> bool:
        return bool(self._calls)

    def begin_call(self, call: object) -> None:
        self._calls.add(call)

    def end_call(self, call: object) -> None:
        self._calls.discard(call)

    def pin(self, reason: Pin) -> None:
        self.pins.add(reason)

    def unpin(self, *reasons: Pin) -> None:
        self.pins.difference_update(reasons)

    # Its weights

    @property
    def has_all_slots(self) -> bool:
        return all(weight.has_slot for weight in self.weights)

    def start_gather(self, during: Unit | None = None, if_room: bool = False) -> None:
        """With `if_room`, as for a prefetch, only into slots that are free anyway."""
        if self.state is _SHARDED:
            self._move(_GATHERING)
        for weight in self.weights if self.state is _GATHERING else ():
            if not weight.has_slot and (not if_room or weight.has_room):
                weight.start_gather(during.name if during else None)

    def unshard(self) -> None:
        """Give the modules the unsharded parameters, gathering them if need be."""
        if self.state is _SUSPENDED:
            raise RuntimeError(f"{self.name} cannot be gathered inside full_parameters().")
        self.start_gather()
        for weight in self.weights:
            weight.finish_gather()  # even if unsharded already, since this may be another stream
        if self.state is _GATHERING:
            self._move(_GATHERED)
        if self.state is _GATHERED:
            self._move(_UNSHARDED)
            self.has_been_unsharded = True
            for group in self.groups:
                group.bind_unsharded()

    def bind_sharded(self) -> None:
        """Give the modules the sharded parameters back. Local; the weights stay gathered."""
        if self.state is _UNSHARDED:
            for weight in self.weights:
                weight.bind_sharded()
            self._move(_GATHERED)
            for weight in self.weights:
                weight.store_edits()

    def bind_sharded_if_idle(self) -> None:
        if not self._calls:
            self.bind_sharded()

    def reshard(self, reusable: bool = False) -> None:
        """Give the slots back. With `reusable`, a gather may find the weights still there."""
        self.pins.clear()
        self._release(reusable)

    def reshard_if_idle(self, reusable: bool = True) -> None:
        if not (self._calls or self.pins):
            self._release(reusable)

    def rest_after_backward(self, reusable: bool) -> None:
        if not self._calls:
            self.unpin(Pin.STRATEGY, Pin.USER)
            if not self.settings.strategy.reshards_after_backward:
                self.pin(Pin.STRATEGY)
            self.bind_sharded()
            self.reshard_if_idle(reusable)

    def forget_copies(self, stale: Collection[UnshardedWeight]) -> None:
        """Call between passes, with the weights whose main weight has changed on any rank."""
        if stale and self.state is _GATHERED and any(w in stale for w in self.weights):
            self._move(_GATHERING)
        for weight in self.weights:
            weight.forget_copies(weight in stale)
        if stale and not self.has_all_slots:
            self.unpin(Pin.STRATEGY)

    def suspend(self) -> None:
        self._release(reusable=False)
        self._move(_SUSPENDED)

    def resume(self) -> None:
        if self.state is _SUSPENDED:
            self._move(_SHARDED)

    def reset(self) -> None:
        """From wherever an interruption left it, become sharded and trust no gathered copy."""
        self.bind_sharded()
        for weight in self.weights:
            # If its backend broke, this model is lost, but others must still run.
            with contextlib.suppress(CommunicationError):
                weight.forget_copies(stale=True)
        self.reshard()

    def is_viewed_by(self, tensor: torch.Tensor) -> bool:
        if tensor.layout is not torch.strided or tensor.is_nested:
            return False
        local = compat.local_part(tensor)
        return True in [weight.is_viewed_by(local) for weight in self.weights]

    # Its gradients

    @property
    def may_run_backward(self) -> bool:
        """Whether some forward may yet need its weights, or add to its gradients."""
        return self._may_be_recomputed or bool(self._awaiting_backward)

    def expect_backward(self, call: object) -> None:
        self._awaiting_backward.add(call)

    def expect_recomputation(self) -> None:
        """Nothing tells when the last one has run, so this holds for good."""
        self._may_be_recomputed = True

    def note_backward(self, call: object) -> None:
        self._awaiting_backward.discard(call)

    def note_gradient(self, task: int) -> bool:
        """Autograd has made a gradient. Returns whether it is the first to wait, in this task."""
        if self.mesh.has_streams:
            self._gradient_streams.add(current_stream(self.mesh.device))
        is_first, self.gradient_task = task != self.gradient_task, task
        return is_first

    def collect_gradients(self) -> None:
        if self.gradient_task is not None:
            self.gradient_task = None
            is_foreign = any(list(map(wait_stream, self._gradient_streams)))
            self._gradient_streams.clear()
            reader = current_stream(self.mesh.device) if is_foreign else None
            for group in self.groups:
                group.collect_gradients(reader)

    def drop_uncollected_gradients(self) -> None:
        self.gradient_task = None
        for weight in self.weights:
            weight.take_gradients()

    def _release(self, reusable: bool) -> None:
        if self.state is _UNSHARDED:
            self.bind_sharded()
        if self.state in (_GATHERING, _GATHERED):
            for weight in self.weights:
                weight.release(reusable)
            self._move(_SHARDED)

    def _move(self, state: UnitState) -> None:
        if state not in _NEXT[self.state]:
            refuse_move(self.name, self.state, state)
        self.state = state


def unit_of(module: nn.Module) -> Unit | None:
    unit: Unit | None = vars(module).get(UNIT)
    return unit


def units_in(module: nn.Module) -> list[Unit]:
    return list(dict.fromkeys(filter(None, map(unit_of, module.modules()))))


def sharded_units(model: nn.Module, caller: str) -> list[Unit]:
    """Like `units_in`, but raises in the name of `caller` if there are none."""
    if units := units_in(model):
        return units
    raise ValueError(f"{caller} needs a model that mfsdp's fully_shard has sharded.")


def owners_of(parameters: Iterable[torch.Tensor]) -> list[tuple[Unit, Group]]:
    """The prepared groups that hold any of `parameters`, each with its unit."""
    found = [each.__dict__.get(_OWNER) or _owner_of_memory(each) for each in parameters]
    owners = dict(zip(map(id, found), found, strict=True))
    pairs = [(unit(), group()) for unit, group in filter(None, owners.values())]
    return [(unit, group) for unit, group in pairs if unit and group]


def _owner_of_memory(tensor: torch.Tensor) -> Any:
    """For stock DTensors, aliases, and after `.to()` on a submodule has cleared the attributes."""
    local = compat.local_or_self(tensor)
    is_plain = type(local) in (torch.Tensor, nn.Parameter) or is_sharded(tensor)
    is_plain = is_plain and local.layout is torch.strided
    return getattr(local.untyped_storage(), _OWNER, None) if is_plain else None


def _factor_of(reference: weakref.ref[Unit]) -> float | None:
    unit = reference()
    return None if unit is None else unit.settings.divide_factor


def living(references: Sequence[weakref.ref[_T]]) -> list[_T]:
    return [each for reference in references if (each := reference()) is not None]
