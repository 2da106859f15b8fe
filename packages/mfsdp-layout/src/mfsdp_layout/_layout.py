"""GlobalLayout: where every tensor of a group lies, and so which rank holds which rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from . import _serialize
from ._entry import Entry, check_disjoint, checked_entry
from ._integers import as_int
from ._lane import Lane, rank_at, shard_sizes
from ._owners import Cost, cost_of
from ._placement import Placement, TensorAtomic
from ._select import repack


@dataclass(frozen=True, repr=False)
class GlobalLayout:
    """The position of each tensor of a group in a few flat buffers, its `lanes`.

    Get one from `plan` or `from_json`. It is immutable and counts elements, not bytes, so one
    layout serves weights, gradients and optimizer state. A scalar is one row of one element.
    The rows of a tensor without elements all belong to rank 0.
    """

    world_size: int
    lanes: tuple[Lane, ...]
    _entries: tuple[Entry, ...]

    def __post_init__(self) -> None:
        world_size, lanes = as_int(self.world_size, "world_size", 1), tuple(self.lanes)
        for lane in lanes:
            if lane.world_size != world_size:
                raise ValueError(f"A layout for {world_size} ranks cannot hold {lane}.")
        object.__setattr__(self, "world_size", world_size)
        object.__setattr__(self, "lanes", lanes)
        object.__setattr__(self, "_entries", tuple(checked_entry(e, lanes) for e in self._entries))
        if len(self._by_name) != len(self._entries):
            twice = next(e.name for e in self._entries if self._by_name[e.name] is not e)
            raise ValueError(f"The layout names {twice!r} twice.")
        check_disjoint(self._entries)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The tensors' names, in the order given to `plan`."""
        return tuple(self._by_name)

    @cached_property
    def shard_numel(self) -> int:
        """Elements per rank over all lanes, padding included; the most, if ranks differ."""
        even = sum(lane.boundary(1) for lane in self.lanes if lane.is_even)
        uneven = [shard_sizes(lane) for lane in self.lanes if not lane.is_even]
        return even + max(map(sum, zip(*uneven, strict=True)), default=0)

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of the whole tensor."""
        return self._entry(name).shape

    def placement(self, name: str) -> Placement:
        """The placement that the tensor was planned with."""
        return self._entry(name).placement

    def locate(self, name: str) -> tuple[int, int]:
        """The tensor's lane index, and its element offset in that lane's full buffer."""
        entry = self._entry(name)
        return entry.lane, entry.offset

    def rows(self, name: str, rank: int) -> range:
        """The indices of dimension 0 that `rank` holds, possibly none."""
        entry, rank = self._entry(name), as_int(rank, "rank", 0)
        if rank >= self.world_size:
            raise ValueError(f"rank must be below the world size, {self.world_size}, not {rank}.")
        return range(self._row_bound(entry, rank), self._row_bound(entry, rank + 1))

    def row_bounds(self, name: str) -> tuple[int, ...]:
        """`world_size + 1` row numbers: rank r holds rows `bounds[r]:bounds[r + 1]`."""
        entry = self._entry(name)
        first, last = self._first_and_last_rank(entry)
        cuts = tuple(self._row_bound(entry, rank) for rank in range(first + 1, last + 1))
        return (0,) * (first + 1) + cuts + (entry.row_count,) * (self.world_size - last)

    def owner_loads(self, cost: Cost | None = None) -> tuple[float, ...]:
        """Each rank's total `cost(name, shape)`, elements by default, of `TensorAtomic` tensors.

        Add these up over groups and pass the sum to `plan` as `loads`.
        """
        loads: list[float] = [0] * self.world_size
        for entry in self._entries:
            if isinstance(entry.placement, TensorAtomic):
                owner, _ = self._first_and_last_rank(entry)
                loads[owner] += cost_of(entry.name, entry.shape, cost)
        return tuple(loads)

    def select(self, names: Iterable[str]) -> "GlobalLayout":
        """A closely packed layout of only `names`, in which every row keeps its rank.

        Names keep this layout's order. Lanes are uneven in general, and those left empty are
        dropped. Tensor starts are aligned; a shard that starts inside a tensor may not be.
        An `EvenChunks` tensor keeps its padded lane.
        """
        if isinstance(names, str):
            raise TypeError(f"select takes several names: pass [{names!r}], not {names!r}.")
        wanted = {self._entry(name).name for name in names}
        kept = [entry for entry in self._entries if entry.name in wanted]
        return GlobalLayout(self.world_size, *repack(kept, self.lanes, {}))

    def per_block(self, blocks: Mapping[str, Sequence[int]]) -> "GlobalLayout":
        """A layout with one element for each block of the named tensors, on the block's rank.

        This is where quantization scales go. `blocks` gives each tensor's block shape; the last
        block along a dimension may be short.
        """
        shapes = {self._entry(name).name: tuple(block) for name, block in blocks.items()}
        kept = [entry for entry in self._entries if entry.name in shapes]
        return GlobalLayout(self.world_size, *repack(kept, self.lanes, shapes))

    def to_json(self) -> str:
        """Versioned JSON that `from_json` reads. Equal layouts give equal text."""
        return _serialize.dumps(self.world_size, self.lanes, self._entries)

    @classmethod
    def from_json(cls, text: str | bytes) -> "GlobalLayout":
        """Read what `to_json` wrote. Raises `ValueError` unless it is a valid layout."""
        try:
            return cls(*_serialize.loads(text))
        except (TypeError, ValueError) as error:
            raise ValueError(f"Cannot read the layout: {error}") from None

    @cached_property
    def _by_name(self) -> dict[str, Entry]:
        return {entry.name: entry for entry in self._entries}

    def _entry(self, name: str) -> Entry:
        if name not in self._by_name:
            raise KeyError(f"The layout has no tensor named {name!r}; see its `names`.")
        return self._by_name[name]

    def _first_and_last_rank(self, entry: Entry) -> tuple[int, int]:
        if entry.numel == 0:
            return 0, 0
        lane = self.lanes[entry.lane]
        return rank_at(lane, entry.offset), rank_at(lane, entry.offset + entry.numel - 1)

    def _row_bound(self, entry: Entry, rank: int) -> int:
        numel, rows = entry.numel, entry.row_count
        if numel == 0:
            return rows if rank else 0
        before = self.lanes[entry.lane].boundary(rank) - entry.offset
        return min(max(before, 0), numel) // (numel // rows)

    @cached_property
    def _hash(self) -> int:
        return hash((self.world_size, self.lanes, self._entries))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # Leaves the cached hash behind: strings hash differently in another process.
        return GlobalLayout, (self.world_size, self.lanes, self._entries)

    def __repr__(self) -> str:
        return (
            f"<GlobalLayout world_size={self.world_size} tensors={len(self._entries)} "
            f"lanes={len(self.lanes)} shard_numel={self.shard_numel}>"
        )
