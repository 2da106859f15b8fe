"""A group's gradients on their way from autograd to the sharded parameters."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Iterable, Sequence

import torch
from mfsdp_comm import DBuffer

from .. import _compat as compat
from .._device.custom_comm import through_input_fn
from .._device.mesh import DataParallel
from .._device.slots import Lease
from .._device.streams import InFlight
from .parameter import ManagedParameter
from .reducer import Reducer, Reduction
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
_SHARDED = operator.attrgetter("sharded")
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
        self.shard_nbytes, self.tag = reducer.shard_nbytes, reducer.tag
        self.mesh, self.waits, self._streams = mesh, context.waits, context.streams
        self._settings, self._reducer = settings, reducer
        self._index = {each: index for index, each in enumerate(parameters)}
        self.state = _REDUCED
        self.is_lost = False  # interrupted outside a backward, and waiting for `discard`
        self.used = 0  # a bit for each parameter that got a gradient here in this backward
        self._was_published = False  # early, in this backward
        self.is_awaited = False  # by a post-accumulate hook, on any rank
        self._unreduced: dict[int, torch.Tensor] = {}  # by parameter index
        self._addends = 0  # the most that any rank may have summed since the last reduction
        self._has_uncounted = False  # whether a gradient has come since they were counted
        self._scattered: DBuffer | None = None
        self._lease, self._shard_lease = Lease(context.pool), Lease(context.pool)
        self._reduction: InFlight | None = None
        self._second_stage: InFlight | None = None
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

    @property
    def has_second_stage(self) -> bool:
        return self._second_stage is not None

    @property
    def has_hooks(self) -> bool:
        """On this rank."""
        return compat.has_post_accumulate_hooks(map(_SHARDED, self.parameters))

    @property
    def has_all(self) -> bool:
        """Whether this rank has sent a gradient for every parameter, in this backward."""
        return self.used == (1 << len(self.parameters)) - 1 and not self._unreduced

    @property
    def addends(self) -> int:
        """At most how many gradients this rank has summed since the last reduction."""
        return self._addends + self._has_uncounted

    def set_addends(self, count: int) -> None:
        self._addends, self._has_uncounted = count, False

    def set_awaited(self, is_awaited: bool) -> None:
        self.is_awaited = is_awaited

    def free_if_cleared(self) -> None:
        # A reduction in flight may be writing to it.
        if self._lease.slot is None and self._shard_lease.slot is None:
            self.sharded.free_if_cleared()

    def drop_if_cleared(self) -> None:
        """Call between steps. What the user has not cleared stays as it is."""
        if all(each.sharded.grad is None for each in self.parameters):
            self.begin_backward()
            self.sharded.drop_if_cleared()

    def begin_backward(self) -> None:
        """Forget what belongs to gradients that the user has cleared."""
        self.finish_reduction()
        self.used, self._was_published = 0, False
        cleared = self.sharded.reopen()
        if len(cleared) == len(self.parameters):
            self._forget_incomplete()
            return
        for index in cleared:
            self._unreduced.pop(index, None)
            if self._scattered is not None:
                self._scattered.tensor(self.parameters[index].key).zero_()

    def accumulate(
        self, found: Iterable[tuple[ManagedParameter, torch.Tensor | None]], borrowed: bool = False
    ) -> None:
        """Add this rank's own gradients. Peers may have others, so this changes no state.

        `borrowed` ones may share their memory, as those from `autograd.grad` do, so none is kept.
        """
        for parameter, gradient in found:
            # No index: frozen since the forward.
            if gradient is None or (index := self._index.get(parameter)) is None:
                continue
            if gradient.requires_grad or gradient.is_sparse or parameter.model_parallel:
                gradient = parameter.piece_gradient(gradient.detach(), self._reducer.dtype)
            self.used |= 1 << index
            self._has_uncounted = True
            if (earlier := self._unreduced.get(index)) is not None:
                dtype = torch.promote_types(earlier.dtype, self._reducer.dtype)
                gradient = earlier.to(dtype).add_(gradient)
            elif borrowed:
                gradient = gradient.clone(memory_format=torch.contiguous_format)
            self._unreduced[index] = gradient

    def count_all_as_used(self) -> None:
        """Have this backward end with zeros in the `.grad` of parameters that got no gradient."""
        if not self._was_published:
            self.used = (1 << len(self.parameters)) - 1

    def mark_unreduced(self) -> None:
        """Call on every rank when any of them may have accumulated a gradient."""
        self.finish_reduction()
        self._move(_UNREDUCED)
        self.set_addends(self._addends + 1)

    def start_reduction(self, completely: bool = False) -> None:
        """Start the move that the strategy asks for, or else the whole way. Collective."""
        strategy = self._settings.strategy
        goal = strategy.gradients_after_backward
        if completely or len(self.mesh.axes) == 1:
            goal = strategy.optimizer
        self._stops_at_scatter = goal == SCATTERED
        self._apply_input_fn()
        slot = self._lease.acquire(self.nbytes)
        shard_slot = None
        if self.shard_nbytes and not self._stops_at_scatter:
            shard_slot = self._shard_lease.acquire(self.shard_nbytes)
        reduction = Reduction(slot, goal, self._scattered, self._addends > 1, shard_slot)
        issue = self._reducer.copy_in(self._unreduced, reduction)
        self._move(_REDUCING)
        self._addends = 0
        streams, waits, tag = self._streams, self.waits, self.tag
        self._reduction = InFlight(streams, "reduce", tag, waits)
        slot.busy_with(self._reduction)
        if shard_slot is not None:
            self._second_stage = InFlight(streams, "second stage", tag, waits)
            shard_slot.busy_with(self._second_stage)
        self._reduction.launch(issue)
        if shard_slot is not None and self._second_stage is not None:
            issue = self._reducer.second_stage(shard_slot, goal)
            self._second_stage.launch_after(self._reduction, issue)

    def finish_first_stage(self) -> None:
        """Give the large slot back, while the second stage goes on."""
        if self._second_stage is not None and self._reduction is not None:
            _wait(self._lease, self._reduction)
            self._reduction = self._scattered = None
            self._lease.release()

    def finish_reduction(self) -> None:
        if self.state is not _REDUCING:
            return
        lease, last = self._lease, self._reduction
        if self._second_stage is not None:
            self.finish_first_stage()
            lease, last = self._shard_lease, self._second_stage
        assert last is not None
        _wait(lease, last)
        self._scattered = None  # only now: the reduce stream was reading it
        if self._stops_at_scatter:
            self._scattered = last.result.clone()
        else:
            self._reducer.store(last)
        self._reduction = self._second_stage = None
        self._release_slots()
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

    def publish_early(self) -> None:
        """Set `.grad` and run its hooks within a backward. Memory that they clear is freed."""
        used, self.used, self._was_published = self.used, 0, True
        self.sharded.publish(used, None)
        self.sharded.reopen()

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
        try:
            _wait(self._lease, self._reduction)
            _wait(self._shard_lease, self._second_stage)
        finally:
            self._reduction = self._second_stage = None
            self.set_addends(0)
            self.sharded.drop_pending()
            self._forget_incomplete()
            self._release_slots()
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
        self.sharded.wait_for_download()

    def _release_slots(self) -> None:
        self._lease.release()
        self._shard_lease.release()

    def _move(self, state: GradientState) -> None:
        if state not in _NEXT[self.state]:
            refuse_move(self.tag, self.state, state)
        self.state = state

    def _forget_incomplete(self) -> None:
        self._unreduced, self._scattered, self.state = {}, None, _REDUCED

    def _apply_input_fn(self) -> None:
        if (input_fn := self._settings.reduce_input_fn) is None or not self._unreduced:
            return
        indices = sorted(self._unreduced)
        gradients = [self._unreduced[index] for index in indices]
        dims = [self.parameters[index].dim for index in indices]
        ranks = self.mesh.count(self.mesh.shard_dims)
        gradients = through_input_fn(input_fn, gradients, dims, ranks, self._reducer.dtype)
        self._unreduced = dict(zip(indices, gradients, strict=True))


def _wait(lease: Lease, stage: InFlight | None) -> None:
    if lease.slot is not None and stage is not None:
        lease.slot.use_on_current_stream()
        stage.wait_readable()
