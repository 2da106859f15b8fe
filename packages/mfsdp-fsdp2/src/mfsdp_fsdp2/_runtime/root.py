"""An outermost sharded module: what happens once per model, per forward and per backward."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from mfsdp_comm import Backend, CommunicationError

from .._device.ordering import LastStream, is_capturing
from .._device.slots import SlotPool
from .._device.streams import Streams
from .._device.timing import Waits, waits_for
from .._setup.budget import BudgetPlan, nodes_are_alike, plan_budget
from .._setup.materialization import check_materialized, share_new_buffers
from .._setup.model_index import ChangeDetector, ModelIndex
from .._setup.slot_plan import plan_slots
from .._state.gradient import Gradient
from .._state.group import Group, gradients_of
from .._state.routes import GroupContext, routes_for
from .._state.unit import Pin, Unit, UnitState, living
from . import agreement
from .capture import Capture, check_reduced, refuse_part_of_pass
from .reductions import Reductions
from .resources import Resources
from .schedule import Schedule

OnGradient = Callable[[weakref.ref[Unit], Any], None]
_SET_UP = "set-up of the model"


class Root:
    """It holds its units weakly. Call its methods through `Runtime.run`."""

    def __init__(self, top: Unit, streams: Streams, waits: Waits | None = None) -> None:
        self._top, self._units = weakref.ref(top), [weakref.ref(top)]
        self._device, self.streams = top.mesh.device, streams
        self.waits = waits or waits_for(self._device)
        self.schedule = Schedule()
        self.pools: dict[Backend, SlotPool] = {}
        self.budget: BudgetPlan | None = None
        self.budget_uses_nodes = False
        self.lookahead = 1  # how many units a forward gathers ahead
        # For each pool: how often it had been emptied at the last plan, and whether that trained.
        self._planned: dict[Backend, tuple[int, bool]] = {}
        self._changes: ChangeDetector | None = None  # None: it must be set up
        self._suffix: str | None = None  # of its operations' tags; None before the first set-up
        self._capture = Capture()
        self._last_stream = LastStream(self._device)
        self._is_evaluating = False
        self.backwards_since_forward = 0
        self._post_optimizer_event: Any = None
        self._finalizing = Reductions(Gradient.finish_finalizing)

    def units(self) -> list[Unit]:
        return living(self._units)

    def groups(self) -> list[Group]:
        return [group for unit in self.units() for group in unit.groups]

    def gradients(self) -> list[Gradient]:
        return gradients_of(self.groups())

    @property
    def has_run(self) -> bool:
        return self._suffix is not None

    def invalidate(self) -> None:
        """Have the next forward set the model up again."""
        self._changes = None

    def compare_nodes(self, top: Unit, units: list[Unit]) -> None:
        """Find out whether a memory budget may buy shards within a node. Collective."""
        if top.settings.memory_budget and top.mesh.axes:
            self.budget_uses_nodes = nodes_are_alike(units, top.mesh.control)

    def wait_before_next_forward(self, event: Any) -> None:
        self._post_optimizer_event = event

    # Forward

    def begin_forward(
        self, resources: Resources, on_gradient: OnGradient, trains: bool, votes: bool = False
    ) -> None:
        """Catch up with whatever the user did to the model since the last pass."""
        units = self.units()
        if any(unit.is_running for unit in units):
            return
        if captures := is_capturing(self._device):
            self._capture.begin(self.groups(), self.pools.values(), self._is_set_up())
        elif not self._capture.is_captured and any(p.is_captured for p in self.pools.values()):
            self.invalidate()
        self._last_stream.hand_over()
        self._finalizing.finish()
        if self._post_optimizer_event is not None:
            self.streams.wait_event(self._post_optimizer_event)
            self._post_optimizer_event = None
        unsharded = [(u, Pin.USER in u.pins) for u in units if u.state is UnitState.UNSHARDED]
        for unit in units:
            unit.bind_sharded()
            unit.drop_uncollected_gradients()  # of a backward that failed before it reached us
        if not self._is_set_up():
            self._set_up(resources, on_gradient)
        # Ranks may run different numbers of evaluations on weights that stay gathered.
        all_ranks_are_here = votes or trains or captures or not self._is_evaluating
        tag = f"start of forward{self._suffix}"
        if not (trains or self._is_evaluating):
            agreement.share_exposure([each for each in self.groups() if each.keeps_copies], tag)
        stale = agreement.stale_weights(self.groups(), all_ranks_are_here, tag, self.waits)
        for unit in self.units():
            unit.forget_copies(stale)
        self._is_evaluating = not trains
        if trains:
            self.backwards_since_forward = 0
        self._provide_slots(trains)
        for pool in self.pools.values() if all_ranks_are_here else ():
            pool.rewind()
        for unit, by_user in unsharded:
            if by_user or unit.has_all_slots:
                unit.pin(Pin.USER if by_user else Pin.STRATEGY)
                unit.unshard()

    def finish_reading_host(self) -> None:
        """Gathers read offloaded weights on the host, where the user may now change them."""
        if self._device.type != "cpu" and any(unit.settings.offload for unit in self.units()):
            self.streams.wait_for_gathers_on_host()

    # Backward

    def begin_backward(self) -> None:
        if self._suffix is None:
            raise RuntimeError("The model was resharded after this forward. Run the forward again.")
        if not self._capture.is_captured and is_capturing(self._device):
            refuse_part_of_pass("a backward")
        self.backwards_since_forward += 1
        self._finalizing.finish()
        for gradient in self.gradients():
            gradient.begin_backward()

    def end_backward(self, complete: Callable[[], None]) -> None:
        """Agree on which parameters were used, reduce what is left, and set `.grad`.

        Reading a gradient that the strategy leaves unreduced will call `complete`.
        """
        for unit in self.units():
            unit.collect_gradients()
            if unit.settings.zeros_for_unused and unit.has_been_unsharded:
                for gradient in unit.gradients():
                    gradient.count_all_as_used()
        for mesh, groups in agreement.by_mesh(self.groups()).items():
            gradients = gradients_of(groups)
            used = agreement.used_parameters(mesh, groups, self._end_tag, self.waits)
            # A replay makes no read that could complete a gradient.
            for gradient in gradients_of(each for each in groups if each.main.is_captured):
                gradient.reduce_completely()
            for gradient in gradients:
                gradient.reduce_if_due()
            mesh.backend.step_finished()
            for gradient, bits in zip(gradients, used, strict=True):
                gradient.end_backward(bits, complete)
        self.finish_reading_host()

    def finalize_backward(self, complete: Callable[[], None]) -> Reductions:
        """Reshard and start reducing, as the last backward would have with today's settings."""
        self._finalizing.finish()
        self._finalizing = Reductions(Gradient.finish_finalizing)
        if self._suffix is None:  # no forward yet
            return self._finalizing
        for mesh, groups in agreement.by_mesh(self.groups()).items():
            agreement.used_parameters(mesh, groups, self._end_tag, self.waits)  # compares settings
        for unit in reversed(self.units()):
            if unit.settings.strategy.reshards_after_backward:
                unit.reshard()
            if due := [each for each in unit.gradients() if each.is_due]:
                self._finalizing.add(due, unit.settings.max_reductions)
                for gradient in due:
                    gradient.start_finalizing(complete)
        return self._finalizing

    def complete_gradients(self) -> None:
        if is_capturing(self._device):
            check_reduced(self.groups())
        for gradient in self.gradients():
            gradient.complete()

    def release_memory(self) -> None:
        """Free all but the shards, the gradients that are set, and registered slots. Collective."""
        top = self._top()
        assert top is not None
        if self._capture.is_captured:
            raise RuntimeError(
                "release_memory cannot free the memory of a model that a CUDA graph has captured, "
                "since replays use it. Run the model without a graph."
            )
        if top.mesh.axes:
            top.mesh.control.union(0, f"release_memory{self._suffix or ''}")
        self._last_stream.hand_over()
        self._finalizing.finish()
        self._is_evaluating = False
        for unit in self.units():
            unit.reshard()
            for weight in unit.weights:
                weight.free_caches()
            for gradient in unit.gradients():
                gradient.drop_if_cleared()
        for backend, pool in self.pools.items():
            if not (backend.registered or pool.is_captured):
                pool.empty()

    # Faults

    def reset(self, discard_gradients: bool) -> None:
        """From wherever an interruption left it, get ready for a new step."""
        self._is_evaluating = False
        if discard_gradients:
            self._finalizing.discard()
        for unit in self.units():
            for gradient in unit.gradients():
                if discard_gradients or gradient.is_lost:
                    # If its backend broke, this model is lost, but others must still run.
                    with contextlib.suppress(CommunicationError):
                        gradient.discard()
            if not unit.is_running:
                unit.reset()

    def abort(self, reason: str) -> None:
        """A fault on one axis of a mesh would leave the ranks that wait on another hanging."""
        for unit in self.units():
            for mesh in unit.meshes():
                mesh.abort(reason)

    @property
    def _end_tag(self) -> str:
        return f"end of backward{self._suffix}"

    def _is_set_up(self) -> bool:
        return self._changes is not None and not self._changes.has_changed()

    def _set_up(self, resources: Resources, on_gradient: OnGradient) -> None:
        """Check the model, and plan its slots. Collective; if cut short, it starts afresh."""
        self._changes, top = None, self._top()
        assert top is not None
        index = _index_together(top)
        self._units = list(map(weakref.ref, index.units))
        self._capture.keep_memory(self.groups())
        share_new_buffers(index, top.mesh)
        for unit in index.units:
            unit.reshard()
            for gradient in unit.gradients():
                gradient.complete()  # the parameters keep their `.grad`
            unit.split_groups_by_dtype()
        for backend in dict.fromkeys(group.mesh.backend for group in self.groups()):
            if not (self._capture.is_captured and backend in self.pools):
                self.pools[backend] = resources.pool(backend)
        if self._suffix is None:
            self._suffix = resources.model_suffix(top.mesh.control)
        self._spend_budget(top, index.units)
        for unit in index.units:
            unit.prepare([self._context_for(unit, group) for group in unit.groups], on_gradient)
        agreement.share_hooks(self.groups(), _SET_UP)
        self._planned = {}
        self._changes = ChangeDetector(index)

    def _spend_budget(self, top: Unit, units: list[Unit]) -> None:
        plan = BudgetPlan(0)
        if budget := top.settings.memory_budget:
            self.compare_nodes(top, units)
            plan = plan_budget(units, budget, self.budget_uses_nodes)
            cure = "Give every rank units of the same sizes and settings, or drop memory_budget."
            top.mesh.control.agree([("the plan of memory_budget", str(plan))], _SET_UP, cure)
        self.budget = None if budget is None else plan
        for index, unit in enumerate(units):
            is_kept, within_node = index in plan.kept, index in plan.within_node
            unit.settings.update(kept_by_budget=is_kept, within_node=within_node)
        # A gather waits for the computation before it, so a second one ahead absorbs a late peer.
        # Its memory is back before the activations peak, unless slots are permanent.
        are_transient = all(pool.is_transient for pool in self.pools.values())
        self.lookahead = 1 + are_transient + plan.extra_prefetch

    def _provide_slots(self, trains: bool) -> None:
        """A model that only evaluates gets no slots for gradients. Collective."""
        for backend, pool in self.pools.items():
            emptied, trained = self._planned.get(backend, (None, False))
            if emptied != pool.times_emptied or trains > trained:
                held = [weight.slot for unit in self.units() for weight in unit.weights]
                pool.provide(plan_slots(self.units(), backend, trains), filter(None, held))
                self._planned[backend] = (pool.times_emptied, trains)

    def _context_for(self, unit: Unit, group: Group) -> GroupContext:
        """Get a group's main weight ready, and choose what it communicates through. Collective."""
        if self._capture.is_captured:
            group.main.mark_captured()
        group.main.pack()
        group.main.unify_replicas()
        part = f", group {unit.groups.index(group)}" if len(unit.groups) > 1 else ""
        label, routes = f"{unit.name}{part}{self._suffix}", routes_for(group.mesh, unit.settings)
        return GroupContext(label, routes, self.pools[group.mesh.backend], self.streams, self.waits)


def _index_together(top: Unit) -> ModelIndex:
    """Raises on every rank unless the model is sound, and the same, on all."""
    _ = top.mesh.backend  # raises on a rank outside the mesh
    index, error = None, None
    try:
        index = ModelIndex(top)
        check_materialized(index)
    except (ValueError, RuntimeError) as caught:
        error = caught
    top.mesh.control.raise_together(error, _SET_UP)
    assert index is not None
    cure = "Build, shard and convert the model in the same way on every rank."
    top.mesh.control.agree(index.describe(), _SET_UP, cure)
    return index
