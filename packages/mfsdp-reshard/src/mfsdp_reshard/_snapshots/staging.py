"""Copies a rank's tensors out of the job's way: into their files, or from a device to the host."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _compat as compat
from .parts import SHARDED, Part


class Staging:
    """A file cannot be pinned, so a device's tensors pass through pinned buffers, which are kept.

    With `overlap`, the job's stream waits for sharded tensors only at the next optimizer step.
    """

    def __init__(self, overlap: bool) -> None:
        self._overlap = overlap
        self._streams: dict[torch.device, torch.Stream] = {}
        self._pinned: list[torch.Tensor] = []
        self._staged: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []
        """Source, pinned buffer and file. Freed before `_done`, a source could be overwritten."""
        self._done: dict[torch.device, torch.Event] = {}
        self._hook: Any = None

    @torch.inference_mode()
    def start(self, parts: Sequence[Part], views: Sequence[list[torch.Tensor]]) -> None:
        """After this, the job may change the tensors."""
        self.release()
        early: list[tuple[torch.Tensor, torch.Tensor]] = []
        late: list[tuple[torch.Tensor, torch.Tensor]] = []
        for part, places in zip(parts, views, strict=True):
            pairs = list(zip(part.tensors, places, strict=True))
            # A forward pass may change plain tensors, such as a batch norm's statistics.
            on_device = late if self._overlap and part.layout.kind == SHARDED else early
            on_device += [pair for pair in pairs if not pair[0].is_cpu]
            if on_host := [pair for pair in pairs if pair[0].is_cpu]:
                compat.copy_each([place for _, place in on_host], [each for each, _ in on_host])
        self._pin([place for _, place in early + late])
        self._staged = [(a, pin, b) for (a, b), pin in zip(early + late, self._pinned, strict=True)]
        self._enqueue(self._staged[: len(early)])
        self._order_after_copies()
        if late:
            self._enqueue(self._staged[len(early) :])
            self._hook = register_optimizer_step_pre_hook(self._order_after_copies)

    @torch.inference_mode()
    def finish(self) -> None:
        """In the background: wait for the device, and fill the files."""
        for device, event in self._done.items():
            # A new thread starts on device 0, where CUDA would make a context for it.
            torch.accelerator.set_device_index(device)
            event.synchronize()
        staged, self._staged = self._staged, []
        for _, pinned, place in staged:
            place.copy_(pinned)

    def release(self) -> None:
        """On the main thread, after `finish`."""
        if self._hook is not None:
            self._hook.remove()
        self._hook, self._done = None, {}

    def _pin(self, places: list[torch.Tensor]) -> None:
        wanted = [(place.shape, place.dtype) for place in places]
        if wanted != [(each.shape, each.dtype) for each in self._pinned]:
            self._pinned = []
            self._pinned = [
                torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
                for shape, dtype in wanted
            ]

    def _enqueue(self, copies: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]) -> None:
        for device in {source.device for source, _, _ in copies}:
            if device not in self._streams:
                self._streams[device] = torch.Stream(device)
            stream = self._streams[device]
            stream.wait_stream(torch.accelerator.current_stream(device))
            with stream:
                for source, pinned, _ in copies:
                    if source.device == device:
                        pinned.copy_(source, non_blocking=True)
            self._done[device] = stream.record_event()

    def _order_after_copies(self, *_: Any) -> None:
        for device, event in self._done.items():
            torch.accelerator.current_stream(device).wait_event(event)
