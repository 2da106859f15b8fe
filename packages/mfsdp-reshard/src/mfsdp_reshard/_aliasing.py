"""Makes sure that writing the destination cannot alter the source."""

from collections.abc import Iterator
from types import SimpleNamespace

import numpy as np
import torch
from numpy.typing import NDArray

from ._errors import LayoutError
from ._local_tensors import LocalTensors


def refuse_aliases(source: LocalTensors, destination: LocalTensors) -> bool:
    """Allows a destination box to be the very same as its source box; returns whether one is."""
    written = list(_written(source, destination))
    for name, tensor in written:
        if not tensor.is_contiguous() and _repeats_elements(tensor):
            raise LayoutError(f"{name!r} in the destination is an expanded view. Clone it.")
    read = [(name, tensor) for name, tensors in source.locals.items() for tensor in tensors]
    if read and written:
        _refuse_overlap(read, written)
    return len(written) < sum(map(len, destination.locals.values()))


def _refuse_overlap(
    read: list[tuple[str, torch.Tensor]], written: list[tuple[str, torch.Tensor]]
) -> None:
    read_start, read_stop = _spans(read)
    write_start, write_stop = _spans(written)
    order = read_start.argsort()
    reach = np.maximum.accumulate(read_stop[order])
    before = np.searchsorted(read_start[order], write_stop)
    for suspect in np.flatnonzero((before > 0) & (reach[before - 1] > write_start)):
        name, tensor = written[suspect]
        touching = (read_start < write_stop[suspect]) & (read_stop > write_start[suspect])
        for other, held in (read[index] for index in np.flatnonzero(touching)):
            if held.device == tensor.device:
                raise LayoutError(
                    f"{name!r} in the destination shares memory with {other!r} in the source, "
                    "which a transfer never alters. Give the destination memory of its own."
                )


def same_view(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.data_ptr() == right.data_ptr() and _view_of(left) == _view_of(right)


def share_memory(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Exact, so strided views that only interleave do not."""
    return left.device == right.device and np.shares_memory(_addresses(left), _addresses(right))


def _addresses(tensor: torch.Tensor) -> NDArray[np.void]:
    """An array at the tensor's addresses, which may be a device's. It must never be read."""
    interface = {
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _view_of(tensor: torch.Tensor) -> tuple[object, ...]:
    flags = (tensor.is_conj(), tensor.is_neg())
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride(), flags


def _written(source: LocalTensors, destination: LocalTensors) -> Iterator[tuple[str, torch.Tensor]]:
    positions = {name: position for position, name in enumerate(source.manifest.names)}
    for position, (name, tensors) in enumerate(destination.locals.items()):
        for number, tensor in enumerate(tensors):
            for held_number, held in enumerate(source.locals.get(name, ())):
                if same_view(held, tensor):
                    old, new = source.meta(positions[name]), destination.meta(position)
                    if old and new and old.boxes[held_number] == new.boxes[number]:
                        break
            else:
                yield name, tensor


def _repeats_elements(tensor: torch.Tensor) -> bool:
    return any(n > 1 and step == 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _spans(
    tensors: list[tuple[str, torch.Tensor]],
) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    start = np.array([tensor.data_ptr() for _, tensor in tensors], np.uint64)
    return start, start + np.array([span_bytes(tensor) for _, tensor in tensors], np.uint64)


def span_bytes(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()
