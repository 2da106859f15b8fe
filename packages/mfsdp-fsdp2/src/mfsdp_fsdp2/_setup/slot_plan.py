"""The slots that a model needs for a steady step."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from mfsdp_comm import Backend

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
        reduced = [group.gradient for group in groups if group.gradient]
        shards.append([each.shard_nbytes for each in reduced if each.shard_nbytes])
    # One set for each level of nesting, and one to prefetch into.
    sets = min(depth + 1, len(resharded))
    # A unit's second stage overlaps the next unit's first.
    for_gradients = _covering(reducing) + _covering(shards) * 2 if trains else []
    return kept + _covering(resharded) * sets + for_gradients


def _nesting_depth(unit: Unit) -> int:
    parent = unit.parent
    return int(unit.reshards_after_forward and bool(unit.groups)) + (
        _nesting_depth(parent) if parent else 0
    )


def _covering(needs: Iterable[list[int]]) -> list[int]:
    """The smallest set of slots that can serve each of the needs in turn."""
    ranked = (sorted(sizes, reverse=True) for sizes in needs)
    return [max(sizes) for sizes in itertools.zip_longest(*ranked, fillvalue=0)]
