"""An outermost sharded module: what happens once per model, per forward and per backward."""

from __future__ import annotations

import copy
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from .. import _compat as compat
from .capture import check_capturable, check_reduced, refuse_part_of_pass
from .faults import agree, first_difference, raise_together, spreading_faults
from .finalization import Finalization
from .gradients import Gradients
from .group import Group
from .inventory import Inventory, describe, split_by_dtype
from .materialization import check_materialized, share_new_buffers
from .mesh import DataParallel
from .slot_plan import plan_slots
from .slots import SlotPool, shared_pool
from .streams import LastStream, is_capturing, streams_for
from .timing import traced
from .unit import Unit, living

_models = 0


class Root:
    def __init__(self, unit: Unit) -> None:
        self._unit = weakref.ref(unit)
        self._units: list[weakref.ref[Unit]] = [weakref.ref(unit)]
        self._inventory: Inventory | None = None
        self.pools: dict[Any, SlotPool] = {}
        self._suffix: str | None = None
        self._is_evaluating = False
        self.post_optimizer_event: Any = None
        self._finalization: Finalization | None = None
        self._device = unit.mesh.device
        self._last_stream = LastStream(self._device)
        self._is_captured = False  # in a CUDA graph, which the user may replay at any time
        self._setup_is_in_graph = False  # captured since the last set-up
        self._kept_for_graph: list[object] = []
        self.waits = streams_for(self._device).new_waits()

    def units(self) -> list[Unit]:
        return living(self._units)

    def groups(self) -> list[Group]:
        return [group for unit in self.units() for group in unit.groups]

    def begin_forward(self, trains: bool, votes: bool = False) -> None:
        """Catch up with whatever the user did to the model since the last pass."""
        units = self.units()
        if any(unit.users for unit in units):
            return
        if captures := is_capturing(self._device):
            self._begin_capture()
        elif not self._is_captured and any(pool.is_captured for pool in self.pools.values()):
            self.invalidate()
        self._last_stream.hand_over()
        self._finish_finalization()
        if self.post_optimizer_event is not None:
            streams_for(self._device).wait_event(self.post_optimizer_event)
            self.post_optimizer_event = None
        shown = [(unit, unit.requested) for unit in units if unit.is_shown]
        for unit, _ in shown:
            unit.hide()
        if self._inventory is None or self._inventory.is_outdated():
            self._prepare()
        # Ranks may run different numbers of evaluations on weights that stay gathered.
        all_ranks_are_here = votes or trains or captures or not self._is_evaluating
        self._forget_stale_weights(all_ranks_are_here)
        self._is_evaluating = not trains
        for pool in self.pools.values() if all_ranks_are_here else ():
            pool.rewind()
        for unit, requested in shown:
            if requested or unit.is_gathered:
                unit.show()
                unit.stays, unit.requested = True, requested

    def begin_backward(self) -> None:
        if self._suffix is None:
            raise RuntimeError("The model was resharded after this forward. Run the forward again.")
        if not self._is_captured and is_capturing(self._device):
            refuse_part_of_pass("a backward")
        self._finish_finalization()
        for gradients in _gradients_of(self.groups()):
            gradients.begin_backward()

    def end_backward(self) -> None:
        """Agree on which parameters were used, reduce what is left, and show the gradients."""
        units = self.units()
        for unit in units:
            unit.collect_gradients()
        complete = functools.partial(_complete, weakref.ref(self))
        for mesh, groups in _by_mesh(self.groups()).items():
            all_gradients = _gradients_of(groups)
            used = self._exchange_usage(mesh, groups, all_gradients)
            # A replay makes no read that could complete a gradient.
            for gradients in _gradients_of(each for each in groups if each.master.changes_unseen):
                gradients.reduce_all()
            for gradients in all_gradients:
                gradients.catch_up()
            mesh.backend.step_finished()
            for gradients, bits in zip(all_gradients, used, strict=True):
                gradients.end_backward(bits, complete)
        self.finish_reading_host()

    def finish_reading_host(self) -> None:
        """Gathers read offloaded weights on the host, where the user may now change them."""
        if self._device.type != "cpu" and any(unit.settings.offload for unit in self.units()):
            streams_for(self._device).wait_for_gathers_on_host()

    def finalize_backward(self) -> Finalization:
        """Release and start reducing, as the last backward would have with today's settings."""
        self._finish_finalization()
        finalization = self._finalization = Finalization()
        if self._suffix is None:  # no forward yet
            return finalization
        for mesh, groups in _by_mesh(self.groups()).items():
            self._exchange_usage(mesh, groups, _gradients_of(groups))  # compares the settings
        complete = functools.partial(_complete, weakref.ref(self))
        for unit in reversed(self.units()):
            if unit.settings.reshard_after_backward:
                unit.release()
            finalization.start(unit, complete)
        return finalization

    def discard_finalization(self) -> None:
        if self._finalization is not None:
            self._finalization.discard()
            self._finalization = None

    def complete_gradients(self) -> None:
        if is_capturing(self._device):
            check_reduced(self.groups())
        with compat.NoGradGuard(), spreading_faults(self.units()[0]):
            for gradients in _gradients_of(self.groups()):
                gradients.complete()

    def invalidate(self) -> None:
        self._inventory = None

    def restart(self) -> None:
        """Forget all that ranks had agreed on, since they may now be other ranks."""
        self._inventory, self.pools, self._suffix = None, {}, None
        self._is_captured, self._kept_for_graph = False, []

    def _begin_capture(self) -> None:
        """A replay runs no Python, so from now on nothing gathered outlasts a pass."""
        groups = self.groups()
        check_capturable(groups, not (self._inventory is None or self._inventory.is_outdated()))
        self._is_captured = True
        for pool in self.pools.values():
            pool.leave_to_graph()
        for group in groups:
            group.master.changes_unseen = True
        self._setup_is_in_graph = True

    def _finish_finalization(self) -> None:
        if self._finalization is not None:
            self._finalization.wait()
            self._finalization = None

    def _prepare(self) -> None:
        """Check the model, and plan its slots. Collective."""
        top = self._unit()
        assert top is not None
        _ = top.mesh.backend  # raises on a rank outside the mesh
        self._inventory, inventory, error = None, None, None
        try:
            inventory = Inventory(top)
            check_materialized(inventory)
        except (ValueError, RuntimeError) as caught:
            error = caught
        raise_together(top.mesh, error, "set-up of the model")
        assert inventory is not None
        cure = "Build, shard and convert the model in the same way on every rank."
        agree(top.mesh, describe(inventory), "set-up of the model", cure)
        self._units = list(map(weakref.ref, inventory.units))
        if self._setup_is_in_graph:  # its replays use the caches and shards that are replaced below
            self._kept_for_graph += [(copy.copy(each), each.master.shard) for each in self.groups()]
            self._setup_is_in_graph = False
        share_new_buffers(inventory, top.mesh)
        for unit in inventory.units:
            unit.release()
            unit.groups = split_by_dtype(unit.groups)
        for backend in dict.fromkeys(group.mesh.backend for group in self.groups()):
            if not (self._is_captured and backend in self.pools):
                self.pools[backend] = shared_pool(backend)
        self._suffix = self._suffix if self._suffix is not None else _model_suffix(top.mesh)
        for unit in inventory.units:
            self._prepare_groups(unit)
        for backend, pool in self.pools.items():
            pool.provide(plan_slots(inventory.units, backend))
        inventory.watch()
        self._inventory = inventory

    def _prepare_groups(self, unit: Unit) -> None:
        from .backward import gradient_arrived  # it imports this module

        on_gradient = functools.partial(gradient_arrived, weakref.ref(unit))
        for index, group in enumerate(unit.groups):
            group.master.changes_unseen |= self._is_captured
            group.master.pack()
            assert group.master.shard is not None
            # Replicas may have been initialized from different seeds since they were sharded.
            group.mesh.take_first_rank(group.master.shard.flat, first_axis=group.mesh.depth)
            part = f", group {index}" if len(unit.groups) > 1 else ""
            label = f"{unit.name}{part}{self._suffix}"
            group.prepare(label, self.pools[group.mesh.backend], self.waits, on_gradient)

    def _forget_stale_weights(self, votes: bool) -> None:
        """A rank can edit its own rows without the others knowing, so ranks vote."""
        all_groups = self.groups()
        stale: set[Group] = set()
        for mesh, groups in _by_mesh(group for group in all_groups if group.holds_copy).items():
            mine = [index for index, group in enumerate(groups) if group.is_stale()]
            tag = f"start of forward{self._suffix}"
            for indices, _ in self._exchange(mesh, mine, tag) if votes else [(mine, [])]:
                stale.update(groups[index] for index in indices)
        for group in all_groups:
            group.forget_copies(group in stale)
        for unit in self.units() if stale else ():
            unit.stays &= unit.is_gathered

    def _exchange(self, mesh: DataParallel, value: Any, tag: str) -> list[tuple[Any, list[int]]]:
        return traced("wait for", tag, self.waits.time, lambda: mesh.exchange(value, tag))

    def _exchange_usage(
        self, mesh: DataParallel, groups: list[Group], all_gradients: list[Gradients]
    ) -> list[int]:
        """For each group, the bits of the parameters that any rank used."""
        tag = f"end of backward{self._suffix}"
        # Hashes of integers and floats, unlike those of strings, are equal in all processes.
        digest = hash(tuple(group.fingerprint() for group in groups))
        mine = [digest, *[[f"{each.used:x}", each.received] for each in all_gradients]]
        answers = [answer for answer, _ in self._exchange(mesh, mine, tag)]
        if any(answer[0] != digest for answer in answers):
            facts = list(itertools.chain.from_iterable(group.facts() for group in groups))
            raise RuntimeError(
                f"{first_difference(mesh.exchange(facts, tag))} Make the same calls on every rank."
            )
        used = []
        for gradients, *reports in zip(all_gradients, *(each[1:] for each in answers), strict=True):
            used.append(functools.reduce(operator.or_, (int(bits, 16) for bits, _ in reports)))
            gradients.has_local |= any(received for _, received in reports)
        return used


def root_of(unit: Unit) -> Root:
    top = unit.outermost()
    if top.own_root is None:
        top.own_root = Root(top)
    return top.own_root


def _complete(reference: Callable[[], Root | None]) -> None:
    root = reference()
    if root is None:
        raise RuntimeError("This gradient was never reduced, and its model no longer exists.")
    root.complete_gradients()


def _gradients_of(groups: Iterable[Group]) -> list[Gradients]:
    return [group.gradients for group in groups if group.gradients is not None]


def _by_mesh(groups: Iterable[Group]) -> dict[DataParallel, list[Group]]:
    by_axes: dict[Any, list[Group]] = {}
    for group in groups:
        by_axes.setdefault(group.mesh.axes, []).append(group)
    return {members[0].mesh: members for members in by_axes.values()}


def _model_suffix(mesh: DataParallel) -> str:
    """Tells apart the operations of two models whose modules have the same names. Collective."""
    global _models
    _models = 1 + max(count for count, _ in mesh.exchange(_models, "set-up of the model"))
    return f" in model {_models}" if _models > 1 else ""
