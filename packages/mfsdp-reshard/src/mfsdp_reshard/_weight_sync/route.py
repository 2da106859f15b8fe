"""One rank's plan for a `WeightSync`, and one run of it. Every method is collective."""

import json
import operator
import uuid
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch

from .._coordinator import Coordinator
from .._copier import Copier
from .._local_tensors import LocalTensors
from .._planner.manifest import Manifest, Request, decode
from .._planner.pace import MIN_STAGING_BYTES
from .._report import Report
from .._transfer import _Call, _device, _make_plan, _move, _node_name, _Plan
from .delta_mover import DeltaMover, History
from .deltas import are_equal, checksums
from .mapping import TensorMap
from .options import Options, merged
from .quantizer import Parts
from .survey import require_all_slices, survey, ties_of
from .views import manifest_of


class Layout(NamedTuple):
    """All that a plan depends on, of one rank's tensors."""

    source: Manifest
    destination: Manifest
    source_ties: list[list[str]]
    destination_ties: list[list[str]]

    @classmethod
    def of(cls, call: _Call) -> "Layout":
        old, new = call.source, call.destination
        return cls(old.manifest, new.manifest, ties_of(old), ties_of(new))


class Route:
    """`place` is this rank's tensor-parallel rank, if it has one."""

    def __init__(
        self, coordinator: Coordinator, call: _Call, wishes: Options, place: int | None
    ) -> None:
        self.layout, self.accelerator = Layout.of(call), call.accelerator
        ranks = coordinator.global_ranks
        own = Request(self.layout.source, self.layout.destination, "", 0)
        payloads = coordinator.exchange(own.encode())
        note = json.dumps([asdict(wishes), place, self.layout.source_ties, uuid.uuid4().hex])
        notes = [json.loads(each) for each in coordinator.exchange(note.encode())]
        self.name: str = notes[0][3]
        """The same on all ranks of this plan, and of no other."""

        def resolve() -> tuple[Options, TensorMap]:
            options = merged({rank: each[0] for rank, each in zip(ranks, notes, strict=True)})
            requests = dict(zip(ranks, decode(payloads), strict=True))
            source = survey("source", {r: each.source for r, each in requests.items()})
            target = survey("destination", {r: each.destination for r, each in requests.items()})
            if options.slices > 1:
                places = {
                    rank: each[1]
                    for rank, each in zip(ranks, notes, strict=True)
                    if requests[rank].destination.names
                }
                require_all_slices(target, places, options)
            tied = {name: names[0] for each in notes for names in each[2] for name in names}
            sides = call.source, call.destination
            return options, TensorMap(options, source, target, sides, tied, place or 0)

        self.options, self.map = coordinator.vote("checking the map", resolve)
        self._realigning = self._plan_realigning(coordinator)
        self._plan = self._plan_links(coordinator)
        self._history: History | None = None
        self._checksums: dict[torch.device, torch.Tensor] | None = None

    def is_as_left(self, destination: LocalTensors) -> bool:
        """Whether the last run succeeded here, and left these very values. Local."""
        known = self._checksums
        return known is not None and are_equal(known, checksums(destination.parts))

    def move(self, coordinator: Coordinator, call: _Call, sends_everything: bool) -> Report:
        self._checksums = None

        def prepare() -> tuple[Parts, Parts]:
            torch.autograd.graph.increment_version(call.written)
            self.map.zero_padding(call.destination)
            return self.map.source.of(call.source), self.map.destination.of(call.destination)

        source, destination = coordinator.vote("mapping tensors", prepare)
        reports = self._quantize(coordinator, source)
        linked = self._linked(self._plan, source, destination)
        if not self.options.deltas:
            return _total([*reports, _move(coordinator, self._plan, linked, False)])
        report = self._move_deltas(coordinator, linked, call.destination, sends_everything)
        return _total([*reports, report])

    def _plan_realigning(self, coordinator: Coordinator) -> _Plan | None:
        quantizer = self.map.quantizer
        if quantizer is None or not quantizer.cut:
            return None
        sides = manifest_of(quantizer.cut), manifest_of(quantizer.realigned)
        request = Request(*sides, _node_name(), self.options.staging_bytes)
        return _make_plan(coordinator, request, bool(self.accelerator))

    def _plan_links(self, coordinator: Coordinator) -> _Plan:
        cap = self.options.staging_bytes
        if self.options.deltas:
            # The rest of the cap is for the positions of changes, which take 8 bytes each at first.
            cap = max(cap // 4, MIN_STAGING_BYTES)
        request = Request(*self.map.manifests(), _node_name(), cap)
        return _make_plan(coordinator, request, self.options.deltas or bool(self.accelerator))

    def _linked(self, plan: _Plan, source: Parts, destination: Parts) -> _Call:
        old = LocalTensors(plan.request.source, source)
        return _Call(old, LocalTensors(plan.request.destination, destination), [], self.accelerator)

    def _quantize(self, coordinator: Coordinator, source: Parts) -> list[Report]:
        quantizer, reports = self.map.quantizer, []
        if quantizer is None:
            return []
        if self._realigning is not None:
            realigned = coordinator.vote(
                "allocating whole blocks", lambda: quantizer.allocate_realigned(source)
            )
            call = self._linked(self._realigning, source, realigned)
            report = _move(coordinator, self._realigning, call, False)
            reports.append(replace(report, bytes_kept=0))
            source.update(realigned)
        coordinator.vote("quantizing", lambda: quantizer.quantize(source))
        return reports

    def _move_deltas(
        self, coordinator: Coordinator, call: _Call, written: LocalTensors, sends_everything: bool
    ) -> Report:
        schedule, device = self._plan.schedule, _device(self.accelerator)

        def allocate() -> DeltaMover:
            self._history = self._history or History(schedule, device)
            copier = Copier(call.source, call.destination, device)
            return DeltaMover(schedule, copier, self._history, sends_everything)

        def move() -> tuple[Any, list[int]]:
            mover.run(coordinator)
            sums = checksums(written.parts)
            if self.accelerator:
                torch.accelerator.synchronize(device)  # The vote must see the device's errors.
            return sums, [mover.sent, mover.received_within_node, mover.received_across_nodes]

        mover = coordinator.vote("allocating memory for deltas", allocate)
        messages = (message for each in schedule.rounds for message in (each.send, each.receive))
        coordinator.connect(self._plan.digest, (message.peer for message in messages if message))
        self._checksums, counts = coordinator.poll("moving tensors", move)
        sent, within, across = zip(*counts, strict=True)
        return replace(
            self._plan.report,
            bytes_within_nodes=sum(within),
            bytes_across_nodes=sum(across),
            bytes_sent=sent,
            bytes_received=tuple(map(operator.add, within, across)),
        )


def _total(reports: list[Report]) -> Report:
    return Report(
        bytes_kept=sum(each.bytes_kept for each in reports),
        bytes_within_nodes=sum(each.bytes_within_nodes for each in reports),
        bytes_across_nodes=sum(each.bytes_across_nodes for each in reports),
        bytes_sent=tuple(map(sum, zip(*(each.bytes_sent for each in reports), strict=True))),
        bytes_received=tuple(map(sum, zip(*(e.bytes_received for e in reports), strict=True))),
        staging_bytes=max(each.staging_bytes for each in reports),
    )
