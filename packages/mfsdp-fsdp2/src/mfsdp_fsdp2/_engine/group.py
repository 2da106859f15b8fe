"""A group's weights on their way from the master to the modules, and back."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Sequence

import torch
from mfsdp_comm import Axis, DBuffer, State, Transition
from mfsdp_layout import GlobalLayout

from .. import _torch_compat as compat
from .gathered import GatheredWeights
from .gradients import Gradients
from .master import Master
from .mesh import DataParallel
from .optimizer_guard import optimizer_steps
from .parameter import ManagedParameter
from .settings import Settings
from .slots import Slot, SlotPool
from .streams import InFlight, streams_for

_serials = itertools.count()
_ALIGNMENT = 16


class Group:
    def __init__(
        self,
        parameters: Sequence[ManagedParameter],
        layout: GlobalLayout,
        mesh: DataParallel,
        settings: Settings,
        nearby: Axis | None,
    ) -> None:
        self.parameters, self.layout = parameters, layout
        self.mesh, self.settings = mesh, settings
        self.master = Master(layout, parameters, mesh, settings)
        self.gather_axes: tuple[Axis, ...] = mesh.axes
        self.reduce_axes: tuple[Axis, ...] = mesh.axes
        # With `nearby`, the ranks on that axis keep a coarser shard in the compute dtype, so that
        # later gathers involve only them.
        self.nearby = nearby
        self.gradients: Gradients | None = None
        self.slot: Slot | None = None
        self.weights: GatheredWeights | None = None
        self._streams = streams_for(mesh.device)
        self._arriving: InFlight | None = None
        self._readable = False
        self._coarse: DBuffer | None = None
        self._coarse_is_current = False
        self._content: Hashable = next(_serials)  # names the present values of the weights
        self._stamp: object = None
        self._trainable: list[bool] = []

    def prepare(self, label: str, pool: SlotPool, on_gradient: Callable[..., None]) -> None:
        self.label, self.pool, self._on_gradient = label, pool, on_gradient
        self.dtype = self.parameters[0].sharded.dtype
        self.compute_dtype = self.settings.compute_dtype(self.dtype)
        self._lanes_numel = DBuffer.numel(self.layout, self.mesh.axes, self.mesh.states(0))
        copies = sum(_aligned(each.piece_shape.numel()) for each in self.parameters if each.dim)
        self.nbytes = (_aligned(self._lanes_numel) + copies) * self.compute_dtype.itemsize
        self._content = next(_serials)
        self._coarse, self._coarse_is_current = None, False
        self._views_key = _Key()
        if self.weights is not None and not self.weights.serve(self.parameters, self.compute_dtype):
            self.weights = None  # otherwise kept: a graph may have saved them
        self.drop_gradients()
        self.follow_trainability()

    @property
    def holds_copy(self) -> bool:
        """Whether the next forward would reuse weights rather than read the master."""
        return self.slot is not None or self._coarse_is_current

    @property
    def coarse_nbytes(self) -> int:
        return sum(lane.nbytes for lane in self._coarse.lanes) if self._coarse else 0

    def is_stale(self) -> bool:
        return self._stamp != (optimizer_steps(), self.master.stamp())

    def forget_copies(self, stale: bool) -> None:
        """Called between passes, when the master may have changed. Free slots are not watched."""
        if stale:
            self.release()
            self._coarse_is_current = False
        if self.slot is None:
            self._content = next(_serials)

    def start_gather(self, occasion: str) -> None:
        if self.slot is not None:
            return
        self.slot = self.pool.reclaim(self._content)
        if self.slot is None:
            slot = self.slot = self.pool.take(self.nbytes)
            slot.last_use = self._arriving = self._streams.launch(
                "gather", lambda: self._gather_into(slot, f"gather of {self.label}{occasion}")
            )

    def finish_gather(self) -> None:
        """Order the current stream after the gather, and point the weights at it."""
        if self._readable:
            return
        assert self.slot is not None
        memory = self.slot.memory[: self.nbytes]
        if self._arriving is not None:
            # Peers read our part of the slot, and a module may edit its weights.
            self._arriving.wait()
            self._arriving = None
            self._after_arrival(self.slot)
        if self.weights is None:
            self.weights = GatheredWeights(self.parameters, memory, self._carve, self._on_gradient)
        else:
            self.weights.attach(memory)
        self._readable = True

    def release(self, reusable: bool = False) -> None:
        """Give the slot back. With `reusable`, a gather may find the weights still there."""
        if self.slot is None:
            return
        if self._arriving is not None:  # a prefetch that nothing used
            self._arriving.wait_readable()
            self._arriving, reusable = None, False
        if self._readable:
            assert self.weights is not None
            reusable &= not self._store_edits()
            self.weights.release()
        self.pool.give_back(self.slot, self._content if reusable else None)
        self.slot, self._readable = None, False

    def show(self) -> None:
        """Register the gathered parameters on the modules."""
        assert self.weights is not None
        self.follow_trainability()
        for parameter, tensor, trainable in zip(
            self.parameters, self.weights.tensors, self._trainable, strict=True
        ):
            if tensor.requires_grad != trainable:
                tensor.requires_grad = trainable
            compat.share_gradient_hooks(parameter.sharded, tensor)
            for table, key in parameter.sites:
                table[key] = tensor

    def hide(self) -> None:
        """Register the sharded parameters again, with what the user did to the gathered ones."""
        assert self.weights is not None
        for parameter, tensor, trainable in zip(
            self.parameters, self.weights.tensors, self._trainable, strict=True
        ):
            if tensor.requires_grad != trainable:
                parameter.sharded.requires_grad = not trainable
            for table, key in parameter.sites:
                if table.get(key) is tensor:
                    table[key] = parameter.sharded
        self._store_edits()

    def follow_trainability(self) -> None:
        trainable = [each.sharded.requires_grad for each in self.parameters]
        if trainable != self._trainable:
            self.drop_gradients()
            self._trainable = trainable
            if any(trainable):
                chosen = list(itertools.compress(self.parameters, trainable))
                self.gradients = Gradients(
                    chosen, self.layout, self.mesh, self.reduce_axes, self.settings, self.pool
                )
                self.gradients.label = self.label

    def drop_gradients(self) -> None:
        """Stop managing gradients. Those that parameters hold stay with them, complete."""
        if self.gradients is not None:
            self.gradients.complete()
        self.gradients, self._trainable = None, []

    def collect_gradients(self, keep: bool = True) -> None:
        """Take what autograd left on the gathered parameters."""
        if self.weights is None:
            return
        for parameter, tensor in zip(self.parameters, self.weights.tensors, strict=True):
            gradient = compat.raw_grad.__get__(tensor)
            if gradient is not None:
                compat.raw_grad.__set__(tensor, None)
                if keep and self.gradients is not None:
                    self.gradients.add(parameter, gradient)

    def part(self, parameters: Sequence[ManagedParameter]) -> Group:
        """A group of some of the parameters, whose rows stay where they are."""
        self.drop_gradients()
        layout = self.layout.select([each.key for each in parameters])
        part = Group(parameters, layout, self.mesh, self.settings, self.nearby)
        part.gather_axes, part.reduce_axes = self.gather_axes, self.reduce_axes
        return part

    def fingerprint(self) -> tuple[float, ...]:
        """What `facts` says, in numbers that are quick to compare."""
        settings = self.settings
        syncs = (settings.sync_gradients, settings.all_reduce_gradients)
        return (*syncs, settings.divide_factor or 0, *self._trainable)

    def facts(self) -> list[tuple[str, str]]:
        """What ranks must agree on for their gradients to mean the same."""
        settings = self.settings
        return [
            (f"gradient sync for {self.label}", str(settings.sync_gradients)),
            (f"all-reduce for {self.label}", str(settings.all_reduce_gradients)),
            (f"the divide factor for {self.label}", str(settings.divide_factor)),
            *[
                (f"parameter {each.name!r}", f"requires_grad={trainable}")
                for each, trainable in zip(self.parameters, self._trainable, strict=True)
            ],
        ]

    def _full(self, memory: torch.Tensor, axes: Sequence[Axis]) -> DBuffer:
        flat = memory[: self.nbytes].view(self.compute_dtype)
        return DBuffer(self.layout, axes, [State.REPLICATED] * len(axes), flat)

    def _buffers(self, slot: Slot) -> tuple[DBuffer, DBuffer | None]:
        """The slot as seen from the mesh's axes, and from the nearby ranks."""
        return slot.views(
            self._views_key,
            lambda memory: (
                self._full(memory, self.gather_axes),
                self._full(memory, [self.nearby]) if self.nearby else None,
            ),
        )

    def _gather_into(self, slot: Slot, tag: str) -> Transition:
        """Copy our own shard to its place in the slot, and let the peers' fill the rest."""
        full, nearby = self._buffers(slot)
        if nearby is not None and self._coarse is not None and self._coarse_is_current:
            nearby.shard.copy_(self._coarse)
            return nearby.all_gather(tag=tag)
        levels = [full]
        for _ in range(self.mesh.depth):
            levels.append(levels[-1].shard)
        self._stamp = (optimizer_steps(), self.master.stamp())
        self.master.copy_into(levels[-1])
        transition = Transition(full, [])
        for level in reversed(levels[:-1]):
            transition.wait()
            transition = level.all_gather(tag=tag)
        return transition

    def _after_arrival(self, slot: Slot) -> None:
        full, nearby = self._buffers(slot)
        if nearby is not None and not self._coarse_is_current:
            if self._coarse is None:
                lanes = [torch.empty_like(lane) for lane in nearby.shard.lanes]
                self._coarse = DBuffer(self.layout, nearby.axes, nearby.shard.states, lanes)
            self._coarse.copy_(nearby.shard)
            self._coarse_is_current = True
        if self.nbytes > _aligned(self._lanes_numel) * self.compute_dtype.itemsize:
            for parameter, piece in zip(self.parameters, self._carve(slot.memory), strict=True):
                if parameter.dim:
                    piece.copy_(parameter.whole_piece(full))

    def _carve(self, memory: torch.Tensor) -> list[torch.Tensor]:
        """Each piece as a contiguous view. One cut along a later dimension follows the lanes."""
        full = self._full(memory, self.mesh.axes)
        spare = memory[: self.nbytes].view(self.compute_dtype)[_aligned(self._lanes_numel) :]
        pieces = []
        for parameter in self.parameters:
            if parameter.dim:
                numel = math.prod(parameter.piece_shape)
                pieces.append(spare[:numel].view(parameter.piece_shape))
                spare = spare[_aligned(numel) :]
            else:
                pieces.append(parameter.whole_piece(full))
        return pieces

    def _store_edits(self) -> bool:
        """Carry in-place edits of gathered parameters to the master."""
        assert self.weights is not None
        edited = self.weights.take_edits()
        for index in edited:
            parameter = self.parameters[index]
            local = parameter.sharded._local_tensor
            values = parameter.own_rows(self.weights.pieces[index]).to(local.device)
            # Elements left alone keep the precision that the compute dtype rounded away.
            local.copy_(torch.where(values == local.to(values.dtype), local, values))
        if edited:
            self._coarse_is_current = False
        return bool(edited)


class _Key:
    """Replacing a group's key drops the views that slots keep for it."""


def _aligned(numel: int) -> int:
    return -(-numel // _ALIGNMENT) * _ALIGNMENT
