"""Draws which rank holds what: a bar per tensor, along an axis of ranks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

from .._integers import ceil_div
from .._lane import Lane, rank_at
from .._layout import GlobalLayout
from .text import printable

_TEXT_COLUMNS, _TEXT_BARS, _TEXT_LABEL = 48, 24, 36
_SVG_BARS = 200
_PLOT_WIDTH, _ROW_HEIGHT, _CHAR_WIDTH, _MARGIN, _NOTE_WIDTH = 512, 20, 7.3, 12, 150
_LANE_COLOURS = ("#2f6fb0", "#2e8b6b", "#8a5cb8")
_PADDING_COLOUR = "#d9772b"

Span = tuple[float, float]


class Bar(NamedTuple):
    """One row of a chart. Spans are in ranks: 2.5 is halfway through rank 2's shard."""

    label: str
    spans: Sequence[Span]
    note: str
    lane: int
    is_padding: bool = False


def draw_text(unit: str, layout: GlobalLayout) -> list[str]:
    bars = [bar for lane in _bars(unit, layout, _TEXT_BARS) for bar in lane]
    labels = [_shorten(bar.label, _TEXT_LABEL) for bar in bars]
    width, ranks = max(map(len, labels), default=0), layout.world_size
    # Whole columns for each rank, where there is room.
    columns = _TEXT_COLUMNS // ranks * ranks or _TEXT_COLUMNS
    axis = "rank 0" + f"rank {ranks - 1}".rjust(columns - len("rank 0"))
    lines = [_title(unit, layout), f"  {'':{width}}  {axis}"]
    for label, bar in zip(labels, bars, strict=True):
        cells = [" "] * columns
        for start, stop in bar.spans:
            first = min(int(start * columns / ranks), columns - 1)
            for column in range(first, max(first + 1, round(stop * columns / ranks))):
                cells[column] = "." if bar.is_padding else "#"
        lines.append(f"  {label:{width}} |{''.join(cells)}| {bar.note}")
    return lines


def draw_svg(layouts: Mapping[str, GlobalLayout]) -> str:
    charts = {unit: _bars(unit, layout, _SVG_BARS) for unit, layout in layouts.items()}
    labels = [bar.label for chart in charts.values() for lane in chart for bar in lane]
    left = round(2 * _MARGIN + _CHAR_WIDTH * max(map(len, labels), default=0))
    parts, y = [], _MARGIN
    for unit, layout in layouts.items():
        y += _ROW_HEIGHT
        parts.append(_text(_MARGIN, y - 6, _title(unit, layout), 'font-weight="bold"'))
        for lane in charts[unit]:
            y += _ROW_HEIGHT
            parts += _svg_ranks(left, y, len(lane) * _ROW_HEIGHT, layout.world_size)
            for bar in lane:
                parts += _svg_bar(left, y, bar, layout.world_size)
                y += _ROW_HEIGHT
        y += _MARGIN
    width = left + _PLOT_WIDTH + _NOTE_WIDTH
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{y}" '
        f'viewBox="0 0 {width} {y}" font-family="monospace" font-size="12">'
    )
    return "\n".join([opening, _rect(0, 0, width, y, "#ffffff"), *parts, "</svg>", ""])


def _title(unit: str, layout: GlobalLayout) -> str:
    bound = "" if all(lane.is_even for lane in layout.lanes) else "up to "
    return f"{printable(unit)}: {bound}{layout.shard_numel:,} elements per rank"


def _bars(unit: str, layout: GlobalLayout, limit: int) -> list[list[Bar]]:
    """Each lane's bars. Past `limit` tensors, the smallest share one."""
    charts = []
    for index, lane in enumerate(layout.lanes):
        tensors = sorted(
            (offset, offset + numel, name)
            for name in layout.names
            for number, offset in [layout.locate(name)]
            if number == index and (numel := math.prod(layout.shape(name)))
        )
        by_size = sorted(tensors, key=lambda tensor: tensor[0] - tensor[1])
        bars = []
        for start, stop, name in sorted(by_size[:limit]):
            first, last = rank_at(lane, start), rank_at(lane, stop - 1)
            note = f"rank {first}" if first == last else f"ranks {first}-{last}"
            label = printable(name.removeprefix(f"{unit}."))
            bars.append(Bar(label, [_span(lane, start, stop)], note, index))
        if rest := [_span(lane, start, stop) for start, stop, _ in by_size[limit:]]:
            bars.append(Bar(f"({len(rest)} more)", rest, "", index))
        charts.append([*bars, _padding_bar(index, lane, tensors)])
    return charts


def _padding_bar(index: int, lane: Lane, tensors: Sequence[tuple[int, int, str]]) -> Bar:
    starts = [0, *(stop for _, stop, _ in tensors)]
    stops = [*(start for start, _, _ in tensors), lane.numel]
    gaps = [(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]
    note = f"{sum(stop - start for start, stop in gaps):,} elements"
    return Bar(f"(padding of lane {index})", [_span(lane, *gap) for gap in gaps], note, index, True)


def _span(lane: Lane, start: int, stop: int) -> Span:
    def position(rank: int, element: int) -> float:
        low, high = lane.boundary(rank), lane.boundary(rank + 1)
        return rank + (element - low) / (high - low)

    return position(rank_at(lane, start), start), position(rank_at(lane, stop - 1), stop)


def _shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else "..." + text[3 - limit :]


def _svg_ranks(left: int, top: int, height: int, ranks: int) -> Iterator[str]:
    """Shaded bands of one rank or more, each headed by the number of its first."""
    stride = 1 << (ceil_div(ranks, 16 if ranks <= 1000 else 8) - 1).bit_length()
    yield _text(left - 8, top - 5, "rank", 'text-anchor="end" fill="#666666"')
    for band, rank in enumerate(range(0, ranks, stride)):
        x, width = (
            left + _PLOT_WIDTH * rank / ranks,
            _PLOT_WIDTH * min(stride, ranks - rank) / ranks,
        )
        yield _rect(x, top, width, height, "#f7f8fa" if band % 2 else "#e9ecf0")
        yield _text(x + 2, top - 5, str(rank), 'fill="#666666"')


def _svg_bar(left: int, top: int, bar: Bar, ranks: int) -> Iterator[str]:
    colour = _PADDING_COLOUR if bar.is_padding else _LANE_COLOURS[bar.lane % len(_LANE_COLOURS)]
    scale = _PLOT_WIDTH / ranks
    yield _text(left - 8, top + 14, bar.label, 'text-anchor="end"')
    for start, stop in bar.spans:
        yield _rect(left + start * scale, top + 3, max((stop - start) * scale, 1), 14, colour)
    yield _text(left + _PLOT_WIDTH + 8, top + 14, bar.note, 'fill="#666666"')


def _rect(x: float, y: int, width: float, height: int, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _text(x: float, y: int, text: str, attributes: str) -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(text)}</text>'
