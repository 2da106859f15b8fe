"""What a group communicates through."""

from __future__ import annotations

from typing import Any, NamedTuple

from mfsdp_comm import Axis, Backend

from .._device.custom_comm import CustomAxis, CustomReplicas
from .._device.mesh import DataParallel
from .._device.slots import SlotPool
from .._device.streams import Streams
from .._device.timing import Waits
from .settings import Settings


class Routes(NamedTuple):
    """The axes that a group's collectives travel on."""

    gather: tuple[Axis, ...]
    reduce: tuple[Axis, ...]
    # The ranks that share out the weights after forward, if they are fewer than all.
    post_forward: Axis | None


class GroupContext(NamedTuple):
    """All that a group gets when its model is set up."""

    label: str  # names the group in errors, and ranks compare it
    routes: Routes
    pool: SlotPool
    streams: Streams
    waits: Waits


def routes_for(mesh: DataParallel, settings: Settings) -> Routes:
    """Collective, since it may open further backends."""
    main, *others = mesh.axes
    reducing = mesh.second_backend() if settings.separate_reductions else main
    post_forward = main if mesh.depth == 2 else None
    size = (settings.within_node and settings.node_ranks(mesh)) or settings.post_forward_size
    if size is not None and size < main.world_size:
        post_forward = mesh.subgroup(size)
    reduce = [_customized(reducing, settings.custom_reduce), *others]
    if settings.custom_all_reduce is not None and mesh.depth < len(reduce):
        reduce[-1] = CustomReplicas(mesh.axes[-1], settings.custom_all_reduce)
    return Routes(
        (_customized(main, settings.custom_gather), *others),
        tuple(reduce),
        post_forward and _customized(post_forward, settings.custom_gather),
    )


def _customized(backend: Backend, comm: Any) -> Axis:
    return backend if comm is None else CustomAxis(backend, comm)
