"""`WeightSync`: versions, and what a failure leaves behind."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from mfsdp_comm import BlockFormat

from .. import _compat as compat
from .._coordinator import Coordinator, coordinator_of
from .._errors import LayoutError, ReshardError, by_rank, some
from .._local_tensors import LocalTensors
from .._report import Report
from .._signals import HeldSignals
from .._transfer import DEFAULT_STAGING_BYTES, Tensors, _Call, _inspect
from .meeting import Address
from .options import Options, TensorParallel, checked, is_count
from .other_job import OtherJob
from .route import Layout, Route
from .survey import ties_of

T = TypeVar("T")


class _Ballot(NamedTuple):
    """What a rank tells the others when it starts."""

    accelerator: str | None
    is_run: bool
    route: str | None
    fits: bool
    """Whether its route is for tensors like those that it has now."""
    is_as_left: bool
    version: int | None
    last_version: int


class _Delivery(NamedTuple):
    """A run whose tensors have moved: into `spare` if it is atomic, else into the destination."""

    report: Report
    version: int
    call: _Call
    spare: LocalTensors | None


class WeightSync:
    """Fills an inference engine's weights from a trainer's, again and again.

    `source` and `destination` are dictionaries, as for `transfer`. Every rank of `group` makes
    one, which checks the map and moves nothing. The destination's names decide what is sent.

    The map's entries match whole parts of dotted names:

    - `renamed={"in the destination": "in the source"}`.
    - `fused={"qkv_proj": ["q_proj", "k_proj", "v_proj"]}`, joined on dimension 0, on either side.
    - `stacked={"experts.down_proj": "experts.*.down_proj.weight"}`, on either side.
    - `padded=["embed_tokens"]` may have more rows in the destination. Those are set to zero.
    - `tensor_parallel` says which slices this rank's plain tensors are.
    - `quantize` fills the destination's FP8 tensors, and their scales.

    With `deltas`, only changed values travel, and a rank keeps a copy of what it sends. With
    `atomic`, a run fills a spare copy of the destination first, so a failure keeps the old weights.
    A rank that leaves an option at its default accepts the other ranks' value.

    Two jobs that were started apart both pass `address`, "HOST:PORT" on the trainer's first rank.
    Each then waits for the other for up to `timeout`, by default that of `group`.
    """

    def __init__(
        self,
        source: Tensors,
        destination: Tensors,
        *,
        renamed: Mapping[str, str] | None = None,
        fused: Mapping[str, Sequence[str] | Mapping[str, int]] | None = None,
        stacked: Mapping[str, str] | None = None,
        padded: Sequence[str] = (),
        tensor_parallel: TensorParallel | None = None,
        quantize: BlockFormat | None = None,
        deltas: bool = False,
        atomic: bool = False,
        address: str | None = None,
        timeout: timedelta | None = None,
        group: dist.ProcessGroup | None = None,
        staging_bytes: int = DEFAULT_STAGING_BYTES,
    ) -> None:
        home = coordinator_of(group)
        self._group = home.group
        self._route: Route | None = None
        self._other_job: OtherJob | None = None
        self._version: int | None = None
        self._last_version = 0  # Of the last run that began to move.
        self._is_incomplete = self._is_closed = False
        self._unused: tuple[str, ...] = ()

        def check() -> tuple[Options, list[Any]]:
            _check_meeting(address, timeout)
            self._names = _inspect(home, source, destination, False).destination.manifest.names
            wishes = checked(
                renamed=renamed,
                fused=fused,
                stacked=stacked,
                padded=padded,
                tensor_parallel=tensor_parallel,
                quantize=quantize,
                deltas=deltas,
                atomic=atomic,
                staging_bytes=staging_bytes,
            )
            return wishes, [address, bool(source), bool(destination)]

        try:
            with home.abort_unless_agreed():
                self._wishes, answers = home.poll("making a WeightSync", check)
                self._place = tensor_parallel.rank if tensor_parallel else None
                is_trainer = self._has_source = _is_trainer(home, answers)
                if address is not None:
                    timeout = timeout or compat.timeout_of(home.group)
                    self._other_job = OtherJob(home, Address(address), is_trainer, timeout)
                    weakref.finalize(self, self._other_job.close)  # At exit, too.
                self._together(home, partial(self._start, source, destination, None, False), False)
        except BaseException:
            self.close()
            raise

    @property
    def version(self) -> int | None:
        """Which run's weights the destination holds. None before the first, or if `incomplete`."""
        return None if self._is_incomplete else self._version

    @property
    def incomplete(self) -> bool:
        """Whether the destination may hold a mix of versions. A run that succeeds ends that."""
        return self._is_incomplete

    @property
    def unused(self) -> tuple[str, ...]:
        """The source's names that the destination has no place for."""
        return self._unused

    def run(self, source: Tensors, destination: Tensors, *, version: int | None = None) -> Report:
        """Fill the destination in place. Every rank makes the call.

        Any rank may give the `version`; by default it is one more than the last run's. Raises
        `LayoutError` before anything has moved, else `ReshardError`. The source is never altered.
        """
        home, signals = self._home(), HeldSignals()
        try:
            with home.abort_unless_agreed():
                deliver = partial(self._deliver, source, destination, version)
                delivery = self._together(home, deliver, True)
                if delivery.spare is not None:
                    signals.hold()
                    self._switch(home, delivery.call, delivery.spare)
                self._version, self._is_incomplete = delivery.version, False
        finally:
            signals.release()
        return delivery.report

    def ready(self) -> bool:
        """Whether `run` would find the other job there. Every rank of this job makes the call.

        A trainer is ready unless it has lost its server and no other has come. A server is ready
        once the trainer has begun a run. Within one job, it is always true.
        """
        home = self._home()
        with home.abort_unless_agreed():
            return self._other_job is None or self._other_job.is_ready(home)

    def close(self) -> None:
        """Free the memory for deltas, and the address. Not collective."""
        self._is_closed, self._route = True, None
        if self._other_job is not None:
            self._other_job.close()

    def _home(self) -> Coordinator:
        if self._is_closed:
            raise ReshardError("This WeightSync is closed. Make a new one.")
        return coordinator_of(self._group)

    def _together(self, home: Coordinator, action: Callable[[Coordinator], T], is_run: bool) -> T:
        """Call `action` with the coordinator of the source's and the destination's ranks."""
        if self._other_job is None:
            return action(home)
        try:
            return self._other_job.together(home, action, is_run)
        except BaseException:
            self._route = None  # The next meeting may be with other ranks.
            raise

    def _start(
        self,
        source: Tensors,
        destination: Tensors,
        version: Any,
        is_run: bool,
        everyone: Coordinator,
    ) -> tuple[_Call, list[_Ballot]]:
        """Inspect the tensors, and plan unless every rank has a plan that fits them."""

        def offer() -> tuple[_Call, _Ballot]:
            if version is not None and not is_count(version, 0):
                raise LayoutError(f"version must be an int, 0 or more, not {version!r}.")
            call, route = self._inspect(everyone, source, destination), self._route
            fits = route is not None and route.layout == Layout.of(call)
            return call, _Ballot(
                accelerator=call.accelerator,
                is_run=is_run,
                route=route.name if route else None,
                fits=fits,
                is_as_left=route is not None and fits and route.is_as_left(call.destination),
                version=version,
                last_version=self._last_version,
            )

        call, answers = everyone.poll("starting a weight sync", offer)
        ballots = [_Ballot(*answer) for answer in answers]
        if len({each.route for each in ballots} - {None}) > 1:
            routes = dict(zip(everyone.global_ranks, (b.route for b in ballots), strict=True))
            raise LayoutError(
                f"Ranks are running different WeightSync objects:{by_rank(routes)}\nRun the same."
            )
        accelerator = next(filter(None, (each.accelerator for each in ballots)), None)
        call, route = call._replace(accelerator=accelerator), self._route
        if not (route and all(b.fits for b in ballots) and route.accelerator == accelerator):
            self._route = route = None  # Its memory goes first.
            self._route = Route(everyone, call, self._wishes, self._place)
            self._unused = self._route.map.unused
            ballots = [each._replace(is_as_left=False) for each in ballots]
        return call, ballots

    def _inspect(self, everyone: Coordinator, source: Tensors, destination: Tensors) -> _Call:
        call = _inspect(everyone, source, destination, False)
        if call.destination.may_be_source:
            raise LayoutError(
                "The source and the destination have a tensor in common, and the source is never "
                "written. Leave it out of the destination."
            )
        if self._other_job is not None and not self._has_source and source:
            raise LayoutError("With an address, the server's job passes {} as its source.")
        if changed := set(self._names) ^ set(call.destination.manifest.names):
            raise LayoutError(
                f"The destination differs from the first one in {some(map(repr, sorted(changed)))}"
                ". Pass the same names at every run, or make another WeightSync."
            )
        return call

    def _deliver(
        self, source: Tensors, destination: Tensors, version: Any, everyone: Coordinator
    ) -> _Delivery:
        call, ballots = self._start(source, destination, version, True, everyone)
        # The other job has just started, and was only making its WeightSync.
        while not all(each.is_run for each in ballots):
            call, ballots = self._start(source, destination, version, True, everyone)
        route = self._route
        assert route is not None
        self._last_version = version = _version_of(everyone, ballots)
        target, spare = call, None
        with torch.inference_mode():
            if route.options.atomic:
                spare = everyone.vote("copying the destination", lambda: _copy_of(call.destination))
                target = call._replace(destination=spare, written=[])
            else:
                self._is_incomplete = True
            report = route.move(everyone, target, not all(each.is_as_left for each in ballots))
        return _Delivery(report, version, call, spare)

    def _switch(self, home: Coordinator, call: _Call, spare: LocalTensors) -> None:
        """Copy the new weights into the destination on all of this job's ranks, or on none."""
        with home.abort_on_error():
            decision = home.new_decision()
            try:
                home.decide(decision)
            except Exception:
                if not decision.settle():
                    raise
        self._is_incomplete = True
        torch.autograd.graph.increment_version(call.written)
        with torch.inference_mode():
            for old, new in zip(call.destination.parts, spare.parts, strict=True):
                old.copy_(new)
        for device in spare.devices - {torch.device("cpu")}:
            torch.accelerator.synchronize(device)  # The server may read on any stream.


def _check_meeting(address: Any, timeout: Any) -> None:
    if address is not None:
        Address(address)
    elif timeout is not None:
        raise LayoutError("timeout is for two jobs, so it needs an address. One job has group's.")
    if timeout is not None and not (isinstance(timeout, timedelta) and timeout > timedelta(0)):
        raise LayoutError(f"timeout must be a positive datetime.timedelta, not {timeout!r}.")


def _is_trainer(home: Coordinator, answers: list[Any]) -> bool:
    """From each rank's address, and whether it has a source and a destination."""
    addresses, sources, destinations = zip(*answers, strict=True)
    if len(set(addresses)) > 1:
        given = by_rank(dict(zip(home.global_ranks, addresses, strict=True)))
        raise LayoutError(f"Ranks disagree on address:{given}\nPass the same on every rank.")
    if addresses[0] is not None and any(sources) == any(destinations):
        raise LayoutError(
            "With an address, the trainer's job passes only a source and the server's only a "
            "destination. Pass {} for the other side."
        )
    return any(sources)


def _version_of(everyone: Coordinator, ballots: list[_Ballot]) -> int:
    pairs = zip(everyone.global_ranks, ballots, strict=True)
    given = {rank: each.version for rank, each in pairs if each.version is not None}
    if len(set(given.values())) > 1:
        raise LayoutError(f"Ranks disagree on version:{by_rank(given)}\nPass the same, or none.")
    return next(iter(given.values()), max(each.last_version for each in ballots) + 1)


def _copy_of(tensors: LocalTensors) -> LocalTensors:
    """Tied names stay tied."""
    first = {name: names[0] for names in ties_of(tensors) for name in names}
    copies: dict[str, list[torch.Tensor]] = {}
    for name, parts in tensors.locals.items():
        copies[name] = copies.get(first.get(name, name)) or [part.clone() for part in parts]
    return LocalTensors(tensors.manifest, copies)
