"""The slots that a model needs for a steady step."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from mfsdp_comm import Backend

from .._state.group import gradients_of
from .._state.unit import Unit


def plan_slots(units: list[Unit], backend: Backend, trains: bool) -> list[int]:
    """Sizes in bytes. Anything unforeseen, such as a user's prefetch, grows the pool once."""
    kept: list[int] = []
    resharded: list[list[int]] = []
    reducing: list[list[int]] = []
    shards: list[list[int]] = []
    depth = 0
    for unit in units:
        groups = [group for group in unit.groups if group.mesh.backend is backend]
        weights = [group.unsharded.nbytes if group.unsharded else 0 for group in groups]
        gradients = [group.gradient.nbytes if group.gradient else 0 for group in groups]
        if any(weight.has_own_slot for weight in unit.weights):
            pass  # its weights have slots outside the pool
        elif unit.reshards_after_forward:
            resharded.append(weights)
            depth = max(depth, _nesting_depth(unit))
        else:
            kept += weights
            # Gradients that fit take the slot that the unit's weights have just left.
            if unit.settings.strategy.reshards_after_backward:
                gradients = [g for g, w in zip(gradients, weights, strict=True) if g > w]
        reducing.append([size for size in gradients if size])
        shards.append([each.shard_nbytes for each in gradients_of(groups) if each.shard_nbytes])
    # One set for each level of nesting, and one to prefetch into.
    sets = min(depth + 1, len(resharded))
    # A unit's second stage overlaps the next unit's first.
    for_gradients = _covering(reducing) + _covering(shards) * 2 if trains else []
    return kept + _covering(resharded) * sets + for_gradients


def _nesting_depth(unit: Unit) -> int:
    """How many of `unit` and the units around it take shared slots, all at the same time."""
    outer = 0 if unit.parent is None else _nesting_depth(unit.parent)
    return outer + (unit.reshards_after_forward and bool(unit.groups))


def _covering(needs: Iterable[list[int]]) -> list[int]:
    """The smallest set of slots that can serve each of the needs in turn."""
    ranked = (sorted(sizes, reverse=True) for sizes in needs)
    return [max(sizes) for sizes in itertools.zip_longest(*ranked, fillvalue=0)]
