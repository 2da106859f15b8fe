"""`transfer` and its plans. It inspects, plans, allocates and moves, with a vote after each."""

import contextlib
import hashlib
import json
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from . import _compat as compat
from ._coordinator import Coordinator, coordinator_of
from ._copier import Copier
from ._errors import LayoutError, by_rank, some
from ._local_tensors import LocalTensors
from ._mover import Mover
from ._planner.manifest import Manifest, Request
from ._planner.pace import MIN_STAGING_BYTES, Demand, cpu_pace, device_pace
from ._planner.schedule import Duties, Schedule, Totals, plan_rank, schedule_for
from ._progress import Progress, check_progress, track
from ._report import Report

DEFAULT_STAGING_BYTES = 64 * 2**20
_PLANS_REMEMBERED = 8

Tensors = Mapping[str, Any]


def transfer(
    source: Tensors,
    destination: Tensors,
    *,
    group: dist.ProcessGroup | None = None,
    staging_bytes: int = DEFAULT_STAGING_BYTES,
    progress: Progress = False,
) -> Report:
    """Fill each tensor of `destination`, in place, from the tensor of that name in `source`.

    Every rank of `group`, by default the world, makes the call. Values may be mfsdp's sharded
    tensors, DTensors, ShardedTensors, plain tensors (whole copies) or None (no part here). A rank
    outside one side passes `{}` for it. Dtypes may differ; shapes may not.

    `staging_bytes` caps each rank's buffers. `progress=True` shows this rank's progress bar, and
    a function is called with its bytes done and its total.

    Raises on every rank or on none: `LayoutError` before anything has moved, else `ReshardError`,
    after which the destination holds arbitrary values. The source is never altered.
    """
    coordinator = coordinator_of(group)
    with coordinator.abort_unless_agreed():
        earlier, stage = set(coordinator.plans), "starting a transfer"
        call, plan = _agree(coordinator, stage, source, destination, staging_bytes, progress)
        report = _move(coordinator, plan, call, progress)
        if plan.digest not in earlier:
            coordinator.release()
    return report


def plan_transfer(
    source: Tensors,
    destination: Tensors,
    *,
    group: dist.ProcessGroup | None = None,
    staging_bytes: int = DEFAULT_STAGING_BYTES,
) -> "TransferPlan":
    """Check and plan a `transfer` without moving anything. Collective."""
    coordinator = coordinator_of(group)
    with coordinator.abort_unless_agreed():
        stage = "starting to plan a transfer"
        _, plan = _agree(coordinator, stage, source, destination, staging_bytes, False)
    return TransferPlan(coordinator.group, plan)


class TransferPlan:
    """One rank's part of a planned transfer, from `plan_transfer`. It holds no tensors."""

    def __init__(self, group: dist.ProcessGroup, plan: "_Plan") -> None:
        self._group, self._plan = group, plan

    @property
    def report(self) -> Report:
        """What each run moves."""
        return self._plan.report

    def run(self, source: Tensors, destination: Tensors, *, progress: Progress = False) -> Report:
        """Like `transfer`, for any tensors that are laid out as the planned ones were."""
        coordinator, planned = coordinator_of(self._group), self._plan.request

        def check() -> tuple[_Call, Any]:
            call = _inspect(coordinator, source, destination, progress)
            _require_as_planned("source", call.source.manifest, planned.source)
            _require_as_planned("destination", call.destination.manifest, planned.destination)
            return call, [call.accelerator, self._plan.digest]

        with coordinator.abort_unless_agreed():
            call, answers = coordinator.poll("starting a kept plan", check)
            digests = dict(
                zip(coordinator.global_ranks, (digest for _, digest in answers), strict=True)
            )
            if len(set(digests.values())) > 1:
                raise LayoutError(
                    f"Ranks are running different plans:{by_rank(digests)}\nRun the same."
                )
            call = _with_shared_accelerator(call, answers)
            if self._plan.on_devices != bool(call.accelerator):
                self._plan = _make_plan(coordinator, planned, bool(call.accelerator))
            return _move(coordinator, self._plan, call, progress)


@dataclass(frozen=True)
class _Plan:
    digest: str
    """Of all ranks' requests, and of `on_devices`."""
    request: Request
    on_devices: bool
    schedule: Schedule
    report: Report


class _Call(NamedTuple):
    source: LocalTensors
    destination: LocalTensors
    written: list[torch.Tensor]
    accelerator: str | None
    """The device type for messages, unless they go through the CPU."""


def _agree(
    coordinator: Coordinator,
    stage: str,
    source: Tensors,
    destination: Tensors,
    cap: int,
    progress: Progress,
) -> tuple[_Call, _Plan]:
    """Inspect the arguments, and find a plan that every rank remembers or make one."""

    def offer() -> tuple[tuple[_Call, Request], Any]:
        if not isinstance(cap, int) or cap < MIN_STAGING_BYTES:
            raise LayoutError(
                f"staging_bytes must be an int, {MIN_STAGING_BYTES} or more: {cap!r}."
            )
        call = _inspect(coordinator, source, destination, progress)
        request = Request(call.source.manifest, call.destination.manifest, _node_name(), cap)
        fitting = [digest for digest, plan in coordinator.plans.items() if plan.request == request]
        return (call, request), [call.accelerator, fitting]

    (call, request), answers = coordinator.poll(stage, offer)
    call = _with_shared_accelerator(call, answers)
    on_devices = bool(call.accelerator)
    common = set.intersection(*(set(fitting) for _, fitting in answers))
    common = {each for each in common if coordinator.plans[each].on_devices == on_devices}
    plan: _Plan = (
        coordinator.plans.pop(min(common))
        if common
        else _make_plan(coordinator, request, on_devices)
    )
    coordinator.plans[plan.digest] = plan
    if len(coordinator.plans) > _PLANS_REMEMBERED:
        del coordinator.plans[next(iter(coordinator.plans))]
    return call, plan


def _inspect(
    coordinator: Coordinator, source: Tensors, destination: Tensors, progress: Progress
) -> _Call:
    check_progress(progress)
    old, new = coordinator.metadata_cache.inspect(source, destination)
    accelerator = None
    if native := compat.native_device_types(coordinator.group):
        accelerator = min(native & {each.type for each in old.devices | new.devices}, default=None)
    # The parts may be borrowed, and a wrapper has a version of its own.
    given = [value for value in destination.values() if isinstance(value, torch.Tensor)]
    written = [*new.parts, *given, *compat.local_tensors(given)]
    return _Call(old, new, written, accelerator)


def _with_shared_accelerator(call: _Call, answers: list[Any]) -> _Call:
    return call._replace(accelerator=next((each for each, _ in answers if each), None))


def _make_plan(coordinator: Coordinator, request: Request, on_devices: bool) -> _Plan:
    with coordinator.abort_on_error():
        payloads = coordinator.exchange(request.encode())

    def route() -> Duties:
        return plan_rank(payloads, coordinator.global_ranks, coordinator.rank)

    def offer() -> tuple[Duties, Demand]:
        duties = route()
        return duties, duties.demand()

    if on_devices:
        duties, demands = coordinator.poll("routing", offer)

    def plan() -> tuple[tuple[str, Schedule], Totals]:
        cap = request.staging_bytes
        if on_devices:
            schedule = schedule_for(duties, device_pace(cap, [Demand(*each) for each in demands]))
        else:
            schedule = schedule_for(route(), cpu_pace(cap))
        digest = hashlib.sha256(b"".join([*payloads, bytes([on_devices])])).hexdigest()[:16]
        return (digest, schedule), schedule.totals

    (digest, schedule), answers = coordinator.poll("planning", plan)
    totals = [Totals(*answer) for answer in answers]
    report = Report(
        bytes_kept=sum(each.kept for each in totals),
        bytes_within_nodes=sum(each.received_within_node for each in totals),
        bytes_across_nodes=sum(each.received_across_nodes for each in totals),
        bytes_sent=tuple(each.sent for each in totals),
        bytes_received=tuple(t.received_within_node + t.received_across_nodes for t in totals),
        staging_bytes=max(each.staging for each in totals),
    )
    return _Plan(digest, request, on_devices, schedule, report)


def _move(coordinator: Coordinator, plan: _Plan, call: _Call, progress: Progress) -> Report:
    schedule, outboxes = plan.schedule, coordinator.outboxes
    shares = not call.accelerator and plan.report.bytes_within_nodes

    def allocate() -> tuple[Mover, str | None]:
        outbox = None
        if shares:
            nbytes = schedule.slots * schedule.send_slot_bytes
            outbox = outboxes.reserve(nbytes, plan.request.staging_bytes // 2)
        copier = Copier(call.source, call.destination, _device(call.accelerator))
        return Mover(schedule, copier, outbox), outbox.ticket if outbox else None

    def move() -> None:
        with coordinator.abort_on_error():
            # Messages received in place bypass autograd, and those who watch for changes.
            torch.autograd.graph.increment_version(call.written)
        total = (
            schedule.totals.kept
            + schedule.totals.sent
            + plan.report.bytes_received[coordinator.rank]
        )
        with track(progress, total) as advance:
            mover.run(coordinator, mapped, advance)

    mover, tickets = coordinator.poll("allocating staging memory", allocate)
    if not call.accelerator:
        messages = (message for each in schedule.rounds for message in (each.send, each.receive))
        coordinator.connect(plan.digest, (message.peer for message in messages if message))
    mapped = outboxes.connect(coordinator, plan.digest, tickets, schedule.neighbours)
    coordinator.vote("moving tensors", move)
    return plan.report


def _device(accelerator: str | None) -> torch.device:
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator, torch.accelerator.current_device_index())


def _require_as_planned(label: str, now: Manifest, planned: Manifest) -> None:
    if now != planned:
        old, new = (
            {*zip(m.names, (m.metas[i] for i in m.index), strict=True)} for m in (planned, now)
        )
        changed = sorted({name for name, _ in old ^ new} or now.names)
        raise LayoutError(
            f"The {label} differs from the plan's in the name, shape, dtype or layout of "
            f"{some(map(repr, changed))}. Plan again, or call transfer."
        )


def _node_name() -> str:
    """Equal on ranks that reach each other without crossing the network."""
    if name := os.environ.get("MFSDP_NODE"):
        return name
    namespace = 0
    with contextlib.suppress(OSError):
        namespace = os.stat("/proc/self/ns/net").st_ino
    return json.dumps([socket.gethostname(), namespace, os.environ.get("GROUP_RANK")])
