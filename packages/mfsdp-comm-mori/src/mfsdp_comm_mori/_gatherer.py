"""Gathers of any size and alignment through MORI's one workspace, in order on one stream."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mfsdp_comm_mori import _compat as compat
from mfsdp_comm_mori._direct_outputs import DirectOutputs
from mfsdp_comm_mori._drivers import Driver
from mfsdp_comm_mori._sizes import ALIGNMENT, round_up


class Gatherer:
    """Buffers are vectors of bytes, which the caller keeps alive until its event has passed."""

    def __init__(
        self, driver: Driver, ranks: int, shard_capacity: int, device: torch.device
    ) -> None:
        self.shard_capacity = shard_capacity
        self._driver, self._ranks, self._device = driver, ranks, device
        # The workspace and the staging buffers are reused in this stream's order alone.
        self._stream = compat.cuda.Stream(device, priority=-1)
        self.direct_outputs = DirectOutputs()
        self._registered_output: torch.Tensor | None = None
        self._unfinished: tuple[Any, Callable[[], object]] | None = None

    def registers_output(self, shard_bytes: int) -> bool:
        """Whether MORI could write such a gather, in one piece, into memory that it registers."""
        is_whole = shard_bytes % ALIGNMENT == 0 and shard_bytes <= self.shard_capacity
        return is_whole and self._driver.registers_output(shard_bytes)

    def start(
        self, output: torch.Tensor, shard: torch.Tensor, direct: torch.Tensor | None = None
    ) -> Any:
        """Gather after the current stream's work. The event is recorded by `finish`.

        `direct` is memory for MORI to register, which begins with `output`.
        """
        event = compat.cuda.Event()
        caller = compat.cuda.current_stream(self._device)
        rows = output.view(self._ranks, -1)
        with self._on_stream():
            self._finish_piece()  # First, so that the last gather does not wait for the caller.
            self._stream.wait_stream(caller)
            for start in range(0, len(shard), self.shard_capacity):
                self._finish_piece()
                piece = slice(start, start + self.shard_capacity)
                last = piece.stop >= len(shard)
                copy_out = self._start_piece(rows[:, piece], shard[piece], direct)
                self._unfinished = (event if last else None, copy_out)
            if not self._driver.needs_finish:
                self._finish_piece()
        return event

    def finish(self, event: Any) -> None:
        """Make sure that `event` has been recorded."""
        if self._unfinished is not None and self._unfinished[0] is event:
            with self._on_stream():
                self._finish_piece()

    def _start_piece(
        self, rows: torch.Tensor, shard: torch.Tensor, direct: torch.Tensor | None
    ) -> Callable[[], object]:
        """Returns what is left to do once MORI has finished."""
        nbytes, padded = len(shard), round_up(len(shard), ALIGNMENT)
        if not _is_aligned(shard):
            staged = self._empty(padded)
            staged[:nbytes].copy_(shard)
            shard = staged
        if direct is not None:
            self._driver.start(_words(shard), _words(direct), self._stream)
            return lambda: None
        if self._driver.registers_output(padded):
            # MORI registers each new address and size, so it sees this buffer whole.
            if self._registered_output is None:
                self._registered_output = self._empty(self._ranks * self.shard_capacity)
            target = self._registered_output
        elif nbytes == padded and rows.is_contiguous() and _is_aligned(rows):
            self._driver.start(_words(shard), _words(rows), self._stream)
            return lambda: None
        else:
            target = self._empty(self._ranks * padded)
        self._driver.start(_words(shard), _words(target), self._stream)
        gathered = target[: self._ranks * padded].view(self._ranks, padded)
        # With a kernel: MORI says that a copy engine may not see what peers have just written.
        return lambda: torch.add(gathered[:, :nbytes], 0, out=rows)

    def _finish_piece(self) -> None:
        if self._unfinished is None:
            return
        (event, copy_out), self._unfinished = self._unfinished, None
        self._driver.finish()
        copy_out()
        if event is not None:
            event.record(self._stream)

    def _empty(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self._device)

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        # Only here may both kinds of tensor be written, whichever mode made the scratch ones.
        with torch.inference_mode(), compat.cuda.stream(self._stream):
            yield


def _is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % ALIGNMENT == 0 and tensor.numel() % ALIGNMENT == 0


def _words(tensor: torch.Tensor) -> torch.Tensor:
    """MORI knows few dtypes, and one of its copies adds 0, which would turn -0.0 into 0.0."""
    return tensor.view(-1).view(torch.int32)
