"""Which axes a group's collectives travel on, given the unit's settings."""

from __future__ import annotations

from typing import Any, NamedTuple

from mfsdp_comm import Axis, Backend

from .custom_comm import CustomAxis, CustomReplicas
from .mesh import DataParallel
from .settings import Settings


class Routes(NamedTuple):
    gather: tuple[Axis, ...]
    reduce: tuple[Axis, ...]
    nearby: Axis | None  # ranks that can restore the whole from coarser shards among themselves


def routes_for(mesh: DataParallel, settings: Settings) -> Routes:
    """Collective, since it may open further backends."""
    main, *others = mesh.axes
    reducing = mesh.second_channel() if settings.separate_reductions else main
    nearby = main if mesh.depth == 2 else None
    if (size := settings.nearby_size) is not None and size < main.world_size:
        nearby = mesh.subgroup(size)
    reduce = [_customized(reducing, settings.custom_reduce), *others]
    if settings.custom_all_reduce is not None and mesh.depth < len(reduce):
        reduce[-1] = CustomReplicas(mesh.axes[-1], settings.custom_all_reduce)
    return Routes(
        (_customized(main, settings.custom_gather), *others),
        tuple(reduce),
        nearby and _customized(nearby, settings.custom_gather),
    )


def _customized(backend: Backend, comm: Any) -> Axis:
    return backend if comm is None else CustomAxis(backend, comm)
