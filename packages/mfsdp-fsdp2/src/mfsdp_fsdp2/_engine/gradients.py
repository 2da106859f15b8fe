"""A group's gradients on their way from autograd to the sharded parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from mfsdp_comm import Axis, DBuffer, State, Transition
from mfsdp_layout import GlobalLayout

from .. import _compat as compat
from .custom_comm import through_input_fn
from .direct_sum import plan_direct_sum, take_gradients
from .gradient_store import GradientStore
from .mesh import DataParallel
from .parameter import ManagedParameter
from .settings import Settings
from .slots import Slot, SlotPool
from .streams import InFlight, streams_for
from .timing import Waits, traced

# Below this share of a group, trainable parameters get a layout of their own. Its shards are
# uneven, which vendor kernels cannot accelerate, so a few frozen norms are not worth it.
_COMPACT_BELOW = 0.9


class _Views(NamedTuple):
    """A group's unreduced gradients in one slot."""

    full: DBuffer
    pieces: list[torch.Tensor]  # by parameter
    padding: list[torch.Tensor]  # the rest of the lanes


class Gradients:
    """A gradient is the sum of up to three parts, each further along than the last:

    - *local*: this rank's own, for the whole piece, not yet reduced;
    - *partial*: reduce-scattered, but not yet summed over the replicas;
    - the *store*: fully reduced, and what `.grad` shows.
    """

    def __init__(
        self,
        parameters: Sequence[ManagedParameter],
        layout: GlobalLayout,
        mesh: DataParallel,
        axes: Sequence[Axis],
        settings: Settings,
        pool: SlotPool,
        label: str,
        waits: Waits,
    ) -> None:
        total = sum(math.prod(layout.shape(name)) for name in layout.names)
        if sum(each.piece_shape.numel() for each in parameters) < _COMPACT_BELOW * total:
            layout = layout.select([each.key for each in parameters])
        self.parameters = parameters
        self._layout, self._mesh, self._axes = layout, mesh, axes
        self._settings, self._pool = settings, pool
        self._tag, self._waits = f"gradients of {label}", waits
        self._streams = streams_for(mesh.device)
        self._index = {each: index for index, each in enumerate(parameters)}
        self._dtype = settings.reduce_dtype(parameters[0].key, parameters[0].sharded.dtype)
        self.nbytes = DBuffer.numel(layout, axes, mesh.states(0)) * self._dtype.itemsize
        self.store = GradientStore(parameters, layout, mesh, settings)
        self._direct = plan_direct_sum(parameters, layout, mesh, axes, self._dtype)
        self.used = 0  # a bit for each parameter that got a gradient here in this backward
        self.has_local = False  # on any rank
        self._local: dict[int, torch.Tensor] = {}
        self._partial: DBuffer | None = None
        self._in_flight: tuple[Slot, InFlight, Callable[[DBuffer], None]] | None = None

    @property
    def received(self) -> bool:
        """Whether this rank holds local gradients."""
        return bool(self._local)

    @property
    def is_incomplete(self) -> bool:
        return self.has_local or self._partial is not None

    @property
    def awaits_reduction(self) -> bool:
        """Whether a `.grad` that the user has not cleared is incomplete."""
        return self.is_incomplete and any(each.sharded.grad is not None for each in self.parameters)

    @property
    def is_due(self) -> bool:
        """Whether the settings ask for a reduction that has not been made."""
        waiting = self.is_incomplete if self._settings.all_reduce_gradients else self.has_local
        return waiting and self._settings.sync_gradients

    def vacate_if_cleared(self) -> None:
        if self._in_flight is None:  # a failed backward's direct sum may yet write to the store
            self.store.vacate_if_cleared()

    def begin_backward(self) -> None:
        """Forget what belongs to gradients that the user has cleared."""
        self.used = 0
        cleared = self.store.reopen()
        if len(cleared) == len(self.parameters):
            self._forget_incomplete()
            return
        for index in cleared:
            self._local.pop(index, None)
            if self._partial is not None:
                self._partial.tensor(self.parameters[index].key).zero_()

    def add(self, found: Iterable[tuple[ManagedParameter, torch.Tensor | None]]) -> None:
        for parameter, gradient in found:
            # No index: frozen since the forward.
            if gradient is None or (index := self._index.get(parameter)) is None:
                continue
            if gradient.requires_grad or gradient.is_sparse or parameter.model_parallel:
                gradient = parameter.piece_gradient(gradient.detach())
            self.used |= 1 << index
            if (earlier := self._local.get(index)) is not None:
                dtype = torch.promote_types(earlier.dtype, self._dtype)
                gradient = earlier.to(dtype).add_(gradient)
            self._local[index] = gradient

    def start_reduction(self, across_replicas: bool) -> None:
        self.finish_reduction()
        self._apply_input_fn()
        slot = self._pool.take(self.nbytes)
        if self._can_sum_directly():
            self._start_direct_sum(slot)
            return
        full = traced("copy in", self._tag, self._fill, slot)
        final = across_replicas or len(self._axes) == 1
        in_flight = self._launch(slot, partial(self._reduce, full, final))
        store = partial(traced, "store", self._tag, self._store, in_flight)
        self._in_flight = (slot, in_flight, store if final else self._hold)

    def finish_reduction(self, keep: bool = True) -> None:
        if self._in_flight is None:
            return
        (slot, in_flight, accept), self._in_flight = self._in_flight, None
        slot.use()
        reduced = in_flight.wait_readable()
        if keep:
            accept(reduced)
        self._pool.give_back(slot)

    def catch_up(self) -> None:
        """Reduce what the settings ask for but no call did, as when a module ran only earlier."""
        if self.is_due:
            self.start_reduction(self._settings.all_reduce_gradients)
            self.finish_reduction()

    def reduce_all(self) -> None:
        """Reduce every part that is still waiting, whatever the settings say. Collective."""
        if self.is_incomplete:
            self.start_reduction(across_replicas=True)
            self.finish_reduction()

    def end_backward(self, used: int, complete: Callable[[], None]) -> None:
        """Set `.grad` on the parameters in `used`. If incomplete, a read completes them."""
        self.store.publish(used, complete if self.is_incomplete else None)

    def start_finalizing(self, complete: Callable[[], None]) -> None:
        """Like `catch_up`, once `.grad` is set. Until the finish, a read calls `complete`."""
        self.begin_backward()
        if self.is_due:
            self.start_reduction(self._settings.all_reduce_gradients)
        self.store.publish(0, complete)

    def finish_finalizing(self) -> None:
        self.finish_reduction()
        if not self.is_incomplete:
            self.complete()

    def complete(self) -> None:
        """Make `.grad` readable. Collective."""
        self.finish_reduction()
        if self.store.is_withheld:
            self.begin_backward()
        self.reduce_all()

    def abandon(self) -> None:
        """After a failed backward: drop everything that has not reached the store."""
        self.finish_reduction(keep=False)
        self.store.reopen()
        self._forget_incomplete()

    def _forget_incomplete(self) -> None:
        self._local, self.has_local, self._partial = {}, False, None

    def _apply_input_fn(self) -> None:
        if (input_fn := self._settings.reduce_input_fn) is None or not self._local:
            return
        indices = sorted(self._local)
        gradients = [self._local[index] for index in indices]
        dims = [self.parameters[index].dim for index in indices]
        ranks = self._mesh.count(self._mesh.shard_dims)
        gradients = through_input_fn(input_fn, gradients, dims, ranks, self._dtype)
        self._local = dict(zip(indices, gradients, strict=True))

    def _carve(self, memory: torch.Tensor) -> _Views:
        flat = memory[: self.nbytes].view(self._dtype)
        full = DBuffer(self._layout, self._axes, self._mesh.states(0, State.PARTIAL), flat)
        pieces = [each.whole_piece(full) for each in self.parameters]
        return _Views(full, pieces, _gaps(full.lanes, pieces))

    def _launch(self, slot: Slot, reduce: Callable[[], Transition[Any]]) -> InFlight:
        slot.last_use = self._streams.launch("reduce", self._tag, self._waits, reduce)
        return slot.last_use

    def _can_sum_directly(self) -> bool:
        """Each rank decides for itself: its peers see the same operation either way."""
        return (
            self._direct is not None
            and self.store.is_blank
            and self._settings.reduce_hook is None
            and len(self._local) == len(self.parameters)
            and all(type(each) is torch.Tensor for each in self._local.values())
        )

    def _start_direct_sum(self, slot: Slot) -> None:
        assert self._direct is not None
        full = slot.views(self, self._carve).full
        gradients, self.has_local = take_gradients(self._local), False
        traced("copy in", self._tag, self._direct.copy_in, gradients, full)
        arguments = (gradients, full, self.store.lend_blank(), self._scale(), self._tag)
        in_flight = self._launch(slot, partial(self._direct.reduce, *arguments))
        self._in_flight = (slot, in_flight, lambda _: self.store.mark_written())

    def _fill(self, slot: Slot) -> DBuffer:
        """Move the local gradients into a slot, with zeros for the rest."""
        full, pieces, padding = slot.views(self, self._carve)
        if padding:  # NCCL's check for NaNs sees it, and so does a reduce hook
            compat.foreach_zero(padding)
        if len(self._local) < len(pieces):
            for index, piece in enumerate(pieces):
                if index not in self._local:
                    piece.zero_()
        if self._local:
            compat.foreach_copy([*map(pieces.__getitem__, self._local)], [*self._local.values()])
        self._local, self.has_local = {}, False
        if (factor := self._early_factor()) != 1:
            for lane in full.lanes:
                lane.div_(factor)
        return full

    def _reduce(self, buffer: DBuffer, final: bool) -> Transition[DBuffer]:
        transition = Transition(buffer, [])
        for axis in range(len(self._axes) if final else 1):
            buffer = transition.wait()
            if axis and self._partial is not None:
                for lane, held in zip(buffer.lanes, self._partial.lanes, strict=True):
                    lane.add_(held)
            step = buffer.reduce_scatter if axis < self._mesh.depth else buffer.all_reduce
            transition = step(tag=self._tag)
        return transition

    def _hold(self, reduced: DBuffer) -> None:
        if self._partial is None:
            self._partial = reduced.clone()
        else:
            for held, lane in zip(self._partial.lanes, reduced.lanes, strict=True):
                held.add_(lane)

    def _store(self, in_flight: InFlight, reduced: DBuffer) -> None:
        self._partial = None  # only now: the reduce stream was reading it
        scale = self._scale()
        if (hook := self._settings.reduce_hook) is not None:
            in_flight.wait()
            for lane in reduced.lanes:
                lane.mul_(scale)
                self._streams.run_on(self._settings.reduce_hook_stream, partial(hook, lane))
            scale = 1
        self.store.add(reduced, scale)

    def _scale(self) -> float:
        return self._early_factor() / (self._settings.divide_factor or self._mesh.size)

    def _early_factor(self) -> float:
        """A sum in fp16 could overflow and a mean underflow, so half the division comes first."""
        if self._dtype is not torch.float16:
            return 1
        return float(2 ** math.ceil(math.log2(self._mesh.size) / 2))


def _gaps(lanes: Sequence[torch.Tensor], pieces: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The parts of `lanes` that no piece covers. All are dense views of one storage."""
    spans = sorted((int(each.storage_offset()), each.numel()) for each in pieces if each.numel())
    gaps = []
    for lane in lanes:
        origin, covered = int(lane.storage_offset()), 0
        for offset, numel in spans:
            if 0 <= offset - origin < len(lane):
                gaps.append(lane[covered : offset - origin])
                covered = offset - origin + numel
        gaps.append(lane[covered:])
    return [gap for gap in gaps if len(gap)]
