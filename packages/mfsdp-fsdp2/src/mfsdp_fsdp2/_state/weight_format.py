"""What a gather carries, and how that becomes the tensors that modules compute with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from mfsdp_comm import Axis, DBuffer, QuantizedDBuffer, State
from mfsdp_layout import GlobalLayout

from .._device.slots import aligned
from .._tensor import strides_in
from .main_weight import MainWeight, Stamp
from .parameter import ManagedParameter
from .quantize import Quantize
from .unsharded_parameters import UnshardedParameters


class WeightFormat(Protocol):
    """How a group's weights lie in a slot. Its buffers are `DBuffer`s or `QuantizedDBuffer`s."""

    nbytes: int  # of the slot
    sent_nbytes: int  # the part of it that the gather fills
    cached_nbytes: int  # kept between gathers, outside the slot
    accepts_edits: bool  # whether an edit of an unsharded weight can go back to the main weight
    is_reusable: bool  # whether a slot that was given back can serve again without a gather

    def buffer(self, memory: torch.Tensor, axes: Sequence[Axis]) -> Any:
        """The part of a slot that the gather fills."""

    def copy_in(self, shard: Any, stamp: Stamp) -> None:
        """Put this rank's main weight, whose values `stamp` names, into its part of the buffer."""

    def unpack(self, buffer: Any, memory: torch.Tensor) -> None:
        """After the gather, make what `stand_ins` view readable."""

    def stand_ins(
        self, memory: torch.Tensor, on_gradient: Callable[[torch.Tensor], None]
    ) -> UnshardedParameters:
        """The tensors that modules compute with. They read from `memory`, or a later slot."""

    def free_cache(self) -> None: ...


class PlainFormat:
    """The weights in the compute dtype.

    Most are views of the lanes. One that is cut along a later dimension arrives with that
    dimension first, so it is copied into order, behind the lanes. So is a channels-last one.
    """

    accepts_edits = is_reusable = True
    cached_nbytes = 0

    def __init__(
        self,
        layout: GlobalLayout,
        parameters: Sequence[ManagedParameter],
        main: MainWeight,
        dtype: torch.dtype,
    ) -> None:
        self._layout, self._parameters, self._main = layout, parameters, main
        self._dtype = dtype
        self.sent_nbytes = self._sent_nbytes()
        self.nbytes = aligned(self.sent_nbytes)
        self._copies: dict[ManagedParameter, slice] = {}
        for each in filter(self._needs_copy, parameters):
            stop = self.nbytes + each.piece_shape.numel() * dtype.itemsize
            self._copies[each], self.nbytes = slice(self.nbytes, stop), aligned(stop)

    def buffer(self, memory: torch.Tensor, axes: Sequence[Axis]) -> Any:
        flat = memory[: self.nbytes].view(self._dtype)
        return DBuffer(self._layout, axes, [State.REPLICATED] * len(axes), flat)

    def copy_in(self, shard: Any, stamp: Stamp) -> None:
        self._main.copy_into(shard, stamp)

    def unpack(self, buffer: Any, memory: torch.Tensor) -> None:
        for each in self._copies:
            self._copy(each, memory).copy_(self._arrived(each, buffer))

    def stand_ins(
        self, memory: torch.Tensor, on_gradient: Callable[[torch.Tensor], None]
    ) -> UnshardedParameters:
        return UnshardedParameters(self._parameters, memory, self._pieces, on_gradient)

    def free_cache(self) -> None:
        pass

    def _pieces(self, memory: torch.Tensor) -> list[torch.Tensor]:
        buffer = self.buffer(memory, ())
        return [
            self._copy(each, memory) if each in self._copies else self._arrived(each, buffer)
            for each in self._parameters
        ]

    def _sent_nbytes(self) -> int:
        return DBuffer.numel(self._layout, (), ()) * self._dtype.itemsize

    def _needs_copy(self, parameter: ManagedParameter) -> bool:
        return parameter.dim != 0 or parameter.is_channels_last

    def _arrived(self, parameter: ManagedParameter, buffer: Any) -> torch.Tensor:
        return parameter.whole_piece(buffer)

    def _copy(self, parameter: ManagedParameter, memory: torch.Tensor) -> torch.Tensor:
        flat, shape = memory[self._copies[parameter]].view(self._dtype), parameter.piece_shape
        if parameter.is_channels_last:
            return flat.as_strided(shape, strides_in(shape, parameter.memory_format))
        return flat.view(shape)


class QuantizedFormat(PlainFormat):
    """FP8 values and their scales. Dequantized weights follow them, unless a hook takes both."""

    accepts_edits = False

    def __init__(
        self,
        layout: GlobalLayout,
        parameters: Sequence[ManagedParameter],
        main: MainWeight,
        dtype: torch.dtype,
        quantize: Quantize,
    ) -> None:
        self._format, self._hook = quantize.format, quantize.hook
        self._cached: QuantizedDBuffer | None = None
        self._cached_stamp: Stamp | None = None
        super().__init__(layout, parameters, main, dtype)

    def buffer(self, memory: torch.Tensor, axes: Sequence[Axis]) -> QuantizedDBuffer:
        states = [State.REPLICATED] * len(axes)
        return QuantizedDBuffer.in_storage(self._format, self._layout, axes, states, memory)

    def copy_in(self, shard: QuantizedDBuffer, stamp: Stamp) -> None:
        if self._cached is None:
            self._cached = shard.clone()
            self.cached_nbytes = shard.nbytes
        if self._cached_stamp is None or self._main.has_changed(self._cached_stamp):
            for each in self._parameters:
                self._cached.quantize_(each.key, each.local)
            self._cached_stamp = stamp
        shard.copy_(self._cached)

    def free_cache(self) -> None:
        self._cached, self._cached_stamp, self.cached_nbytes = None, None, 0

    def _sent_nbytes(self) -> int:
        return QuantizedDBuffer.storage_nbytes(self._format, self._layout, (), ())

    def _needs_copy(self, parameter: ManagedParameter) -> bool:
        return self._hook is None

    def _arrived(self, parameter: ManagedParameter, buffer: QuantizedDBuffer) -> torch.Tensor:
        if self._hook is None:
            return buffer.dequantize(parameter.key)
        parts = buffer.values.tensor(parameter.key), buffer.scales.tensor(parameter.key)
        weight = self._hook(*parts, self._dtype)
        form = (getattr(weight, "shape", None), getattr(weight, "dtype", None))
        if type(weight) is torch.Tensor or form != (parameter.piece_shape, self._dtype):
            raise ValueError(
                f"The quantization hook must wrap the values and scales of {parameter.name!r}, "
                f"without copying, in a tensor subclass of shape {tuple(parameter.piece_shape)} "
                f"and dtype {self._dtype}. It returned a {type(weight).__name__} with {form}."
            )
        return weight
