"""A group's weights on their way from the master to the modules, and back."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from mfsdp_comm import DBuffer, QuantizedDBuffer, Transition
from mfsdp_layout import GlobalLayout

from .. import _compat as compat
from .gathered import GatheredWeights
from .gradients import Gradients
from .master import Master, Stamp
from .mesh import DataParallel
from .parameter import ManagedParameter
from .payload import PlainPayload, QuantizedPayload
from .registration import Registration
from .routes import routes_for
from .settings import Settings
from .slots import Slot, SlotPool
from .streams import InFlight, follow, is_capturing, streams_for
from .timing import Waits

_serials = itertools.count()


class _Views(NamedTuple):
    """A group's payload in one slot."""

    memory: torch.Tensor
    levels: list[Any]  # the whole, then this rank's shard of it along each sharded axis in turn
    nearby: Any  # the whole as the nearby ranks see it, if there are any


class Group:
    def __init__(
        self,
        parameters: Sequence[ManagedParameter],
        layout: GlobalLayout,
        mesh: DataParallel,
        settings: Settings,
        is_quantized: bool,
    ) -> None:
        self.parameters, self.layout = parameters, layout
        self.mesh, self.settings, self.is_quantized = mesh, settings, is_quantized
        self.master = Master(layout, parameters, mesh, settings)
        self._payload: PlainPayload | None = None
        self.gradients: Gradients | None = None
        self._own_pool: SlotPool | None = None  # of one slot, whose address then never changes
        self.slot: Slot | None = None
        self.weights: GatheredWeights | None = None
        self._views: _Views | None = None  # of `slot`
        self._registration: Registration | None = None
        self._streams = streams_for(mesh.device)
        self._arriving: InFlight | None = None
        self._readable = False
        # The nearby ranks keep a coarser shard of the payload, so later gathers involve only them.
        self._coarse: DBuffer | QuantizedDBuffer | None = None
        self._coarse_is_current = False
        self._content: Hashable = next(_serials)  # names the present values of the weights
        self._stamp: Stamp | None = None
        self._trainable: list[bool] = []

    def prepare(
        self, label: str, pool: SlotPool, waits: Waits, on_gradient: Callable[..., None]
    ) -> None:
        self.label, self.pool, self._waits, self._on_gradient = label, pool, waits, on_gradient
        self._registration = None
        self._routes = routes_for(self.mesh, self.settings)
        first = self.parameters[0]
        self.compute_dtype = self.settings.compute_dtype(first.key, first.sharded.dtype)
        contents = (self.layout, self.parameters, self.master, self.compute_dtype)
        quantize = self.settings.quantize if self.is_quantized else None
        self._payload = (
            QuantizedPayload(*contents, quantize) if quantize else PlainPayload(*contents)
        )
        self.nbytes = self._payload.nbytes
        self._plan_own_slot()
        self._content = next(_serials)
        self._coarse, self._coarse_is_current = None, False
        if self.weights is not None and not self.weights.serve(self.parameters, self.compute_dtype):
            self.weights = None  # otherwise kept: a graph may have saved them
        self.drop_gradients()
        self.follow_trainability()

    @property
    def weight_pool(self) -> SlotPool:
        return self._own_pool or self.pool

    @property
    def holds_copy(self) -> bool:
        """Whether the next forward would reuse weights rather than read the master."""
        return self.slot is not None or self._coarse_is_current

    @property
    def cached_nbytes(self) -> int:
        coarse = self._coarse.nbytes if self._coarse else 0
        own = self._own_pool.nbytes if self._own_pool else 0
        return coarse + own + (self._payload.cached_nbytes if self._payload else 0)

    def is_stale(self) -> bool:
        return self._stamp != self.master.stamp()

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
        reclaimed = self.weight_pool.reclaim(self._content)
        slot = self.slot = reclaimed or self.weight_pool.take(self.nbytes)
        views = self._views = slot.views(self._payload, self._carve)
        if reclaimed is None:
            tag = f"gather of {self.label}{occasion}"
            fill = functools.partial(self._fill, views)
            gather = functools.partial(self._gather, views, tag)
            inline = self.settings.gather_in_current_stream
            self._arriving = self._streams.launch("gather", tag, self._waits, gather, fill, inline)
            slot.last_use = self._arriving

    def finish_gather(self) -> None:
        """Order the current stream after the gather, and point the weights at it."""
        assert self.slot is not None and self._views is not None and self._payload is not None
        self.slot.use()
        if self._readable:
            return
        memory, levels, nearby = self._views
        if self._arriving is not None:
            # Not just wait_readable(): peers read our part of the slot, and modules may edit it.
            self._arriving.wait()
            self._arriving = self.slot.last_use = None
            self._payload.unpack(levels[0], memory)
            if not self._coarse_is_current:
                self._keep_coarse_shard(nearby)
        if self.weights is None:
            carve = self._payload.carve
            self.weights = GatheredWeights(self.parameters, memory, carve, self._on_gradient)
        else:
            self.weights.attach(memory)
        self._readable = True

    def release(self, reusable: bool = False) -> None:
        """Give the slot back. With `reusable`, a gather may find the weights still there."""
        if self.slot is None:
            return
        if self._arriving is not None:  # a prefetch that nothing used
            self.slot.use()
            self._arriving.wait_readable()
            self._arriving, reusable = None, False
        if self._readable:
            assert self.weights is not None
            for reader in self.weights.take_recorded_streams():
                self.slot.use()
                follow(reader)
            self.weights.release()
        if self.master.changes_unseen and not is_capturing(self.mesh.device):
            reusable = False  # a replay may overwrite the slot meanwhile
        self.weight_pool.give_back(self.slot, self._content if reusable else None)
        self.slot, self._views, self._readable = None, None, False

    def show(self) -> None:
        """Register the gathered parameters on the modules."""
        if self._registration is None:
            assert self.weights is not None
            self._registration = Registration(self.parameters, self.weights.tensors)
        self.follow_trainability()
        self._registration.show(self._trainable)

    def hide(self) -> None:
        """Register the sharded parameters again."""
        assert self._registration is not None
        self._registration.hide()

    def store_edits(self) -> None:
        """Carry in-place edits of gathered parameters to the master."""
        assert self.weights is not None and self._payload is not None and self._views is not None
        edited = self.weights.take_edits()
        for index in edited:
            parameter, piece = self.parameters[index], self.weights.pieces[index]
            if not self._payload.accepts_edits:
                raise RuntimeError(
                    f"Parameter {parameter.name!r} was modified while gathered, but that copy is "
                    "quantized, so the edit was dropped. Exclude it from quantization, or edit it "
                    "after reshard() or inside full_parameters()."
                )
            local = parameter.sharded._local_tensor
            values = parameter.own_rows(piece).to(local.device)
            # Elements left alone keep the precision that the compute dtype rounded away.
            local.copy_(torch.where(values == local.to(values.dtype), local, values))
            if parameter.dim:
                parameter.whole_piece(self._views.levels[0]).copy_(piece)
        if edited:
            self._keep_coarse_shard(self._views.nearby)

    def follow_trainability(self) -> None:
        trainable = [each.sharded.requires_grad for each in self.parameters]
        if trainable != self._trainable:
            self.drop_gradients()
            self._trainable = trainable
            if any(trainable):
                chosen = list(itertools.compress(self.parameters, trainable))
                self.gradients = Gradients(
                    chosen,
                    self.layout,
                    self.mesh,
                    self._routes.reduce,
                    self.settings,
                    self.pool,
                    self.label,
                    self._waits,
                )

    def drop_gradients(self) -> None:
        """Stop managing gradients. Those that parameters hold stay with them, complete."""
        if self.gradients is not None:
            self.gradients.complete()
        self.gradients, self._trainable = None, []

    def collect_gradients(self, keep: bool, reader: torch.Stream | None) -> None:
        """Take what autograd left on the gathered parameters, for `reader` if it used another."""
        if self.weights is None:
            return
        tensors = self.weights.tensors
        found = list(map(compat.raw_grad.__get__, tensors))
        for tensor in tensors:
            compat.raw_grad.__set__(tensor, None)
        if reader is not None:
            for gradient in found:
                if gradient is not None and not gradient.is_sparse:
                    compat.local_part(gradient).record_stream(reader)
        if keep and self.gradients is not None:
            self.gradients.add(zip(self.parameters, found, strict=True))

    def part(self, parameters: Sequence[ManagedParameter]) -> Group:
        """A group of some of the parameters, whose rows stay where they are."""
        self.drop_gradients()
        layout = self.layout.select([each.key for each in parameters])
        return Group(parameters, layout, self.mesh, self.settings, self.is_quantized)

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

    def _plan_own_slot(self) -> None:
        keeps = self.settings.keep_storage
        if self._own_pool is not None and not (keeps and self._own_pool.has_room(self.nbytes)):
            self._own_pool.take(0)  # waits for the peers that may still read it
            self._own_pool = None
        if keeps and self._own_pool is None:
            self._own_pool = SlotPool(self.mesh.backend)
            self._own_pool.provide([self.nbytes])

    def _carve(self, memory: torch.Tensor) -> _Views:
        payload, (gather, _, nearby) = self._payload, self._routes
        assert payload is not None
        levels = [payload.buffer(memory, gather)]
        for _ in range(self.mesh.depth):
            levels.append(levels[-1].shard)
        return _Views(memory[: self.nbytes], levels, nearby and payload.buffer(memory, [nearby]))

    def _fill(self, views: _Views) -> None:
        """Copy our own shard to its place in the slot."""
        assert self._payload is not None
        if self.settings.custom_gather is not None:  # it sends numbers, so NaNs in padding count
            for lane in views.levels[-1].lanes if not self.is_quantized else ():
                lane.zero_()
        if self._coarse_is_current:
            views.nearby.shard.copy_(self._coarse)
        else:
            self._stamp = self.master.stamp()
            self._payload.fill(views.levels[-1], self._stamp)

    def _gather(self, views: _Views, tag: str) -> Transition[Any]:
        transition: Transition[Any] = Transition(views.levels[0], [])
        for level in [views.nearby] if self._coarse_is_current else views.levels[-2::-1]:
            transition.wait()
            transition = level.all_gather(tag=tag)
        return transition

    def _keep_coarse_shard(self, nearby: Any) -> None:
        if nearby is None:
            return
        if self._coarse is None:
            self._coarse = nearby.shard.clone()
        else:
            self._coarse.copy_(nearby.shard)
        self._coarse_is_current = True
