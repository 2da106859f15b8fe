"""A group's gradients on their way from autograd to the sharded parameters."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence

import torch
from mfsdp_comm import DBuffer

from .._device.custom_comm import through_input_fn
from .._device.mesh import DataParallel
from .._device.slots import Lease
from .._device.streams import InFlight
from .parameter import ManagedParameter
from .reducer import Reducer
from .routes import GroupContext
from .settings import Settings
from .strategy import SCATTERED
from .transitions import FastEnum, refuse_move


class GradientState(FastEnum):
    """How far the newest gradients have come. It is the same on every rank."""

    REDUCED = enum.auto()  # all are in the sharded gradient, or there are none
    UNREDUCED = enum.auto()  # some rank holds gradients of its own
    REDUCING = enum.auto()  # a collective is in flight
    SCATTERED = enum.auto()  # reduce-scattered, but not yet summed over the replicas


# Before Python 3.12, reading a member from its class is slow.
_REDUCED, _UNREDUCED, _REDUCING, _SCATTERED = GradientState
_NEXT = {
    _REDUCED: (_UNREDUCED,),
    _UNREDUCED: (_UNREDUCED, _REDUCING),
    _REDUCING: (_REDUCED, _SCATTERED),
    _SCATTERED: (_UNREDUCED, _REDUCING),
}


class Gradient:
    """A group's gradient, as the sum of up to three parts.

    They are this rank's unreduced gradients, those that have only been reduce-scattered, and the
    sharded gradient, which `.grad` shows.
    """

    def __init__(
        self,
        parameters: Sequence[ManagedParameter],
        mesh: DataParallel,
        settings: Settings,
        context: GroupContext,
        reducer: Reducer,
    ) -> None:
        self.parameters, self.sharded, self.nbytes = parameters, reducer.sharded, reducer.nbytes
        self._mesh, self._settings, self._context, self._reducer = mesh, settings, context, reducer
        self._index = {each: index for index, each in enumerate(parameters)}
        self.state = _REDUCED
        self.is_lost = False  # interrupted outside a backward, and waiting for `discard`
        self.used = 0  # a bit for each parameter that got a gradient here in this backward
        self._unreduced: dict[int, torch.Tensor] = {}  # by parameter index
        self._scattered: DBuffer | None = None
        self._lease = Lease(context.pool)
        self._reduction: InFlight | None = None
        self._stops_at_scatter = False  # of the reduction in flight

    @property
    def holds_unreduced(self) -> bool:
        """On this rank."""
        return bool(self._unreduced)

    @property
    def is_incomplete(self) -> bool:
        """Whether another reduction must start before `.grad` can be read."""
        return self.state in (_UNREDUCED, _SCATTERED)

    @property
    def awaits_reduction(self) -> bool:
        """Whether a `.grad` that the user has not cleared is incomplete."""
        return self.is_incomplete and any(each.sharded.grad is not None for each in self.parameters)

    @property
    def is_due(self) -> bool:
        """Whether the strategy asks for a reduction that has not been made."""
        strategy = self._settings.strategy
        if self.state is _SCATTERED:
            return strategy.all_reduces_gradients
        return self.state is _UNREDUCED and strategy.syncs_gradients

    def free_if_cleared(self) -> None:
        if self._lease.slot is None:  # a reduction in flight may be writing to it
            self.sharded.free_if_cleared()

    def begin_backward(self) -> None:
        """Forget what belongs to gradients that the user has cleared."""
        self.finish_reduction()
        self.used = 0
        cleared = self.sharded.reopen()
        if len(cleared) == len(self.parameters):
            self._forget_incomplete()
            return
        for index in cleared:
            self._unreduced.pop(index, None)
            if self._scattered is not None:
                self._scattered.tensor(self.parameters[index].key).zero_()

    def accumulate(self, found: Iterable[tuple[ManagedParameter, torch.Tensor | None]]) -> None:
        """Add this rank's own gradients. Peers may have others, so this changes no state."""
        for parameter, gradient in found:
            # No index: frozen since the forward.
            if gradient is None or (index := self._index.get(parameter)) is None:
                continue
            if gradient.requires_grad or gradient.is_sparse or parameter.model_parallel:
                gradient = parameter.piece_gradient(gradient.detach())
            self.used |= 1 << index
            if (earlier := self._unreduced.get(index)) is not None:
                dtype = torch.promote_types(earlier.dtype, self._reducer.dtype)
                gradient = earlier.to(dtype).add_(gradient)
            self._unreduced[index] = gradient

    def mark_unreduced(self) -> None:
        """Call on every rank when any of them may have accumulated a gradient."""
        self.finish_reduction()
        self._move(_UNREDUCED)

    def start_reduction(self, completely: bool = False) -> None:
        """Start the move that the strategy asks for, or else the whole way. Collective."""
        strategy = self._settings.strategy
        goal = strategy.gradients_after_backward
        if completely or len(self._mesh.axes) == 1:
            goal = strategy.optimizer
        self._stops_at_scatter = goal == SCATTERED
        self._apply_input_fn()
        slot = self._lease.acquire(self.nbytes)
        issue = self._reducer.copy_in(self._unreduced, slot, goal, self._scattered)
        self._move(_REDUCING)
        context = self._context
        self._reduction = InFlight(context.streams, "reduce", self._reducer.tag, context.waits)
        slot.busy_with(self._reduction)
        self._reduction.launch(issue)

    def finish_reduction(self) -> None:
        if self.state is not _REDUCING:
            return
        assert self._reduction is not None and self._lease.slot is not None
        self._lease.slot.use_on_current_stream()
        self._reduction.wait_readable()
        self._scattered = None  # only now: the reduce stream was reading it
        if self._stops_at_scatter:
            self._scattered = self._reduction.result.clone()
        else:
            self._reducer.store(self._reduction)
        self._reduction = None
        self._lease.release()
        self._move(_SCATTERED if self._stops_at_scatter else _REDUCED)

    def reduce_if_due(self) -> None:
        """Make a reduction that no call started, as when a module ran only in an earlier pass."""
        if self.is_due:
            self.start_reduction()
            self.finish_reduction()

    def reduce_completely(self) -> None:
        """Reduce every part that is still waiting, whatever the strategy says. Collective."""
        if self.is_incomplete:
            self.start_reduction(completely=True)
            self.finish_reduction()

    def end_backward(self, used: int, complete: Callable[[], None]) -> None:
        """Set `.grad` on the parameters in `used`. If incomplete, a read calls `complete`."""
        self.sharded.publish(used, complete if self.is_incomplete else None)

    def start_finalizing(self, complete: Callable[[], None]) -> None:
        """Start a due reduction outside any backward. Until it ends, a read calls `complete`."""
        self._while_published(self._start_finalizing, complete)

    def finish_finalizing(self) -> None:
        self._while_published(self.finish_reduction)
        if not self.is_incomplete:
            self.complete()

    def complete(self) -> None:
        """Make `.grad` readable. Collective."""
        self._while_published(self._complete)

    def discard(self) -> None:
        """From any state, drop everything that has not reached the sharded gradient."""
        slot, reduction = self._lease.slot, self._reduction
        try:
            if slot is not None and reduction is not None:
                slot.use_on_current_stream()
                reduction.wait_readable()
        finally:
            self._reduction = None
            self._lease.release()
            self._forget_incomplete()
        self.sharded.reopen()
        self.is_lost = False

    def _while_published(self, work: Callable[..., None], *arguments: object) -> None:
        """The user holds `.grad`, and must not read half a reduction if `work` is cut short."""
        try:
            work(*arguments)
        except BaseException:
            self.is_lost = True
            self.sharded.invalidate()
            raise

    def _start_finalizing(self, complete: Callable[[], None]) -> None:
        self.begin_backward()
        if self.is_due:
            self.start_reduction()
        self.sharded.publish(0, complete)

    def _complete(self) -> None:
        self.finish_reduction()
        if self.sharded.is_deferred:
            self.begin_backward()
        self.reduce_completely()

    def _move(self, state: GradientState) -> None:
        if state not in _NEXT[self.state]:
            refuse_move(self._reducer.tag, self.state, state)
        self.state = state

    def _forget_incomplete(self) -> None:
        self._unreduced, self._scattered, self.state = {}, None, _REDUCED

    def _apply_input_fn(self) -> None:
        if (input_fn := self._settings.reduce_input_fn) is None or not self._unreduced:
            return
        indices = sorted(self._unreduced)
        gradients = [self._unreduced[index] for index in indices]
        dims = [self.parameters[index].dim for index in indices]
        ranks = self._mesh.count(self._mesh.shard_dims)
        gradients = through_input_fn(input_fn, gradients, dims, ranks, self._reducer.dtype)
        self._unreduced = dict(zip(indices, gradients, strict=True))
