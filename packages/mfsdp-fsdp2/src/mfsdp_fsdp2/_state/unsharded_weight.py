"""A group's weights on their way from the main weight to the modules, and edits on the way back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from mfsdp_comm import DBuffer, QuantizedDBuffer, Transition

from .._device.mesh import DataParallel
from .._device.ordering import is_capturing, wait_stream
from .._device.slots import Lease, Slot, SlotPool
from .._device.streams import InFlight
from .binding import Binding
from .main_weight import MainWeight, Stamp
from .parameter import ManagedParameter
from .routes import GroupContext
from .settings import Settings
from .strategy import WHOLE
from .unsharded_parameters import UnshardedParameters
from .weight_format import WeightFormat


class _Views(NamedTuple):
    """A group's weights in one slot, as buffers of its format."""

    memory: torch.Tensor
    whole: Any
    shard: Any  # this rank's part of `whole`
    post_forward_shard: Any  # its larger part among the post-forward ranks, if there are any


class UnshardedWeight:
    """Made anew each time the model is set up. It keeps what it can from `previous`."""

    def __init__(
        self,
        parameters: Sequence[ManagedParameter],
        weight_format: WeightFormat,
        main: MainWeight,
        mesh: DataParallel,
        settings: Settings,
        is_quantized: bool,
        context: GroupContext,
        on_gradient: Callable[[torch.Tensor], None],
        previous: UnshardedWeight | None,
    ) -> None:
        self._parameters, self._main, self._mesh = parameters, main, mesh
        self._settings, self._is_quantized = settings, is_quantized
        self._context, self._on_gradient = context, on_gradient
        dtype = settings.compute_dtype(parameters[0].key, parameters[0].sharded.dtype)
        self._format = weight_format
        self.nbytes = self._format.nbytes
        self._whole_states = mesh.states(WHOLE)
        own_pool = previous._own_pool if previous else None
        self._own_pool: SlotPool | None = self._plan_own_pool(own_pool)
        self._lease = Lease(self._own_pool or context.pool)
        # A graph may have saved the earlier tensors, so they stay if they still fit.
        tensors = previous and previous._tensors
        self._tensors: UnshardedParameters | None = (
            tensors if tensors and tensors.stand_for(parameters, dtype) else None
        )
        self._binding: Binding | None = None
        self._views: _Views | None = None  # of the leased slot
        self._gather: InFlight | None = None
        self._is_readable = False
        # Kept outside the slots, so that a later gather involves only the post-forward ranks.
        self._post_forward_shard: DBuffer | QuantizedDBuffer | None = None
        self._post_forward_is_current = False
        self._version = object()  # names the present values, so that a free slot can be reclaimed
        self._stamp: Stamp | None = None  # of the main weight, when it was last read

    @property
    def has_slot(self) -> bool:
        return self._lease.slot is not None

    @property
    def slot(self) -> Slot | None:
        return self._lease.slot

    @property
    def tensors(self) -> Sequence[torch.Tensor]:
        """The unsharded parameters, released or not, or nothing if they were never gathered."""
        return () if self._tensors is None else self._tensors.tensors

    @property
    def has_own_slot(self) -> bool:
        return self._own_pool is not None

    @property
    def has_room(self) -> bool:
        return self._own_pool is not None or self._lease.pool.has_room(self.nbytes)

    @property
    def holds_copy(self) -> bool:
        """Whether the next forward would reuse weights rather than read the main weight."""
        return self._lease.slot is not None or self._post_forward_is_current

    @property
    def cached_nbytes(self) -> int:
        kept = (self._post_forward_shard, self._own_pool)
        return self._format.cached_nbytes + sum(each.nbytes for each in kept if each)

    def is_stale(self) -> bool:
        return self._stamp is None or self._main.has_changed(self._stamp)

    def is_viewed_by(self, tensor: torch.Tensor) -> bool:
        return self._tensors is not None and self._tensors.is_viewed_by(tensor)

    def forget_copies(self, stale: bool) -> None:
        """Call between passes. A copy in a free slot is never trusted after that."""
        if stale:
            self._post_forward_is_current = False
            self.release()
        if self._lease.slot is None:
            self._version = object()

    def free_caches(self) -> None:
        """Call while it has no slot."""
        self.forget_copies(stale=True)
        self._post_forward_shard = None
        self._format.free_cache()
        is_fixed = self._settings.keep_storage or self._mesh.backend.registered
        if self._own_pool is not None and not is_fixed:
            self._own_pool.empty()

    def start_gather(self, during: str | None) -> None:
        slot = self._lease.acquire(self.nbytes, self._version)
        views = self._views = slot.views(self, self._view)
        if slot.version is not self._version:
            # Ranks compare what they are running too, so a unit that one skips is named at once.
            tag = f"gather of {self._context.label}" + (f" during {during}" if during else "")
            gather = self._gather = InFlight(
                self._context.streams, "gather", tag, self._context.waits
            )
            slot.busy_with(gather)
            gather.launch(
                functools.partial(self._all_gather, views, tag),
                functools.partial(self._copy_in, views),
                self._settings.gather_in_current_stream,
                from_host=self._settings.offload and not self._post_forward_is_current,
            )

    def finish_gather(self) -> None:
        """Order the current stream after the gather, and point the parameters at its slot."""
        slot, views = self._lease.slot, self._views
        assert slot is not None and views is not None
        slot.use_on_current_stream()
        if self._is_readable:
            return
        if self._gather is not None:
            # Not just readable: peers read our part of the slot, and modules may edit it.
            slot.wait_until_writable()
            self._gather = None
            self._format.unpack(views.whole, views.memory)
            if not self._post_forward_is_current:
                self._keep_post_forward_shard(views)
        self._is_readable = True
        if self._tensors is None:
            self._tensors = self._format.stand_ins(views.memory, self._on_gradient)
        else:
            self._tensors.attach(views.memory)

    def release(self, reusable: bool = False) -> None:
        """Give the slot back. With `reusable`, a gather may find the weights still there."""
        if (slot := self._lease.slot) is None:
            return
        if self._is_readable and self._tensors is not None:
            self._tensors.release()
            for reader in self._tensors.take_recorded_streams() if self._mesh.has_streams else ():
                slot.use_on_current_stream()
                wait_stream(reader)
        self._is_readable = False
        gather, self._gather, self._views = self._gather, None, None
        reusable &= self._format.is_reusable
        # A graph's replay may overwrite a free slot.
        reusable &= not self._main.is_captured or is_capturing(self._mesh.device)
        self._lease.release(self._version if reusable and gather is None else None)
        if gather is not None:  # a prefetch that nothing used
            slot.use_on_current_stream()
            gather.wait_readable()

    def bind_unsharded(self, trainable: list[bool]) -> None:
        if self._binding is None:
            assert self._tensors is not None
            self._binding = Binding(self._parameters, self._tensors.tensors)
        self._binding.bind_unsharded(trainable)

    def bind_sharded(self) -> None:
        if self._binding is not None:
            self._binding.bind_sharded()

    def store_edits(self) -> None:
        """Carry in-place edits of the unsharded parameters to the main weight."""
        assert self._tensors is not None and self._views is not None
        edited = self._tensors.take_edits()
        for index in edited:
            parameter, piece = self._parameters[index], self._tensors.pieces[index]
            if not self._format.accepts_edits:
                raise RuntimeError(
                    f"Parameter {parameter.name!r} was modified while gathered, but that copy is "
                    "quantized or made by its subclass, so the edit was dropped. Exclude it from "
                    "quantization, or edit it after reshard() or inside full_parameters()."
                )
            local = parameter.local
            values = parameter.own_rows(piece).to(local.device)
            # Elements left alone keep the precision that the compute dtype rounded away.
            local.copy_(torch.where(values == local.to(values.dtype), local, values))
            if parameter.dim or parameter.is_channels_last:
                parameter.whole_piece(self._views.whole).copy_(piece)
        if edited:
            self._keep_post_forward_shard(self._views)

    def take_gradients(self) -> list[torch.Tensor | None]:
        """By parameter, or nothing if they were never gathered."""
        return [] if self._tensors is None else self._tensors.take_gradients()

    def _plan_own_pool(self, pool: SlotPool | None) -> SlotPool | None:
        """With `keep_unsharded_storage`, a pool of one slot, whose address then never changes."""
        # In a shared pool, a unit that the budget keeps could take a larger slot than it paid for.
        is_budgeted = self._settings.kept_by_budget and not self._context.pool.is_transient
        keeps = self._settings.keep_storage or is_budgeted
        if pool is not None and not (keeps and pool.has_room(self.nbytes)):
            pool.drain()
            pool = None
        if keeps and pool is None:
            pool = SlotPool(self._mesh.backend)
            pool.provide([self.nbytes])
        return pool

    def _view(self, memory: torch.Tensor) -> _Views:
        gather, _, post_forward = self._context.routes
        whole = shard = self._format.buffer(memory, gather)
        for _ in range(self._mesh.depth):
            shard = shard.shard
        larger = post_forward and self._format.buffer(memory, [post_forward]).shard
        return _Views(memory[: self.nbytes], whole, shard, larger)

    def _copy_in(self, views: _Views) -> None:
        # A user's collective sends numbers rather than bytes, so NaNs in the padding would count.
        if self._settings.custom_gather is not None and not self._is_quantized:
            for lane in views.shard.lanes:
                lane.zero_()
        if self._post_forward_is_current:
            views.post_forward_shard.copy_(self._post_forward_shard)
        else:
            self._stamp = self._main.stamp()
            self._format.copy_in(views.shard, self._stamp)

    def _all_gather(self, views: _Views, tag: str, issued: list[Transition[Any]]) -> None:
        if self._post_forward_is_current:
            issued.append(views.post_forward_shard.redistribute([WHOLE.shard], tag=tag))
        else:
            issued.append(views.shard.redistribute(self._whole_states, tag=tag))

    def _keep_post_forward_shard(self, views: _Views) -> None:
        if views.post_forward_shard is None:
            return
        if self._post_forward_shard is None:
            self._post_forward_shard = views.post_forward_shard.clone()
        else:
            self._post_forward_shard.copy_(views.post_forward_shard)
        self._post_forward_is_current = True
