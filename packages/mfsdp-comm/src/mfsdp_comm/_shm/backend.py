"""The `shm` backend's side of the interface."""

import contextlib
import ctypes
import os
import platform
import sys
from itertools import accumulate

import torch

from mfsdp_comm._backend import Backend, Handle
from mfsdp_comm._errors import SelectionError
from mfsdp_comm._lobby import meet
from mfsdp_comm._operation import Operation
from mfsdp_comm._shm.control import CONTROL_BYTES, INLINE_BYTES, NO_SEGMENT, Control, pack_note
from mfsdp_comm._shm.faults import Faults, Process
from mfsdp_comm._shm.memory import Segment, SegmentTable, offer, stride_for
from mfsdp_comm._shm.queue import Queue
from mfsdp_comm._shm.transfers import Route, Steps, gather_staged
from mfsdp_comm._torch_compat import is_fake

_ROUTES_KEPT = 2048


class ShmBackend(Backend):
    """Symmetric memory for CPUs: a collective is one pass over the peers' slices."""

    name = "shm"
    interface_version = 1
    accelerated = frozenset({"all_gather", "reduce_scatter", "all_reduce", "uneven"})

    @classmethod
    def unavailable_reason(cls, device: torch.device) -> str | None:
        if device.type != "cpu":
            return f"shm serves CPU tensors, not {device.type}. Use 'torch'."
        if sys.platform != "linux" or not hasattr(os, "memfd_create"):
            return "shm needs Linux, and a Python that has os.memfd_create. Use 'torch'."
        if platform.machine() != "x86_64":
            return (
                f"shm needs the memory ordering of x86-64, not {platform.machine()}. Use 'torch'."
            )
        return None

    def _open(self) -> None:
        if is_fake(self.group):
            raise SelectionError("a fake process group has no peers to share with. Use 'torch'.")
        segment, processes = self._connect()
        self._control = Control(segment, self.rank, self.world_size)
        self._faults = Faults(self._control, self.group, processes)
        self._queue = Queue(self, self._control, self._faults)
        self._segments = SegmentTable()
        self._allocations = 0
        self._routes: dict[tuple[bytes, int, int, int], tuple[Route, bytes]] = {}

    def _connect(self) -> tuple[Segment, list[Process]]:
        """Map the control block. Whatever fails, each rank attends both meetings."""
        stride = stride_for(CONTROL_BYTES)
        with contextlib.ExitStack() as offered:
            try:
                ticket = self._offer(offered, stride)
            except OSError as error:
                meet(self.group, None, "sharing memory")
                meet(self.group, None, "mapping memory")
                raise _cannot_share(error) from error
            answers = meet(self.group, [ticket, *Process.find(os.getpid())], "sharing memory")
            try:
                if answers[0] is None:
                    raise FileNotFoundError("the first rank could not create it")
                processes = [Process(pid, started) for _, pid, started in answers]
                if not all(process.is_running() for process in processes):
                    raise ProcessLookupError("the other ranks' processes are not visible")
                return Segment(answers[0][0], stride, self.rank, self.world_size, 0), processes
            except OSError as error:
                raise _cannot_share(error) from error
            finally:
                meet(self.group, None, "mapping memory")

    def _offer(self, offered: contextlib.ExitStack, stride: int) -> str:
        """The first rank creates every rank's part, and holds it open until all have mapped it."""
        return offered.enter_context(offer(stride * self.world_size)) if self.rank == 0 else ""

    def _allocate(self, nbytes: int, header: bytes) -> torch.Tensor:
        stride = stride_for(nbytes)
        self._allocations += 1
        with contextlib.ExitStack() as offered:
            ticket = self._exchange(self._offer(offered, stride).encode(), header)[0].decode()
            segment = Segment(ticket, stride, self.rank, self.world_size, self._allocations)
            self._exchange(b"", header)
        self._segments.add(segment)
        self._routes.clear()  # Some are for freed memory, and would pile up as models come and go.
        return segment.own_part(max(nbytes, 1))[:nbytes]

    def _all_gather(self, output: torch.Tensor, shard: torch.Tensor, op: Operation) -> Handle:
        whole = output.data_ptr()
        own = whole + op.offsets[self.rank] * op.dtype.itemsize
        if shard.data_ptr() != own:
            ctypes.memmove(own, shard.data_ptr(), shard.nbytes)
        route, note, segment = self._route(op, whole, own)
        # Storages are held rather than tensors, which their owner may point elsewhere meanwhile.
        buffers = segment, output.untyped_storage()
        return self._queue.submit(op.header, note, route.gather, segment is not None, buffers)

    def _reduce_scatter(self, shard: torch.Tensor, full: torch.Tensor, op: Operation) -> Handle:
        route, note, segment = self._route(op, full.data_ptr(), shard.data_ptr())
        buffers = segment, full.untyped_storage(), shard.untyped_storage()
        return self._queue.submit(op.header, note, route.reduce, segment is not None, buffers)

    def _all_reduce(self, tensor: torch.Tensor, op: Operation) -> Handle:
        whole = tensor.data_ptr()
        own = whole + op.offsets[self.rank] * op.dtype.itemsize
        route, note, segment = self._route(op, whole, own)
        buffers = segment, tensor.untyped_storage()
        transfer = route.reduce_then_gather
        return self._queue.submit(op.header, note, transfer, segment is not None, buffers)

    def _route(self, op: Operation, whole: int, shard: int) -> tuple[Route, bytes, Segment | None]:
        """The route, the note that tells peers where our buffer is, and the buffer's segment."""
        segment = self._segments.find(whole)
        # Serials are never reused, so an address that now lies in other memory misses the cache.
        serial = NO_SEGMENT if segment is None else segment.serial
        key = op.header, whole, shard, serial
        known = self._routes.get(key)
        if known is None:
            if len(self._routes) >= _ROUTES_KEPT:
                self._routes.clear()
            stride, position = (segment.stride, whole - segment.own) if segment else (None, 0)
            route = Route(self._control, op, whole, shard, stride)
            known = self._routes[key] = route, pack_note(op.header, serial, position)
        return known[0], known[1], segment

    def _exchange(self, payload: bytes, header: bytes) -> list[bytes]:
        payloads: list[bytes] = []
        note = pack_note(header, NO_SEGMENT, len(payload), payload[:INLINE_BYTES])
        self._queue.submit(
            header,
            note,
            lambda index, _: self._collect(index, payload, payloads),
            shared=False,
            buffers=None,
        ).wait()
        return payloads

    def _collect(self, index: int, payload: bytes, payloads: list[bytes]) -> Steps:
        """Read every rank's payload from its note, or gather them if any is too long for that."""
        notes = [self._control.note(rank, index) for rank in range(self.world_size)]
        sizes = tuple(note.position for note in notes)
        if max(sizes) <= INLINE_BYTES:
            payloads += [note.inline[: note.position] for note in notes]
            return
        offsets = (0, *accumulate(sizes[:-1]))
        joined = ctypes.create_string_buffer(sum(sizes))
        address = ctypes.addressof(joined)
        ctypes.memmove(address + offsets[self.rank], payload, len(payload))
        op = Operation(b"", torch.uint8, sizes, offsets, even=False)
        yield from gather_staged(self._control, address, op)
        payloads += [
            ctypes.string_at(address + offset, size)
            for offset, size in zip(offsets, sizes, strict=True)
        ]

    def _notify_peers(self, reason: str | None) -> None:
        self._control.leave(reason)

    def _close(self) -> None:
        if hasattr(self, "_queue"):
            self._queue.drop_pending()
            self._faults.stop()
            del self._queue, self._faults, self._control, self._routes


def _cannot_share(error: OSError) -> SelectionError:
    return SelectionError(
        f"the ranks cannot map each other's memory ({error}). shm needs them on one host, under "
        "one user and in one process namespace. Use 'torch'."
    )
