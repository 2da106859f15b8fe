"""`reshard`: moves a live mfsdp model, with its optimizer, to another layout."""

import base64
import hashlib
import itertools
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed as dist
from mfsdp_layout import Placement
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from ._coordinator import Coordinator, coordinator_of
from ._errors import LayoutError, by_rank
from ._progress import Progress
from ._report import Report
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

    If it raises, it does so on every rank, and the model trains on as before.
    """
    coordinator = coordinator_of(group)

    def check() -> "Relayout":
        from mfsdp_fsdp2.relayout import Relayout  # an extra of this package

        optimizers = [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer or [])
        if not all(isinstance(each, Optimizer) for each in optimizers):
            raise ValueError(f"optimizer must be a torch optimizer, or several: {optimizer!r}.")
        return Relayout(model, optimizers, mesh, placement)

    with coordinator.abort_on_interrupt():
        move = coordinator.vote("checking the request", _refusing(check))
        leader = _agree(coordinator, move)
        manifest = _share(
            coordinator, leader, coordinator.vote("finishing the step", _refusing(move.finish_step))
        )
        _, joining = coordinator.poll(
            "connecting the new mesh", _refusing(lambda: (None, move.connect()))
        )
        source, destination = coordinator.vote(
            "allocating the new shards",
            _refusing(lambda: move.allocate(manifest, coordinator.rank == leader, any(joining))),
        )
        # It ends in the last vote: past it, nothing can fail.
        report = transfer(
            source, destination, group=group, staging_bytes=staging_bytes, progress=progress
        )
    move.commit()
    coordinator.release()
    return report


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
