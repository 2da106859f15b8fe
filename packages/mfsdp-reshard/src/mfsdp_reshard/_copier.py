"""A rank's local copies: into messages, out of them, and from its source to its destination."""

from collections.abc import Callable, Sequence

import torch

from . import _compat as compat
from ._aliasing import same_view
from ._local_tensors import LocalTensors
from ._planner.boxes import Box, extents, volume
from ._planner.schedule import LocalBox, LocalCopy, Message, Segment


class Copier:
    """`device` is where messages lie."""

    def __init__(
        self, source: LocalTensors, destination: LocalTensors, device: torch.device
    ) -> None:
        self._source, self._destination, self.device = source, destination, device

    @property
    def blocks_host(self) -> bool:
        """Whether some copies go between devices, and so wait for all earlier work."""
        return bool((self._source.devices | self._destination.devices) - {self.device})

    def in_place(self, message: Message) -> torch.Tensor | None:
        """The message's bytes within a tensor, if they lie there just as they travel."""
        segment = message.segments[0]
        if len(message.segments) > 1 or extents(segment.box)[0] > 1:
            return None
        (view,) = self._views(segment.origin, segment.box)
        as_sent = view.dtype == segment.dtype and not (view.is_conj() or view.is_neg())
        if as_sent and view.device == self.device and view.is_contiguous():
            return view.as_strided([view.numel()], [1]).view(torch.uint8)
        return None

    def pack(self, message: Message, buffer: torch.Tensor) -> None:
        for segment in message.segments:
            staged, views = _staged(segment, buffer), self._views(segment.origin, segment.box)
            is_here = self._side(segment.origin).devices == {buffer.device}
            # With deltas, one segment may be made from several dtypes.
            if is_here and views[0].ndim and all(view.dtype == staged.dtype for view in views):
                torch.cat(views, out=staged.flatten(0, 1))  # Half the time for small tensors.
            else:
                compat.copy_each(staged.unbind(), views)

    def unpack(self, message: Message, buffer: torch.Tensor) -> None:
        for segment in message.segments:
            views = self._views(segment.origin, segment.box)
            self._write(views, _staged(segment, buffer).unbind())

    def keep(self, keeps: list[LocalCopy], advance: Callable[[int], None]) -> None:
        for keep in keeps:
            new, old = self._views(keep.destination, keep.box), self._views(keep.source, keep.box)
            if self._destination.may_be_source:
                pairs = [pair for pair in zip(new, old, strict=True) if not same_view(*pair)]
                new, old = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
            if new:
                self._write(new, old)
            advance(keep.nbytes)

    def _write(self, views: list[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
        if self._destination.has_lazy_parts:  # `copy_each` cannot write those.
            for view, value in zip(views, values, strict=True):
                view.copy_(value)
        else:
            compat.copy_each(views, list(values))

    def _views(self, origin: LocalBox, box: Box) -> list[torch.Tensor]:
        return self._side(origin).views(origin, box)

    def _side(self, origin: LocalBox) -> LocalTensors:
        return self._source if origin.in_source else self._destination


def _staged(segment: Segment, buffer: torch.Tensor) -> torch.Tensor:
    stop = segment.offset + volume(segment.box) * segment.dtype.itemsize
    return buffer[segment.offset : stop].view(segment.dtype).view(extents(segment.box))
