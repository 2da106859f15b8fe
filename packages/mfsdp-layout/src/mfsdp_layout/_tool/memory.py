"""Estimates what the engine allocates on one rank, from shapes alone."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._lane import Lane, rank_at, shard_sizes
from .._layout import GlobalLayout
from .._placement import Placement, RowAtomic, TensorAtomic
from .._plan import plan
from .models import ROOT

STRATEGIES = ("zero3", "zero2", "zero1")
# Under zero3, one block computes while the next is gathered.
_SHARED_WEIGHT_SLOTS = 2

Units = Mapping[str, Mapping[str, Sequence[int]]]


@dataclass(frozen=True)
class Setup:
    """How the model is trained. Each `_bytes` is the size of one element."""

    world_size: int
    replicas: int = 1
    spread_optimizer: bool = False
    strategy: str = "zero3"
    master_bytes: int = 4
    compute_bytes: int = 4
    reduce_bytes: int = 4
    optimizer_states: int = 2
    placement: Placement = RowAtomic()  # noqa: RUF009 (it is immutable)
    max_lanes: int | None = None

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            raise ValueError(f"strategy must be one of {STRATEGIES}, not {self.strategy!r}.")
        if self.world_size % self.replicas:
            raise ValueError(
                f"{self.world_size} ranks do not divide into {self.replicas} replicas. "
                "The world size counts the ranks of all replicas."
            )
        if self.spread_optimizer and self.replicas == 1:
            raise ValueError("Spreading the optimizer over replicas needs at least 2 replicas.")

    @property
    def shards(self) -> int:
        return self.world_size // self.replicas

    @property
    def layout_ranks(self) -> int:
        return self.world_size if self.spread_optimizer else self.shards


class Memory(NamedTuple):
    """Bytes on one rank. Activations and the allocator's overhead are not included."""

    weights: int
    gradients: int
    optimizer_state: int
    weight_slots: int
    gradient_slot: int
    unreduced_gradients: int
    cached_weights: int

    @property
    def buffers(self) -> int:
        return self.total - self.weights - self.gradients - self.optimizer_state

    @property
    def total(self) -> int:
        return sum(self)


class Estimate(NamedTuple):
    layouts: dict[str, GlobalLayout]
    per_rank: list[Memory]  # by the layouts' rank


def estimate_memory(units: Units, setup: Setup, root: str = ROOT) -> Estimate:
    """Plan `{unit: {name: shape}}`, in which every unit but `root` is a block."""
    layouts = _plan_units(units, setup)
    full = {unit: sum(lane.numel for lane in layouts[unit].lanes) for unit in layouts}
    weight_slots, gradient_slot = _slots(full, root, setup)
    unreduced = sum(full.values()) * setup.reduce_bytes if setup.strategy == "zero1" else 0
    shards = _shard_numels(layouts, setup.layout_ranks)
    held = _held_numels(layouts, setup.layout_ranks)
    cached = _cached_numels(shards, setup)
    per_rank = [
        Memory(
            weights=shards[rank] * setup.master_bytes,
            gradients=shards[rank] * setup.master_bytes,
            optimizer_state=held[rank] * setup.master_bytes * setup.optimizer_states,
            weight_slots=weight_slots,
            gradient_slot=gradient_slot,
            unreduced_gradients=unreduced,
            cached_weights=cached[rank] * setup.compute_bytes,
        )
        for rank in range(setup.layout_ranks)
    ]
    return Estimate(layouts, per_rank)


def _plan_units(units: Units, setup: Setup) -> dict[str, GlobalLayout]:
    layouts: dict[str, GlobalLayout] = {}
    loads = None
    for unit, shapes in units.items():
        layout = plan(shapes, setup.layout_ranks, setup.placement, setup.max_lanes, loads=loads)
        layouts[unit] = layout
        if isinstance(setup.placement, TensorAtomic):
            added = layout.owner_loads()
            loads = tuple(map(sum, zip(loads, added, strict=True))) if loads else added
    return layouts


def _slots(full: Mapping[str, int], root: str, setup: Setup) -> tuple[int, int]:
    """Bytes of all weight slots, and of the gradient slot, given each unit's full elements."""
    released = [n for unit, n in full.items() if setup.strategy == "zero3" and unit != root]
    own = sum(full.values()) - sum(released)
    shared = min(_SHARED_WEIGHT_SLOTS, len(released)) * max(released, default=0)
    # A unit that stays gathered reduces its gradients in its own slot, if they fit.
    reduced = released if setup.reduce_bytes <= setup.compute_bytes else full.values()
    return (own + shared) * setup.compute_bytes, max(reduced, default=0) * setup.reduce_bytes


def _shard_numels(layouts: Mapping[str, GlobalLayout], ranks: int) -> list[int]:
    lanes = Counter(lane for layout in layouts.values() for lane in layout.lanes)
    numels = [0] * ranks
    for lane, count in lanes.items():
        for rank, size in enumerate(shard_sizes(lane)):
            numels[rank] += count * size
    return numels


def _held_numels(layouts: Mapping[str, GlobalLayout], ranks: int) -> list[int]:
    """Each rank's elements without padding. Blocks that are laid out alike are walked once."""
    spans: Counter[tuple[Lane, int, int]] = Counter()
    for layout in layouts.values():
        for name in layout.names:
            index, offset = layout.locate(name)
            if numel := math.prod(layout.shape(name)):
                spans[layout.lanes[index], offset, offset + numel] += 1
    held = [0] * ranks
    for (lane, start, stop), count in spans.items():
        for rank in range(rank_at(lane, start), rank_at(lane, stop - 1) + 1):
            overlap = min(stop, lane.boundary(rank + 1)) - max(start, lane.boundary(rank))
            held[rank] += count * overlap
    return held


def _cached_numels(shards: Sequence[int], setup: Setup) -> list[int]:
    """With a spread optimizer, a rank also caches the shards of its peers in other replicas."""
    if not setup.spread_optimizer:
        return [0] * len(shards)
    size = setup.replicas
    merged = [sum(shards[first : first + size]) for first in range(0, len(shards), size)]
    return [numel for numel in merged for _ in range(size)]
