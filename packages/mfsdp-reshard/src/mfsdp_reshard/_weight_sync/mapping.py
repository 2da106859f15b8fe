"""One rank's tensors, seen through the map. See Note [Links]."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from .._errors import LayoutError
from .._local_tensors import LocalTensors, dtype_name
from .._planner.manifest import Manifest
from .links import Filling, Linker, UncoveredError
from .options import FORMATS, Options
from .quantizer import Quantizer
from .survey import Entry, metas_of, refuse_overlaps, ties_of
from .views import Views, manifest_of


class TensorMap:
    """Making one raises `LayoutError` if the map does not fit. It holds no tensors.

    `tied` gives the source's tied names one name, and `place` is this rank's tensor-parallel rank.
    """

    def __init__(
        self,
        options: Options,
        source: Mapping[str, Entry],
        destination: Mapping[str, Entry],
        own: tuple[LocalTensors, LocalTensors],
        tied: Mapping[str, str],
        place: int,
    ) -> None:
        quantizer = Quantizer(FORMATS[options.quantize], destination) if options.quantize else None
        self.quantizer = quantizer
        scales = quantizer.scales_of if quantizer else {}
        scale_names = set(scales.values())
        weights = {name: entry for name, entry in destination.items() if name not in scale_names}
        fillings, skipped = _fill(Linker(options, source, weights, place), weights, own[1], tied)
        filled = fillings.keys() - skipped
        refuse_overlaps(own[1], filled | {scales[name] for name in filled & scales.keys()})

        self.source, self.destination = (Views(metas_of(side.manifest)) for side in own)
        self._paddings: dict[str, int] = {}
        for name, filling in fillings.items():
            for link in filling.links:
                self.source.add(link.name, link.shape, link.source)
                self.destination.add(link.name, link.shape, link.destination, skip=name in skipped)
                if quantizer and name in scales:
                    extra = quantizer.add(link, source[link.source.tensor], self.source.metas)
                    self.destination.add(extra.name, extra.shape, extra.destination)
                elif options.deltas and (meta := self.source.metas[link.name]):
                    # A delta changes the destination's own bits, so those are what travel.
                    dtype = dtype_name(destination[name].dtype)
                    self.source.metas[link.name] = meta._replace(dtype=dtype)
            if (first := filling.padding_from) is not None:
                self._paddings[name] = first
                if quantizer and name in scales:
                    rows = (first, *destination[name].shape[1:])
                    self._paddings[scales[name]] = quantizer.in_blocks(rows)[0]
        used = {link.source.tensor for each in fillings.values() for link in each.links}
        used = {tied.get(name, name) for name in used}
        self.unused = tuple(name for name in source if tied.get(name, name) not in used)

    def manifests(self) -> tuple[Manifest, Manifest]:
        return manifest_of(self.source.metas), manifest_of(self.destination.metas)

    def zero_padding(self, destination: LocalTensors) -> None:
        metas = metas_of(destination.manifest)
        for name in self._paddings.keys() & metas.keys():
            for box, part in zip(metas[name].boxes, destination.locals[name], strict=True):
                rows = part[max(self._paddings[name] - box[0][0], 0) :]
                (rows.view(torch.uint8) if rows.itemsize == 1 else rows).zero_()


def _fill(
    linker: Linker, weights: Mapping[str, Entry], own: LocalTensors, tied: Mapping[str, str]
) -> tuple[dict[str, Filling], set[str]]:
    """Each tensor's filling, and the names that this rank fills through a name tied to them."""
    fillings, uncovered = {}, {}
    for name in weights:
        try:
            fillings[name] = linker.fill(name)
        except UncoveredError as error:
            uncovered[name] = str(error)
    skipped: set[str] = set()
    for names in ties_of(own):
        if covered := [name for name in names if name in fillings]:
            skipped |= set(names) - {covered[0]}
        for name in covered[1:]:
            if _content(fillings[name], tied) != _content(fillings[covered[0]], tied):
                raise LayoutError(
                    f"{covered[0]!r} and {name!r} are one tensor in the destination but not in "
                    "the source, so it is covered twice. Leave one of them out, or untie them."
                )
    for name, reason in uncovered.items():
        if own.locals.get(name) and name not in skipped:
            raise LayoutError(reason)
    if not uncovered.keys() - skipped:  # Otherwise another rank may have the better reason.
        linker.require_all_matched()
    return fillings, skipped


def _content(filling: Filling, tied: Mapping[str, str]) -> list[object]:
    return [
        (
            replace(link.source, tensor=tied.get(link.source.tensor, link.source.tensor)),
            replace(link.destination, tensor=""),
        )
        for link in filling.links
    ]
