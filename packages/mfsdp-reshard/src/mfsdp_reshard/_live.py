"""`reshard`: moves a live mfsdp model, with its optimizer, to another layout."""

import base64
import hashlib
import itertools
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, SupportsInt, TypeGuard, TypeVar

import torch.distributed as dist
from mfsdp_comm.control import Opening
from mfsdp_layout import Placement
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from ._coordinator import Coordinator
from ._errors import LayoutError, by_rank
from ._progress import Progress
from ._report import Report
from ._transaction import Prepared, all_or_nothing
from ._transfer import DEFAULT_STAGING_BYTES, transfer

if TYPE_CHECKING:
    from mfsdp_fsdp2.relayout import Relayout

T = TypeVar("T")


def reshard(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None,
    mesh: DeviceMesh | None = None,
    placement: Placement | Mapping[str, Placement] | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    staging_bytes: int = DEFAULT_STAGING_BYTES,
    progress: Progress = False,
) -> Report:
    """Move a model sharded by `mfsdp_fsdp2.fully_shard` to another mesh or placement.

    Every rank of `group`, by default the world, calls it between steps, including those outside
    the old or the new mesh. Gradients and the state of `optimizer`, which may be several, go
    along, and the user's objects stay valid. `placement` may be a dictionary by parameter name.
    What is left out stays as it is.

    After an error, every rank raises and the model trains on as before. So it is after a signal
    whose handler raises, except in the last moments: then every rank has the new layout first.
    """
    optimizers: list[Optimizer] = []

    def check() -> "Relayout":
        from mfsdp_fsdp2.relayout import Relayout  # an extra of this package

        optimizers.extend([optimizer] if isinstance(optimizer, Optimizer) else optimizer or [])
        if not all(isinstance(each, Optimizer) for each in optimizers):
            raise ValueError(f"optimizer must be a torch optimizer, or several: {optimizer!r}.")
        return Relayout(model, optimizers, mesh, placement)

    def prepare(coordinator: Coordinator) -> Prepared:
        move = coordinator.vote("checking the request", _refusing(check))
        leader = _agree(coordinator, move)
        _refuse_unequal_steps(coordinator, move, optimizers)
        _reduce_gradients(coordinator, move)
        own = coordinator.vote("reading the state", _refusing(move.finish_step))
        manifest = _share(coordinator, leader, own)
        anyone_joins = _connect(coordinator, move)
        source, destination = coordinator.vote(
            "allocating the new shards",
            _refusing(lambda: move.allocate(manifest, coordinator.rank == leader, anyone_joins)),
        )
        report = transfer(
            source, destination, group=group, staging_bytes=staging_bytes, progress=progress
        )
        return Prepared(report, move.commit, move.roll_back)

    return all_or_nothing(group, prepare)


def _reduce_gradients(coordinator: Coordinator, move: "Relayout") -> None:
    """The old model stays usable only if all ranks do this or none, so none may stop halfway."""
    decision = coordinator.new_decision()
    try:
        coordinator.decide(decision)
        move.reduce_gradients()
    except BaseException as error:
        if decision.settle():
            move.catch_up(error)
        raise


def _connect(coordinator: Coordinator, move: "Relayout") -> bool:
    """Open the new mesh's backends. Returns whether any rank joins."""
    groups = coordinator.vote("finding the new mesh's groups", _refusing(move.process_groups))
    opening = coordinator.watch(lambda: Opening(groups))
    _, numbers = coordinator.poll("numbering channels", lambda: (None, opening.last_number))
    coordinator.vote("making channels", lambda: opening.reserve(max(numbers)))
    _, joining = coordinator.poll(
        "connecting the new mesh",
        _refusing(lambda: (None, coordinator.watch(lambda: opening.run(move.connect)))),
    )
    return any(joining)


def _refusing(action: Callable[[], T]) -> Callable[[], T]:
    def run() -> T:
        try:
            return action()
        except ValueError as error:
            raise LayoutError(str(error)) from error

    return run


def _agree(coordinator: Coordinator, move: "Relayout") -> int:
    """Refuse ranks that ask for different things. Returns the first that holds the model."""
    request = coordinator.vote("describing the request", _refusing(move.facts))
    digest = hashlib.sha256("\n".join(request).encode()).hexdigest()
    _, answers = coordinator.poll(
        "comparing requests", lambda: (None, [digest, move.mesh_ranks(), move.is_member])
    )
    digests, meshes, members = zip(*answers, strict=True)
    if len(set(digests)) > 1:
        _, everyone = coordinator.poll("comparing requests", lambda: (None, request))
        rows = itertools.zip_longest(*everyone, fillvalue="nothing more")
        differing = next(row for row in rows if len(set(row)) > 1)
        statements = by_rank(dict(zip(coordinator.global_ranks, differing, strict=True)))
        raise LayoutError(f"Ranks disagree:{statements}\nMake the same call on all.")
    mesh_of = dict(zip(coordinator.global_ranks, meshes, strict=True))
    for rank, ranks in mesh_of.items():
        if strangers := [other for other in ranks if mesh_of.get(other) != ranks]:
            raise LayoutError(
                f"Rank {rank}'s mesh is {ranks}, but rank {strangers[0]}'s is "
                f"{mesh_of.get(strangers[0], 'outside the group')}. Make the same call on all."
            )
    return members.index(True)


def _refuse_unequal_steps(
    coordinator: Coordinator, move: "Relayout", optimizers: Sequence[Optimizer]
) -> None:
    """A death in mid-step can stop only some ranks. Their shards would mix two steps unnoticed."""

    def count() -> tuple[None, list[int] | None]:
        return None, list(map(_steps_taken, optimizers)) if move.is_member else None

    _, counts = coordinator.poll("comparing the optimizers' steps", count)
    steps = {
        rank: f"{', '.join(map(str, own))} steps"
        for rank, own in zip(coordinator.global_ranks, counts, strict=True)
        if own is not None
    }
    if len(set(steps.values())) > 1:
        raise LayoutError(
            f"The ranks' optimizers have taken different numbers of steps:{by_rank(steps)}\n"
            "Finish the step on the ranks that are behind, or restore a snapshot or a checkpoint."
        )


def _steps_taken(optimizer: Optimizer) -> int:
    """0 for an optimizer that does not count, such as SGD."""
    counts = (state.get("step") for state in optimizer.state.values() if isinstance(state, dict))
    return max((int(each) for each in counts if _is_count(each)), default=0)


def _is_count(value: object) -> TypeGuard[SupportsInt]:
    if type(value) is Tensor:  # Reading a sharded one could communicate.
        return value.numel() == 1
    return isinstance(value, int | float)


def _share(coordinator: Coordinator, leader: int, value: T) -> T:
    """The leader's `value`."""

    def offer() -> tuple[None, Any]:
        return None, base64.b64encode(
            pickle.dumps(value)
        ).decode() if coordinator.rank == leader else None

    shared: T = pickle.loads(
        base64.b64decode(coordinator.poll("describing the state", offer)[1][leader])
    )
    return shared
