"""What ranks agree on in a step: each is one OR of a bit mask, between their hosts."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TypeVar

from .._device.mesh import DataParallel
from .._device.timing import Waits, traced
from .._state.gradient import Gradient
from .._state.group import Group, gradients_of
from .._state.unsharded_weight import UnshardedWeight

_Item = TypeVar("_Item")


def by_mesh(groups: Iterable[Group]) -> dict[DataParallel, list[Group]]:
    by_axes: dict[object, list[Group]] = {}
    for group in groups:
        by_axes.setdefault(group.mesh.axes, []).append(group)
    return {members[0].mesh: members for members in by_axes.values()}


def stale_weights(
    groups: Iterable[Group], vote: bool, tag: str, waits: Waits
) -> set[UnshardedWeight]:
    """The gathered copies that are out of date. A rank can edit its rows alone, so ranks vote."""
    stale: set[UnshardedWeight] = set()
    holders = (each for each in groups if each.unsharded and each.unsharded.holds_copy)
    for mesh, members in by_mesh(holders).items():
        weights = [each.unsharded for each in members if each.unsharded]
        mask = _mask(weight.is_stale() for weight in weights)
        if vote:
            mask = _union(mesh, mask, tag, 0, waits) or 0
        stale.update(_chosen(weights, mask))
    return stale


def share_exposure(groups: Iterable[Group], tag: str) -> None:
    """Before evaluations, which take no vote: ranks must find the same weights stale."""
    for mesh, members in by_mesh(groups).items():
        mask = _mask(each.main.is_exposed for each in members)
        for group in _chosen(members, mesh.control.union(mask, tag) or 0):
            group.main.mark_exposed()


def used_parameters(mesh: DataParallel, groups: list[Group], tag: str, waits: Waits) -> list[int]:
    """For each group that trains, a bit for each parameter that got a gradient on any rank.

    It also compares the groups' settings, and tells each gradient if any rank has more to reduce,
    or hooks that wait for it. A rank may have skipped a unit in a backward that needed no
    collective, so all take the highest count of addends, which chooses the next collective.
    """
    gradients = gradients_of(groups)
    mine = 0
    # Each gradient has four bits of flags, and above them a bit for each parameter.
    for each in reversed(gradients):
        flags = _mask([each.holds_unreduced, each.has_hooks, each.addends > 0, each.addends > 1])
        mine = (mine << len(each.parameters) | each.used) << 4 | flags
    # Hashes of integers and floats, unlike those of strings, are equal in all processes.
    digest = hash(tuple(group.fingerprint() for group in groups))
    mask = _union(mesh, mine, tag, digest, waits)
    if mask is None:
        description = [line for group in groups for line in group.describe()]
        cure = "Make the same calls on every rank."
        mesh.control.agree(description, tag, cure, RuntimeError)
        raise RuntimeError(f"Ranks disagree on the settings of their gradients. {cure}")
    used = []
    for each in gradients:
        if mask & 1:
            each.mark_unreduced()
        each.set_awaited(bool(mask & 2))
        each.set_addends((mask & 0b1100).bit_count())
        used.append(mask >> 4 & (1 << len(each.parameters)) - 1)
        mask >>= 4 + len(each.parameters)
    return used


def share_hooks(groups: Iterable[Group], tag: str) -> None:
    """Before the first backward. From then on, `used_parameters` keeps it current."""
    for mesh, members in by_mesh(groups).items():
        gradients = gradients_of(members)
        mask = mesh.control.union(_mask(each.has_hooks for each in gradients), tag) or 0
        for gradient in _chosen(gradients, mask):
            gradient.set_awaited(True)


def is_final(gradient: Gradient, may_get_more: bool) -> bool:
    """Whether no rank can add to `gradient` in this backward."""
    is_open = may_get_more or not gradient.has_all
    return not _union(gradient.mesh, is_open, f"hooks on {gradient.tag}", 0, gradient.waits)


def _union(mesh: DataParallel, mask: int, tag: str, digest: int, waits: Waits) -> int | None:
    union = functools.partial(mesh.control.union, mask, tag, digest)
    total: int | None = traced("wait for", tag, waits.time, union)
    return total


def _mask(flags: Iterable[bool]) -> int:
    return sum(flag << index for index, flag in enumerate(flags))


def _chosen(items: list[_Item], mask: int) -> list[_Item]:
    return [item for index, item in enumerate(items) if mask >> index & 1]
