"""A lane: one flat buffer, cut into one contiguous shard per rank."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from ._integers import as_int


@dataclass(frozen=True)
class Lane:
    """A flat buffer of `numel` elements, padding included, that one all-gather fills.

    Rank r's shard is `boundary(r):boundary(r + 1)`.
    """

    world_size: int
    numel: int
    # All world_size + 1 boundaries, or None where the shards are equal.
    _boundaries: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "world_size", as_int(self.world_size, "world_size", 1))
        object.__setattr__(self, "numel", as_int(self.numel, "A lane's numel", 0))
        if self._boundaries is not None:
            object.__setattr__(self, "_boundaries", self._canonical(self._boundaries))
        elif self.numel % self.world_size:
            raise ValueError(
                f"An even lane of {self.numel} elements does not divide among "
                f"{self.world_size} ranks."
            )

    def _canonical(self, given: Sequence[int]) -> tuple[int, ...] | None:
        """Check boundaries, and drop them if they are even so that equal lanes compare equal."""
        boundaries = tuple(as_int(boundary, "A lane's boundary", 0) for boundary in given)
        sizes = {stop - start for start, stop in pairwise(boundaries)}
        if (
            len(boundaries) != self.world_size + 1
            or (boundaries[0], boundaries[-1]) != (0, self.numel)
            or min(sizes) < 0
        ):
            raise ValueError(
                f"A lane on {self.world_size} ranks needs {self.world_size + 1} boundaries "
                f"that rise from 0 to its numel, {self.numel}."
            )
        return boundaries if len(sizes) > 1 else None

    @property
    def is_even(self) -> bool:
        """Whether every rank's shard has the same size."""
        return self._boundaries is None

    def boundary(self, rank: int) -> int:
        """The element at which `rank`'s shard starts; `boundary(world_size)` is `numel`."""
        if not 0 <= rank <= self.world_size:
            raise ValueError(f"A lane has boundaries 0 to {self.world_size}, not {rank}.")
        if self._boundaries is None:
            return self.numel // self.world_size * rank
        return self._boundaries[rank]

    def __repr__(self) -> str:
        return f"Lane(world_size={self.world_size}, numel={self.numel}, is_even={self.is_even})"


def lane_from_boundaries(boundaries: Sequence[int]) -> Lane:
    return Lane(len(boundaries) - 1, boundaries[-1], tuple(boundaries))


def shard_sizes(lane: Lane) -> list[int]:
    if lane._boundaries is None:
        return [lane.boundary(1)] * lane.world_size
    return [stop - start for start, stop in pairwise(lane._boundaries)]


def rank_at(lane: Lane, element: int) -> int:
    """The rank whose shard holds `element`, which must be below `lane.numel`."""
    if lane._boundaries is None:
        return element // (lane.numel // lane.world_size)
    return bisect_right(lane._boundaries, element) - 1
