"""A rank's parts of the links, as the planner and the movers take them. See Note [Links]."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .._local_tensors import LocalTensors
from .._planner.boxes import Box
from .._planner.manifest import Manifest, TensorMetadata
from .links import Window


class View(NamedTuple):
    """`box` of a link is `locals[tensor][number][key]`."""

    box: Box
    tensor: str
    number: int
    key: tuple[Any, ...]


class Views:
    """One side of a plan. It holds no tensors."""

    def __init__(self, metas: Mapping[str, TensorMetadata]) -> None:
        """`metas` are those of the tensors that this rank passed."""
        self._given = metas
        self.metas: dict[str, TensorMetadata | None] = {}
        self._views: dict[str, list[View]] = {}

    def add(self, name: str, shape: tuple[int, ...], window: Window, *, skip: bool = False) -> None:
        """With `skip`, this rank wants none of the link."""
        meta = self._given.get(window.tensor)
        views = self._views[name] = [] if skip or not meta else list(_views(window, meta))
        boxes = tuple(view.box for view in views)
        self.metas[name] = meta._replace(shape=shape, boxes=boxes) if meta else None

    def of(self, tensors: LocalTensors) -> dict[str, list[torch.Tensor]]:
        parts = tensors.locals
        return {
            name: [parts[view.tensor][view.number][view.key] for view in views]
            for name, views in self._views.items()
        }


def manifest_of(metas: Mapping[str, TensorMetadata | None]) -> Manifest:
    names = sorted(metas) if any(metas.values()) else []
    return Manifest.of(names, [metas[name] for name in names])


def clip(window: Window, held: Box) -> Box | None:
    """The part of the link that lies in the box `held` of the window's tensor."""
    stacks, rest = held[: len(window.index)], held[len(window.index) :]
    box = tuple(
        (max(start, first - shift), min(stop, last - shift))
        for (start, stop), (first, last), shift in zip(window.box, rest, window.shift, strict=True)
    )
    is_held = all(a <= at < b for at, (a, b) in zip(window.index, stacks, strict=True))
    return box if is_held and all(start < stop for start, stop in box) else None


def _views(window: Window, meta: TensorMetadata) -> Iterator[View]:
    for number, held in enumerate(meta.boxes):
        if (box := clip(window, held)) is not None:
            index = [at - first for at, (first, _) in zip(window.index, held, strict=False)]
            spans = zip(box, window.shift, held[len(index) :], strict=True)
            slices = [slice(a + shift - at, b + shift - at) for (a, b), shift, (at, _) in spans]
            yield View(box, window.tensor, number, (*index, *slices))
