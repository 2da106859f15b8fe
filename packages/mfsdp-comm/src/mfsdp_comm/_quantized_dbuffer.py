"""Block-quantized tensors under one layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from mfsdp_layout import GlobalLayout

from mfsdp_comm._alignment import round_up
from mfsdp_comm._axis import Axis, start_lanes
from mfsdp_comm._dbuffer import DBuffer, State, Transition
from mfsdp_comm._quantization import VALUE_DTYPE, BlockFormat
from mfsdp_comm._scale_layout import scale_layout


@dataclass(frozen=True)
class QuantizedDBuffer:
    """Values in a layout of matrices, and scales on the ranks that hold their blocks.

    No block is cut, so each rank quantizes its own shard, and gathering gives exactly the bytes
    that quantizing whole tensors would.
    """

    format: BlockFormat
    values: DBuffer
    scales: DBuffer

    @staticmethod
    def storage_nbytes(
        format: BlockFormat, layout: GlobalLayout, axes: Sequence[Axis], states: Sequence[State]
    ) -> int:
        """The bytes that `in_storage` needs on this rank."""
        scales = DBuffer.numel(scale_layout(format, layout), axes, states)
        return _scales_start(layout, axes, states) + scales * format.scale_dtype.itemsize

    @classmethod
    def in_storage(
        cls,
        format: BlockFormat,
        layout: GlobalLayout,
        axes: Sequence[Axis],
        states: Sequence[State],
        storage: torch.Tensor,
    ) -> QuantizedDBuffer:
        """A buffer that views a flat uint8 tensor."""
        if State.PARTIAL in states or storage.dtype is not torch.uint8:
            raise ValueError("A quantized buffer is sharded or replicated, in uint8 storage.")
        stop = cls.storage_nbytes(format, layout, axes, states)
        scales = storage[_scales_start(layout, axes, states) : stop].view(format.scale_dtype)
        return cls(
            format,
            DBuffer(layout, axes, states, storage.view(VALUE_DTYPE)),
            DBuffer(scale_layout(format, layout), axes, states, scales),
        )

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    @property
    def shard(self) -> QuantizedDBuffer:
        return QuantizedDBuffer(self.format, self.values.shard, self.scales.shard)

    def clone(self) -> QuantizedDBuffer:
        return QuantizedDBuffer(self.format, self.values.clone(), self.scales.clone())

    def copy_(self, source: QuantizedDBuffer) -> None:
        if source.format != self.format:
            raise ValueError(f"Cannot copy {source.format} into {self.format}.")
        self.values.copy_(source.values)
        self.scales.copy_(source.scales)

    def quantize_(self, name: str, rows: torch.Tensor) -> None:
        """Store this rank's rows of a tensor."""
        target = self.values.tensor(name)
        if rows.shape != target.shape:
            raise ValueError(
                f"This rank holds {tuple(target.shape)} of {name!r}, not {tuple(rows.shape)}."
            )
        values, scales = self.format.quantize(rows.to(target.device))
        target.copy_(values)
        self.scales.tensor(name).copy_(scales)

    def dequantize(self, name: str) -> torch.Tensor:
        """This rank's rows of a tensor, in float32."""
        return self.format.dequantize(self.values.tensor(name), self.scales.tensor(name))

    def redistribute(
        self, states: Sequence[State], *, tag: str = ""
    ) -> Transition[QuantizedDBuffer]:
        """As `DBuffer.redistribute`."""
        states, values, scales = tuple(states), self.values, self.scales
        values._check_move(states)
        try:
            if states.count(State.SHARDED) >= values._depth:  # Only a gather communicates.
                parts = [part.redistribute(states, tag=tag).wait() for part in (values, scales)]
                return Transition(QuantizedDBuffer(self.format, *parts), [])
            whole = QuantizedDBuffer(self.format, values._enclosing, scales._enclosing)
            transition = whole.all_gather(tag=tag)
            if whole.values.states == states:
                return transition
            return transition.wait().redistribute(states, tag=tag)
        except BaseException as error:
            values._abort_if_interrupted(error)
            raise

    def all_gather(self, *, tag: str = "") -> Transition[QuantizedDBuffer]:
        values = self.values
        values._check_axis(State.REPLICATED, "all_gather")
        lanes = values._collectives + self.scales._collectives
        return Transition(self, start_lanes("all_gather", values.axes[values._depth], lanes, tag))


def _scales_start(layout: GlobalLayout, axes: Sequence[Axis], states: Sequence[State]) -> int:
    return round_up(DBuffer.numel(layout, axes, states))
