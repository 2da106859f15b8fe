"""From the map to links, or to a refusal that names the tensor. See Note [Links]."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .._errors import LayoutError
from .._planner.boxes import Box, whole
from .casts import require_castable
from .options import Options
from .patterns import Match, Patterns
from .survey import Entry

Shape = tuple[int, ...]

_USUALLY_FUSED = re.compile("qkv|query_key_value|c_attn|gate_up|w13", re.IGNORECASE)


class UncoveredError(LayoutError):
    """The source has nothing for a tensor of the destination."""


@dataclass(frozen=True)
class Window:
    """`box` of a link lies in `tensor[index]`, moved by `shift`. `index` picks from a stack."""

    tensor: str
    index: tuple[int, ...]
    box: Box
    shift: tuple[int, ...]


@dataclass(frozen=True)
class Link:
    name: str
    shape: Shape
    source: Window
    destination: Window
    """On this rank."""


@dataclass
class Filling:
    """How one tensor of the destination is filled."""

    links: list[Link] = field(default_factory=list)
    padding_from: int | None = None
    """The first of its rows that lies past the source's last."""


class _Item(NamedTuple):
    """A tensor, one tensor of a stack, or one part of either. `name` is in the source's terms."""

    name: str
    tensor: str
    index: tuple[int, ...]  # type: ignore[assignment]
    shape: Shape
    cut: int | None = None
    """The dimension of which `shape` has only a tensor-parallel slice."""
    first_row: int = 0


class Linker:
    """`place` is this rank's `TensorParallel.rank`."""

    def __init__(
        self,
        options: Options,
        source: Mapping[str, Entry],
        destination: Mapping[str, Entry],
        place: int,
    ) -> None:
        self._slices, self._place = options.slices, place
        self._source, self._destination = source, destination
        self._renamed = Patterns("renamed", options.renamed)
        self._fused = Patterns("fused", options.fused)
        self._stacked = Patterns("stacked", options.stacked)
        self._padded = Patterns("padded", dict.fromkeys(options.padded))
        self._dims = Patterns("TensorParallel's dims", options.dims)
        self._heads = Patterns("TensorParallel's heads", options.heads)
        self._wanted = {name: self._items_of(name, entry) for name, entry in destination.items()}
        self._separate = {item.name: item for items in self._wanted.values() for item in items}
        self._offered: dict[str, list[_Item]] = {}
        self._joined: dict[str, list[tuple[_Item, Match]]] = {}  # The fused ones, by part.
        for tensor, entry in source.items():
            for item in self._unstack(_Item(tensor, tensor, (), entry.shape)):
                self._offered.setdefault(item.name, []).append(item)
                if match := self._fused.find(item.name):
                    for part in self._part_names(match):
                        self._joined.setdefault(part, []).append((item, match))

    def fill(self, tensor: str) -> Filling:
        filling = Filling()
        for item in self._wanted[tensor]:
            match = self._fused.find(item.name)
            is_cut_by_part = item.cut == 0 and self._slices > 1
            if match and (is_cut_by_part or item.name not in self._offered):
                filling.links += self._link_parts(item, match)
                continue
            for part in self._part_names(match) if match else ():
                self._heads.find(part)
                if part in self._offered:
                    self._find(part, tensor)  # Raises, since the source has it fused as well.
            self._link_whole(item, filling)
            self._refuse_cut_across_parts(item, is_fused=match is not None)
        self._require_whole_stack(tensor)
        for link in filling.links:
            require_castable(link.source.tensor, self._source, tensor, self._destination)
        return filling

    def require_all_matched(self) -> None:
        for patterns in (self._fused, self._stacked):
            patterns.require_all_matched("on either side")
        for each in (self._renamed, self._padded, self._dims):
            each.require_all_matched("of the destination")
        self._heads.require_all_matched("that is cut along its rows")

    def _items_of(self, tensor: str, entry: Entry) -> list[_Item]:
        name = self._renamed.rewrite(tensor)
        match = self._dims.find(tensor)
        self._padded.find(tensor)
        # The bias of a module that is cut along its columns is whole.
        is_whole = not match or (self._dims[match] == 1 and len(entry.shape) == 1)
        cut = None if not match or is_whole else self._dims[match]
        if cut is not None and cut >= len(entry.shape):
            raise LayoutError(
                f"TensorParallel's dims cuts dimension {cut} of {tensor!r}, which has shape "
                f"{entry.shape}. Correct the entry."
            )
        if cut is not None and not entry.is_plain:
            raise LayoutError(
                f"{tensor!r} in the destination is sharded already, and TensorParallel's dims "
                "would cut it twice. Pass its local tensor, or remove the entry."
            )
        return list(self._unstack(_Item(name, tensor, (), entry.shape, cut)))

    def _unstack(self, item: _Item) -> Iterator[_Item]:
        if not (match := self._stacked.find(item.name)):
            yield item
            return
        if not item.shape:
            raise LayoutError(f"stacked matches {item.tensor!r}, a scalar. Make the entry longer.")
        count, first = item.shape[0], 0
        if item.cut == 0:  # Each rank has whole experts. The others' lie outside its tensor.
            count, first = count * self._slices, count * self._place
        for number in range(count):
            name = match.replaced(self._stacked[match].replace("*", str(number)))
            cut = item.cut - 1 if item.cut else None
            yield _Item(name, item.tensor, (number - first,), item.shape[1:], cut)

    def _require_whole_stack(self, tensor: str) -> None:
        """A stack that is too short is more likely one rank's share than a wish for a subset."""
        if match := self._stacked.find(self._renamed.rewrite(tensor)):
            count = len(self._wanted[tensor])
            name = match.replaced(self._stacked[match].replace("*", str(count)))
            fused = self._fused.find(name)
            for each in (name, *(self._part_names(fused) if fused else ())):
                if each in self._offered or each in self._joined:
                    raise LayoutError(
                        f"{tensor!r} in the destination stacks {count} tensors, which does not fit "
                        f"the source: it also has {each!r}. If the ranks share the stack, cut "
                        "dimension 0 in TensorParallel's dims."
                    )

    def _refuse_cut_across_parts(self, item: _Item, is_fused: bool) -> None:
        """Cut as one or part by part, a slice has the same shape. So only the name can warn."""
        is_cut_along_rows = self._slices > 1 and item.cut == max(len(item.shape) - 2, 0)
        if is_cut_along_rows and (is_fused or _USUALLY_FUSED.search(f"{item.name} {item.tensor}")):
            raise LayoutError(
                f"{item.tensor!r} seems to be fused on both sides, and nothing tells whether the "
                "destination cuts each part on its own. Give its parts' relative sizes in fused, "
                "such as {'gate_proj': 1, 'up_proj': 1}, or {'whole': 1} to cut it as one. A stack "
                "of experts needs an entry in stacked too."
            )

    def _part_names(self, match: Match) -> list[str]:
        return [match.replaced(part) for part, _ in self._fused[match]]

    def _find(self, name: str, tensor: str) -> _Item:
        """The source's `name`, which `tensor` of the destination needs."""
        separate, joined = self._offered.get(name, []), self._joined.get(name, [])
        holders = [item.tensor for item in (*separate, *(item for item, _ in joined))]
        if not holders:
            lacking = "that name" if name == tensor else repr(name)
            raise UncoveredError(
                f"{tensor!r} in the destination is not covered: the source has nothing under "
                f"{lacking}. Add it to renamed, fused or stacked, or leave it out."
            )
        if len(holders) > 1:
            raise LayoutError(
                f"{tensor!r} in the destination is covered twice, by {holders[0]!r} and "
                f"{holders[1]!r} in the source. Leave one of them out."
            )
        return separate[0] if separate else self._split(*joined[0])[name]

    def _split(self, item: _Item, match: Match) -> dict[str, _Item]:
        """The parts of one of the source's fused tensors."""
        names, rows = self._part_names(match), self._given_rows(item.tensor, match, item.shape)
        if rows is None and all(name in self._separate for name in names):
            parts = [self._separate[name] for name in names]
            rows = [sum(p.shape[:1]) * (self._count(p) if p.cut == 0 else 1) for p in parts]
        if rows is None:
            raise LayoutError(
                f"Nothing tells where the parts of {item.tensor!r} in the source begin. Give "
                f"fused[{match.key!r}] their relative sizes, as a dictionary such as "
                f"{dict.fromkeys((part for part, _ in self._fused[match]), 1)}."
            )
        if (sum(rows),) != item.shape[:1]:
            raise LayoutError(
                f"{item.tensor!r} in the source has shape {item.shape}, which does not fit its "
                f"parts in the destination, of {rows} rows. Check fused[{match.key!r}]."
            )
        starts = itertools.accumulate(rows, initial=0)
        return {
            name: item._replace(name=name, shape=(count, *item.shape[1:]), first_row=start)
            for name, count, start in zip(names, rows, starts, strict=False)
        }

    def _given_rows(self, tensor: str, match: Match, shape: Shape) -> list[int] | None:
        sizes = [size for _, size in self._fused[match]]
        if None in sizes:
            return None
        if not shape or any(shape[0] * size % sum(sizes) for size in sizes):
            raise LayoutError(
                f"{tensor!r} has shape {shape}, whose rows do not fit the relative sizes {sizes} "
                f"in fused[{match.key!r}]. Correct them."
            )
        return [shape[0] * size // sum(sizes) for size in sizes]

    def _count(self, item: _Item, *aliases: str) -> int:
        """How many different slices the ranks hold."""
        if item.cut is None:
            return 1
        match = self._heads.find(item.name, *aliases) if item.cut == 0 else None
        heads = self._heads[match] if match else self._slices
        if max(heads, self._slices) % min(heads, self._slices):
            raise LayoutError(
                f"The {heads} heads of {item.name!r} do not fit {self._slices} tensor-parallel "
                "ranks. One number must divide the other."
            )
        return min(heads, self._slices)

    def _link_whole(self, item: _Item, filling: Filling) -> None:
        origin = self._find(item.name, item.tensor)
        count = self._count(item, item.tensor)
        shape = tuple(n * count if dim == item.cut else n for dim, n in enumerate(item.shape))
        # A slice that could hold every row is more likely a whole tensor than mostly padding.
        may_pad = not item.index and not (
            item.cut == 0 and count > 1 and item.shape[:1] >= origin.shape[:1]
        )
        if may_pad and self._padded.find(item.tensor) and shape[:1] > origin.shape[:1] > ():
            shape = (origin.shape[0], *shape[1:])
            start = self._start(item, count) if item.cut == 0 else 0
            filling.padding_from = max(shape[0] - start, 0)
        if shape != origin.shape:
            raise self._misfit(item, [origin])
        filling.links.append(self._link(origin, item, count))

    def _link_parts(self, item: _Item, match: Match) -> Iterator[Link]:
        origins = [self._find(name, item.tensor) for name in self._part_names(match)]
        row = 0
        for origin in origins:
            count = self._count(item._replace(name=origin.name))
            if not origin.shape or len(origin.shape) != len(item.shape):
                raise self._misfit(item, origins)
            sizes = [divmod(n, count if d == item.cut else 1) for d, n in enumerate(origin.shape)]
            shape = tuple(size for size, _ in sizes)
            if any(rest for _, rest in sizes) or shape[1:] != item.shape[1:]:
                raise self._misfit(item, origins)
            yield self._link(origin, item._replace(shape=shape, first_row=row), count)
            row += shape[0]
        if row != item.shape[0]:
            raise self._misfit(item, origins)
        rows = [origin.shape[0] for origin in origins]
        if self._given_rows(item.tensor, match, (sum(rows),)) not in (None, rows):
            raise LayoutError(
                f"The parts of {item.tensor!r} have {rows} rows, which do not fit the relative "
                f"sizes in fused[{match.key!r}]. Correct them, or give just a list of names."
            )

    def _start(self, item: _Item, count: int) -> int:
        """Where this rank's slice begins in the whole."""
        assert item.cut is not None
        return self._place // (self._slices // count) * item.shape[item.cut]

    def _link(self, origin: _Item, item: _Item, count: int) -> Link:
        window = _window(item, origin.shape)
        if item.cut is not None:
            start, box, shift = self._start(item, count), list(window.box), list(window.shift)
            box[item.cut] = (start, min(start + item.shape[item.cut], origin.shape[item.cut]))
            shift[item.cut] -= start
            window = replace(window, box=tuple(box), shift=tuple(shift))
        name = item.tensor if origin.name == item.tensor else f"{item.tensor} ({origin.name})"
        return Link(name, origin.shape, _window(origin, origin.shape), window)

    def _misfit(self, item: _Item, origins: Sequence[_Item]) -> LayoutError:
        each = " for each tensor of the stack" * len(item.index)
        cut = "" if item.cut is None else f" on each of {self._slices} tensor-parallel ranks"
        parts = ", ".join(f"{origin.name!r} of shape {origin.shape}" for origin in origins)
        return LayoutError(
            f"{item.tensor!r} in the destination has shape {item.shape}{each}{cut}, which does "
            f"not fit the source's {parts}. Check fused, padded and tensor_parallel."
        )


def _window(item: _Item, shape: Shape) -> Window:
    shift = (item.first_row, *[0] * len(shape))[: len(shape)]
    return Window(item.tensor, item.index, whole(shape), shift)
