"""A layout, its storage, and what that storage holds on each mesh axis."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Generic, TypeVar

import torch
from mfsdp_layout import GlobalLayout

from mfsdp_comm._alignment import round_up
from mfsdp_comm._axis import Axis, Lane, Waitable, start_lanes
from mfsdp_comm._backend import Backend

# Elements. Every lane of a 16-bit or wider dtype then starts on 256 bytes.
_LANE_ALIGNMENT = 128


class State(enum.Enum):
    """What the ranks along one mesh axis hold."""

    SHARDED = "sharded"  # each a different part
    REPLICATED = "replicated"  # the same values
    PARTIAL = "partial"  # addends of the values

    __hash__ = object.__hash__  # Enum's own is a Python call, and every move looks states up


_Buffer = TypeVar("_Buffer", covariant=True)


class Transition(Generic[_Buffer]):
    """A change of state in flight. `result` holds its outcome after either wait."""

    def __init__(self, result: _Buffer, handles: Sequence[Waitable]) -> None:
        self.result = result
        self._handles = handles

    def wait_readable(self) -> _Buffer:
        """Wait until the result may be read; nothing may be written before `wait`."""
        for handle in self._handles:
            handle.wait_readable()
        return self.result

    def wait(self) -> _Buffer:
        """Wait until the result may be read and the storage reused."""
        for handle in self._handles:
            handle.wait()
        return self.result


_Move = Callable[["DBuffer", str], "Transition[DBuffer]"]


class DBuffer:
    """The part of a layout's lanes that this rank holds.

    `axes` are backends, outermost first. Sharded axes come first, and each one divides the
    layout ranks left by the one before, so a layout planned for 8 ranks also serves 4 or 2 by
    merging neighbours. Every change of state works in place: a shard is a slice of the buffer
    that it was cut from or is gathered into.

    `storage` is a flat tensor of at least `DBuffer.numel(...)` elements, or one tensor per lane.
    """

    def __init__(
        self,
        layout: GlobalLayout,
        axes: Sequence[Axis],
        states: Sequence[State],
        storage: torch.Tensor | Sequence[torch.Tensor],
    ) -> None:
        self.layout = layout
        self.axes = tuple(axes)
        self.states = tuple(states)
        self._ranks = _layout_ranks(layout, self.axes, self.states)
        self._depth = self.states.count(State.SHARDED)
        sizes = _lane_sizes(layout, self._ranks)
        if isinstance(storage, torch.Tensor):
            storage = _split_lanes(storage, sizes)
        self.lanes = tuple(storage)
        self._first_moves: dict[tuple[State, ...], _Move] = {}  # by the states that they lead to
        # The lanes of the buffers that this one was cut from, outermost first. Holding those
        # buffers themselves would make a reference cycle.
        self._outer_lanes: tuple[tuple[torch.Tensor, ...], ...] = ()
        if [lane.shape for lane in self.lanes] != [(size,) for size in sizes]:
            raise ValueError(
                f"This rank holds flat lanes of {sizes} elements, but the storage has shapes "
                f"{[tuple(lane.shape) for lane in self.lanes]}. Size it with DBuffer.numel()."
            )

    @staticmethod
    def numel(layout: GlobalLayout, axes: Sequence[Axis], states: Sequence[State]) -> int:
        """The elements of flat storage that this rank needs in the given states."""
        sizes = _lane_sizes(layout, _layout_ranks(layout, axes, states))
        return sum(round_up(size, _LANE_ALIGNMENT) for size in sizes[:-1]) + sum(sizes[-1:])

    def rows(self, name: str) -> range:
        """The rows of a tensor that this rank holds."""
        first = self.layout.rows(name, self._ranks.start)
        last = self.layout.rows(name, self._ranks.stop - 1)
        return range(first.start, last.stop)

    def tensor(self, name: str) -> torch.Tensor:
        """A view of this rank's rows of a tensor. A scalar counts as one row."""
        index, offset = self.layout.locate(name)
        rows, row_shape = self.rows(name), self.layout.shape(name)[1:]
        row_numel = math.prod(row_shape)
        numel = len(rows) * row_numel
        lane_start = self.layout.lanes[index].boundary(self._ranks.start)
        start = offset + rows.start * row_numel - lane_start if numel else 0
        return self.lanes[index][start : start + numel].view(len(rows), *row_shape)

    @cached_property
    def shard(self) -> DBuffer:
        """This rank's part along the outermost axis that is not sharded yet, as a view."""
        if self._depth == len(self.axes):
            raise ValueError("This DBuffer is already sharded on every axis.")
        states = self._states_with(self._depth, State.SHARDED)
        ranks = _layout_ranks(self.layout, self.axes, states)
        pieces = []
        for lane, tensor in zip(self.layout.lanes, self.lanes, strict=True):
            origin = lane.boundary(self._ranks.start)
            start, stop = lane.boundary(ranks.start), lane.boundary(ranks.stop)
            pieces.append(tensor[start - origin : stop - origin])
        return self._view(states, pieces, (*self._outer_lanes, self.lanes))

    @property
    def nbytes(self) -> int:
        return sum(lane.nbytes for lane in self.lanes)

    def clone(self) -> DBuffer:
        """A copy in ordinary memory."""
        return DBuffer(self.layout, self.axes, self.states, [lane.clone() for lane in self.lanes])

    def copy_(self, source: DBuffer) -> None:
        """Copy a buffer that holds the same rows, converting dtype and device."""
        is_alike = source.layout is self.layout or source.layout == self.layout
        if source._ranks != self._ranks or not is_alike:
            raise ValueError("DBuffer.copy_ needs a source with the same layout and rows.")
        for target, lane in zip(self.lanes, source.lanes, strict=True):
            # A copy to the host must have landed before the caller reads it.
            target.copy_(lane, non_blocking=not target.is_cpu)

    def redistribute(self, states: Sequence[State], *, tag: str = "") -> Transition[DBuffer]:
        """Move to `states` in place, by at most one collective for each axis and lane.

        All but the last axis's are waited for here. To become replicated, a sharded buffer must
        be the `shard` of a larger one, which it then fills.
        """
        states = tuple(states)
        if (move := self._first_moves.get(states)) is None:
            self._check_move(states)
            move = self._first_moves[states] = self._first_move(states)
        try:
            transition = move(self, tag)
            if transition.result.states == states:
                return transition
            return transition.wait().redistribute(states, tag=tag)
        except BaseException as error:
            self._abort_if_interrupted(error)
            raise

    def all_gather(self, *, tag: str = "") -> Transition[DBuffer]:
        """Sharded to replicated: fill this buffer from every rank's `shard`."""
        self._check_axis(State.REPLICATED, "all_gather")
        return self._all_gather(tag)

    def reduce_scatter(self, *, tag: str = "") -> Transition[DBuffer]:
        """Partial to sharded: leave the sum in `shard`; the rest becomes undefined."""
        self._check_axis(State.PARTIAL, "reduce_scatter")
        return self._reduce_scatter(tag)

    def all_reduce(self, *, tag: str = "") -> Transition[DBuffer]:
        """Partial to replicated, along the outermost partial axis."""
        if State.PARTIAL not in self.states:
            raise ValueError("all_reduce needs a partial axis, and this DBuffer has none.")
        return self._all_reduce(self.states.index(State.PARTIAL), tag)

    def _all_gather(self, tag: str) -> Transition[DBuffer]:
        return Transition(
            self, start_lanes("all_gather", self.axes[self._depth], self._collectives, tag)
        )

    def _reduce_scatter(self, tag: str) -> Transition[DBuffer]:
        handles = start_lanes("reduce_scatter", self.axes[self._depth], self._collectives, tag)
        return Transition(self.shard, handles)

    def _all_reduce(self, index: int, tag: str) -> Transition[DBuffer]:
        lanes = [(lane, lane, None) for lane in self.lanes]
        return Transition(
            self._summed[index], start_lanes("all_reduce", self.axes[index], lanes, tag)
        )

    def _abort_if_interrupted(self, error: BaseException) -> None:
        """A collective whose handle was lost could write to this memory under its next user."""
        for axis in () if isinstance(error, Exception) else self.axes:
            if isinstance(axis, Backend):
                axis._fail(error)

    def _check_move(self, states: tuple[State, ...]) -> None:
        depth = _depth(self.axes, states)
        pairs = zip(self.states, states, strict=True)
        if any(new is State.PARTIAL and old is not new for old, new in pairs):
            raise ValueError(
                f"A DBuffer cannot become partial, as {[state.value for state in self.states]} "
                f"to {[state.value for state in states]} would need."
            )
        if self._depth - depth > len(self._outer_lanes):
            raise ValueError(
                "This DBuffer has no room to gather into. Make a replicated one, and fill its "
                "`shard`."
            )

    def _first_move(self, states: tuple[State, ...]) -> _Move:
        """It takes the buffer as an argument: holding it would make a reference cycle."""
        if states == self.states:
            return lambda buffer, _: Transition(buffer, [])
        depth = states.count(State.SHARDED)
        if self._depth > depth:
            return lambda buffer, tag: buffer._enclosing._all_gather(tag)
        if self._depth == depth:
            index = next(i for i, state in enumerate(states) if state is not self.states[i])
            return lambda buffer, tag: buffer._all_reduce(index, tag)
        if self.states[self._depth] is State.PARTIAL:
            return DBuffer._reduce_scatter
        return lambda buffer, _: Transition(buffer.shard, [])

    def _view(
        self,
        states: tuple[State, ...],
        lanes: Sequence[torch.Tensor],
        outer_lanes: tuple[tuple[torch.Tensor, ...], ...],
    ) -> DBuffer:
        view = DBuffer(self.layout, self.axes, states, lanes)
        view._outer_lanes = outer_lanes
        return view

    @cached_property
    def _enclosing(self) -> DBuffer:
        states = self._states_with(self._depth - 1, State.REPLICATED)
        return self._view(states, self._outer_lanes[-1], self._outer_lanes[:-1])

    @cached_property
    def _summed(self) -> dict[int, DBuffer]:
        """For each partial axis, this buffer once that is summed."""
        return {
            i: self._view(self._states_with(i, State.REPLICATED), self.lanes, self._outer_lanes)
            for i, state in enumerate(self.states)
            if state is State.PARTIAL
        }

    @cached_property
    def _collectives(self) -> list[Lane]:
        step = len(self.shard._ranks)
        collectives = []
        for lane, full, shard in zip(self.layout.lanes, self.lanes, self.shard.lanes, strict=True):
            counts = None
            if not lane.is_even:
                starts = self._ranks[::step]
                counts = tuple(lane.boundary(r + step) - lane.boundary(r) for r in starts)
            collectives.append((full, shard, counts))
        return collectives

    def _states_with(self, index: int, state: State) -> tuple[State, ...]:
        return (*self.states[:index], state, *self.states[index + 1 :])

    def _check_axis(self, state: State, operation: str) -> None:
        if self.states[self._depth : self._depth + 1] != (state,):
            raise ValueError(
                f"{operation} needs a DBuffer whose first unsharded axis is {state.value}, "
                f"but its states are {[state.value for state in self.states]}."
            )


def _depth(axes: Sequence[Axis], states: Sequence[State]) -> int:
    """How many axes are sharded."""
    depth = states.count(State.SHARDED)
    if len(states) != len(axes) or State.SHARDED in states[depth:]:
        raise ValueError(
            f"Give one state for each of the {len(axes)} axes, sharded ones first; "
            f"got {[state.value for state in states]}."
        )
    return depth


def _layout_ranks(layout: GlobalLayout, axes: Sequence[Axis], states: Sequence[State]) -> range:
    """The neighbouring layout ranks whose shards this rank holds."""
    depth, ranks = _depth(axes, states), range(layout.world_size)
    for axis in axes[:depth]:
        share, remainder = divmod(len(ranks), axis.world_size)
        if remainder:
            raise ValueError(
                f"A layout for {layout.world_size} ranks cannot be sharded over axes of sizes "
                f"{[axis.world_size for axis in axes[:depth]]}. Plan it for their product."
            )
        ranks = ranks[axis.rank * share : (axis.rank + 1) * share]
    return ranks


def _lane_sizes(layout: GlobalLayout, ranks: range) -> list[int]:
    return [lane.boundary(ranks.stop) - lane.boundary(ranks.start) for lane in layout.lanes]


def _split_lanes(storage: torch.Tensor, sizes: list[int]) -> list[torch.Tensor]:
    lanes, start = [], 0
    for size in sizes:
        lanes.append(storage[start : start + size])
        start += round_up(size, _LANE_ALIGNMENT)
    return lanes
