"""Rectangular parts of tensors, in elements."""

import itertools
from collections.abc import Iterator

Box = tuple[tuple[int, int], ...]
"""Start and stop in each dimension. A scalar's box is `()`."""


def whole(shape: tuple[int, ...]) -> Box:
    return tuple((0, size) for size in shape)


def extents(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def volume(box: Box) -> int:
    elements = 1
    for start, stop in box:
        elements *= stop - start
    return elements


def contains(outer: Box, inner: Box) -> bool:
    return all(a <= c and d <= b for (a, b), (c, d) in zip(outer, inner, strict=True))


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def chunk(size: int, chunks: int, index: int) -> tuple[int, int]:
    """The range that `torch.chunk` gives to `index`, which may be empty."""
    step = ceil_div(size, chunks)
    return min(size, step * index), min(size, step * (index + 1))


def cut(box: Box, limit: int) -> Iterator[Box]:
    """Boxes of at most `limit` elements that tile `box`, cutting the outermost dimensions."""
    dim = next(d for d in range(len(box)) if volume(box[d + 1 :]) <= limit)
    start, stop = box[dim]
    step = limit // volume(box[dim + 1 :])
    for outer in itertools.product(*(range(*bounds) for bounds in box[:dim])):
        prefix = tuple((index, index + 1) for index in outer)
        for at in range(start, stop, step):
            yield (*prefix, (at, min(at + step, stop)), *box[dim + 1 :])


def spell(box: Box) -> str:
    return "[" + ", ".join(f"{start}:{stop}" for start, stop in box) + "]"
