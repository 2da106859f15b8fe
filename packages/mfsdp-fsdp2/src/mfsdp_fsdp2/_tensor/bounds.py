"""Where each rank's rows start, in memory that does not grow with the number of ranks."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import overload

from mfsdp_layout import GlobalLayout


@dataclass(frozen=True, repr=False)
class Bounds(Sequence[int]):
    """`ranks + 1` row numbers: some zeros, the `inner` ones, and then `rows` to the end.

    The rank at position i holds `bounds[i]:bounds[i + 1]`. Build one with `of` or `in_layout`,
    which give equal numbers equal fields.
    """

    ranks: int
    rows: int
    zeros: int
    inner: range | tuple[int, ...]  # a range wherever they rise evenly, as in an even lane

    @classmethod
    def of(cls, numbers: Sequence[int]) -> Bounds:
        return cls._read(numbers.__getitem__, len(numbers) - 1, is_even=False)

    @classmethod
    def in_layout(cls, layout: GlobalLayout, name: str) -> Bounds:
        """`layout.row_bounds(name)`, without listing every rank."""

        def bound(rank: int) -> int:
            return layout.rows(name, rank - 1).stop if rank else 0

        lane, _ = layout.locate(name)
        return cls._read(bound, layout.world_size, layout.lanes[lane].is_even)

    @classmethod
    def _read(cls, bound: Callable[[int], int], ranks: int, is_even: bool) -> Bounds:
        rows, positions = bound(ranks), range(ranks + 1)
        zeros = bisect_right(positions, 0, key=bound)
        inside = positions[zeros : bisect_left(positions, rows, zeros, key=bound)]
        first = [bound(position) for position in inside[:2]] or [0]
        step = first[-1] - first[0] or 1
        rising = range(first[0], first[0] + step * len(inside), step)
        if is_even or (listed := tuple(map(bound, inside))) == tuple(rising):
            return cls(ranks, rows, zeros, rising)
        return cls(ranks, rows, zeros, listed)

    def rescaled(self, old_row: int, new_row: int) -> Bounds | None:
        """The same cuts with rows of `new_row` elements, or None if one falls inside a row."""
        is_even = isinstance(self.inner, range)
        if any(each * old_row % new_row for each in self.inner[: 2 if is_even else None]):
            return None
        return self._read(lambda at: self[at] * old_row // new_row, self.ranks, is_even)

    def __len__(self) -> int:
        return self.ranks + 1

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> tuple[int, ...]: ...

    def __getitem__(self, index: int | slice) -> int | tuple[int, ...]:
        found = range(self.ranks + 1)[index]
        return tuple(map(self._at, found)) if isinstance(found, range) else self._at(found)

    def _at(self, position: int) -> int:
        position -= self.zeros
        if position < 0:
            return 0
        return self.inner[position] if position < len(self.inner) else self.rows

    def __repr__(self) -> str:
        return repr(self[:])
