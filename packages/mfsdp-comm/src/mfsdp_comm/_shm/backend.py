"""The `shm` backend's side of the interface."""

import contextlib
import ctypes
import json
import os
import platform
import sys
import weakref
from functools import partial
from itertools import accumulate

import torch

from mfsdp_comm._backend import AddUp, Backend, Handle
from mfsdp_comm._compat import is_fake
from mfsdp_comm._control.group import control_group
from mfsdp_comm._errors import SelectionError
from mfsdp_comm._operation import Operation
from mfsdp_comm._shm.control_block import (
    CONTROL_BYTES,
    INLINE_BYTES,
    NO_SEGMENT,
    ControlBlock,
    pack_note,
)
from mfsdp_comm._shm.faults import Faults, Process
from mfsdp_comm._shm.memory import Segment, SegmentTable, stride_for
from mfsdp_comm._shm.queue import Plan, Queue, Transfer
from mfsdp_comm._shm.transfers import Route, Steps, gather_staged
from mfsdp_comm.host_memory import offer

_PLANS_KEPT = 2048


class ShmBackend(Backend):
    """Symmetric memory for CPUs: a collective is one pass over the peers' slices."""

    name = "shm"
    interface_version = 1
    accelerated = frozenset({"all_gather", "reduce_scatter", "all_reduce", "uneven"})
    maps_peers = True

    @classmethod
    def unavailable_reason(cls, device: torch.device) -> str | None:
        if device.type != "cpu":
            return f"shm serves CPU tensors, not {device.type}. Use 'torch'."
        if sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "memfd_create"):
            return "shm needs Linux, and a C library that has memfd_create. Use 'torch'."
        if platform.machine() != "x86_64":
            return (
                f"shm needs the memory ordering of x86-64, not {platform.machine()}. Use 'torch'."
            )
        return None

    @property
    def ranks_per_node(self) -> int:
        return self.world_size

    def _open(self) -> None:
        if is_fake(self.group):
            raise SelectionError("a fake process group has no peers to share with. Use 'torch'.")
        segment, processes = self._connect()
        self._control = ControlBlock(segment, self.rank, self.world_size)
        self._faults = Faults(self._control, self.group, processes)
        self._segments = SegmentTable()
        self._allocations = 0
        # By header and addresses. Emptied whenever a segment comes or goes, since an address then
        # changes its meaning.
        self._plans: dict[tuple[bytes, int, int], Plan] = {}
        self._queue = Queue(self, self._control, self._faults)  # Last: `_close` looks for it.

    def _connect(self) -> tuple[Segment, list[Process]]:
        """Map the control block. Whatever error it meets, each rank joins both exchanges."""
        stride = stride_for(CONTROL_BYTES)
        channel = control_group(self.group).common_channel()
        with contextlib.ExitStack() as offered:
            try:
                ticket = self._offer(offered, stride)
            except OSError as error:
                channel.exchange(b"null", b"sharing memory")
                channel.exchange(b"", b"mapping memory")
                raise _cannot_share(error) from error
            own = json.dumps([ticket, *Process.find(os.getpid())]).encode()
            answers = [json.loads(each) for each in channel.exchange(own, b"sharing memory")]
            try:
                if answers[0] is None:
                    raise FileNotFoundError("the first rank could not create it")
                processes = [Process(pid, started) for _, pid, started in answers]
                if not all(process.is_running() for process in processes):
                    raise ProcessLookupError("the other ranks' processes are not visible")
                segment = Segment(answers[0][0], stride, self.rank, 0)
            except OSError as error:
                channel.exchange(b"", b"mapping memory")
                raise _cannot_share(error) from error
            channel.exchange(b"", b"mapping memory")
        return segment, processes

    def _offer(self, offered: contextlib.ExitStack, stride: int) -> str:
        """The first rank creates every rank's part, and holds it open until all have mapped it."""
        return offered.enter_context(offer(stride * self.world_size)) if self.rank == 0 else ""

    def _allocate(self, nbytes: int, header: bytes) -> torch.Tensor:
        stride = stride_for(nbytes)
        self._allocations += 1
        with contextlib.ExitStack() as offered:
            ticket = self._exchange(self._offer(offered, stride).encode(), header)[0].decode()
            segment = Segment(ticket, stride, self.rank, self._allocations)
            self._exchange(b"", header)
        self._segments.add(segment)
        self._plans.clear()
        weakref.finalize(segment, _forget_plans, weakref.ref(self))
        return segment.own_part(max(nbytes, 1))[:nbytes]

    # Operations hold storages rather than tensors, which their owner may point elsewhere meanwhile.

    def _all_gather(self, output: torch.Tensor, shard: torch.Tensor, op: Operation) -> Handle:
        key = op.header, output.data_ptr(), shard.data_ptr()
        own = key[1] + op.offsets[self.rank] * op.dtype.itemsize
        if key[2] != own:
            ctypes.memmove(own, key[2], shard.nbytes)
        plan = self._plans.get(key) or self._plan("all_gather", op, key)
        return self._queue.submit(plan, (output.untyped_storage(), shard.untyped_storage()))

    def _reduce_scatter(self, shard: torch.Tensor, full: torch.Tensor, op: Operation) -> Handle:
        key = op.header, full.data_ptr(), shard.data_ptr()
        plan = self._plans.get(key) or self._plan("reduce_scatter", op, key)
        return self._queue.submit(plan, (full.untyped_storage(), shard.untyped_storage()))

    def _reduce_scatter_with(self, add_up: AddUp, full: torch.Tensor, op: Operation) -> Handle:
        whole = full.data_ptr()
        segment = self._segments.find(whole)
        route = Route(self._control, op, whole, whole, segment.stride if segment else None)
        note = pack_note(op.header, *_locate(whole, segment))
        # Never cached: the plan keeps alive whatever `add_up` holds.
        plan = Plan(op.header, note, note, partial(route.reduce_with, add_up), bool(segment))
        return self._queue.submit(plan, (full.untyped_storage(), segment))

    def _all_reduce(self, tensor: torch.Tensor, op: Operation) -> Handle:
        whole = tensor.data_ptr()
        key = op.header, whole, whole + op.offsets[self.rank] * op.dtype.itemsize
        plan = self._plans.get(key) or self._plan("all_reduce", op, key)
        return self._queue.submit(plan, tensor.untyped_storage())

    def _plan(self, kind: str, op: Operation, key: tuple[bytes, int, int]) -> Plan:
        header, whole, shard = key
        segment, shard_segment = self._segments.find(whole), self._segments.find(shard)
        route = Route(self._control, op, whole, shard, segment.stride if segment else None)
        common = pack_note(header, *_locate(whole, segment))
        note = common + pack_note(b"", *_locate(shard, shard_segment))
        transfer: Transfer = {
            "all_gather": route.gather,
            "reduce_scatter": route.reduce,
            "all_reduce": route.reduce_then_gather,
        }[kind]
        separate = shard != whole + op.offsets[self.rank] * op.dtype.itemsize
        if kind == "all_gather" and separate and shard_segment is not None:
            transfer = route.gather_from_shards(note, shard_segment.stride)
        if len(self._plans) >= _PLANS_KEPT:
            self._plans.clear()
        segments = tuple(weakref.ref(each) for each in {segment, shard_segment} if each)
        plan = self._plans[key] = Plan(header, note, common, transfer, bool(segment), segments)
        return plan

    def _exchange(self, payload: bytes, header: bytes) -> list[bytes]:
        if self.world_size == 1:
            return [payload]
        payloads: list[bytes] = []
        note = pack_note(header, NO_SEGMENT, len(payload), payload[:INLINE_BYTES])

        def collect(index: int, identical: bool) -> Steps | None:
            if not identical or len(payload) > INLINE_BYTES:
                return self._collect(index, payload, payloads)
            payloads.extend([payload] * self.world_size)
            return None

        self._queue.submit(Plan(header, note, note, collect, False), None).wait()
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
            self._plans.clear()
            del self._queue, self._faults, self._control


def _forget_plans(reference: "weakref.ref[ShmBackend]") -> None:
    if (backend := reference()) is not None:
        backend._plans.clear()


def _locate(address: int, segment: Segment | None) -> tuple[int, int]:
    return (segment.serial, address - segment.own) if segment else (NO_SEGMENT, 0)


def _cannot_share(error: OSError) -> SelectionError:
    return SelectionError(
        f"the ranks cannot map each other's memory ({error}). shm needs them on one host, under "
        "one user and in one process namespace. Use 'torch'."
    )
