"""The `torch` backend: torch.distributed moves the data, and a control channel names faults."""

import functools
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from mfsdp_comm import _collectives, _masks, _nodes, _packing
from mfsdp_comm._alignment import ALIGNMENT
from mfsdp_comm._backend import Backend, Handle, _aborts_if_interrupted
from mfsdp_comm._backoff import Backoff
from mfsdp_comm._collectives import Started
from mfsdp_comm._compat import can_coalesce, is_fake, transports
from mfsdp_comm._control.address import host_identity
from mfsdp_comm._control.group import control_group
from mfsdp_comm._errors import CommunicationError, SelectionError, list_by_rank, readable
from mfsdp_comm._journal import Journal, first_difference
from mfsdp_comm._operation import Operation, check_shard, check_tensor
from mfsdp_comm._stream_work import StreamWork

_WAIT_SLICE = timedelta(seconds=1)
_SPIN_SECONDS = 0.05
_ALL_TO_ALL = "MFSDP_ALL_TO_ALL"
_COLLECTIVES = ("all_gather", "reduce_scatter", "reduce_scatter_with", "all_to_all", "all_reduce")
_COALESCED = ("all_gather", "reduce_scatter", "all_reduce")
_MEMORY_METHODS = ("reserve", "allocate", "register", "lend_memory")


class TorchBackend(Backend):
    """Collectives on the process group itself: gloo, NCCL or RCCL.

    Vendor backends subclass it, and inherit its fault handling and whatever they do not
    accelerate. An override of `_all_gather` or its like first calls `_announce(op.header)`.
    """

    name = "torch"
    interface_version = 1
    #: Whether ranks compare each operation before issuing it, or all of them at the next
    #: `exchange`. None compares first on gloo, where a mismatch can abort the process, and later
    #: on other transports, where a wait for peers' hosts would starve the device.
    compare_before_issue: ClassVar[bool | None] = None

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        self._transport = "fake" if is_fake(group) else transports(group).get(device.type)
        self._on_gloo = self._transport == "gloo"
        chosen = self.compare_before_issue
        self._journal = None if (self._on_gloo if chosen is None else chosen) else Journal()
        # Whether collectives are work on a device's streams, which the host does not wait for.
        self._on_streams = device.type not in ("cpu", "meta") and not self._on_gloo
        self._ranks_per_node = 1
        self._all_to_all_setting = os.environ.get(_ALL_TO_ALL) or "auto"
        if self._all_to_all_setting not in ("auto", "off"):
            raise SelectionError(
                f"{_ALL_TO_ALL} is {self._all_to_all_setting!r}. Set it to 'auto' or 'off'."
            )

    @property
    def ranks_per_node(self) -> int:
        return self._ranks_per_node

    @property
    def prefers_all_to_all(self) -> bool:
        # Between nodes a ring leaves through all of a node's NICs, and an all-to-all through one.
        return (
            self._all_to_all_setting == "auto"
            and self._on_streams
            and 1 < self.world_size == self.ranks_per_node
            and not self._replaces("reduce_scatter")
        )

    @property
    def needs_own_memory(self) -> bool:
        return self._replaces(*_MEMORY_METHODS, *_COLLECTIVES)

    def _replaces(self, *methods: str) -> bool:
        """Whether a subclass has its own version of any of these, public or underscored."""
        return not self.accelerated.isdisjoint(methods) or any(
            getattr(type(self), name, None) is not getattr(TorchBackend, name, None)
            for method in methods
            for name in (method, f"_{method}")
        )

    def _open(self) -> None:
        control = self._control_group = control_group(self.group)
        self._channel = control.new_channel()
        self._device_type = self.device.type
        # On the common channel, so that no peer waits on ours before this rank can abort it.
        control.check_in_step(control.common_channel(), self.device)
        if self._transport is None:
            raise SelectionError(
                f"the process group ({dist.get_backend_config(self.group)}) cannot carry "
                f"{self.device.type} tensors. Initialize it with 'cpu:gloo,cuda:nccl'."
            )
        self._ranks_per_node = self._find_ranks_per_node()
        if self._on_streams:
            module = torch.get_device_module(self.device)
            self._current_stream = functools.partial(module.current_stream, self.device)
        if packs := self._on_gloo and self.device.type == "cpu":
            self._largest_coalesced = _packing.LARGEST_PACKED
        if packs or (self._on_streams and can_coalesce(self.group, self.device)):
            self._coalesced_kinds = frozenset(k for k in _COALESCED if not self._replaces(k))

    def _find_ranks_per_node(self) -> int:
        """Collective. The same round compares the setting that `prefers_all_to_all` reads."""
        if self._transport == "fake":  # No peer to ask, so assume a rank for each device.
            count = torch.get_device_module(self.device).device_count() if self._on_streams else 1
            return _nodes.run_from_ranks(self.global_ranks, count)
        header, setting = b"finding the group's nodes", self._all_to_all_setting.encode()
        ballot = _nodes.ballot(host_identity(), self.rank, self.world_size)
        total = self._channel.reduce(ballot, _nodes.merge, setting, header)
        if total is None:
            settings = map(readable, self._channel.gather(setting, header))
            by_rank = list_by_rank(dict(zip(self.global_ranks, settings, strict=True)))
            raise SelectionError(f"{_ALL_TO_ALL} must be the same on every rank, but is:{by_rank}")
        return _nodes.run_from_ballots(total, self.world_size)

    def _allocate(self, nbytes: int, header: bytes) -> torch.Tensor:
        padded = torch.empty(nbytes + ALIGNMENT, dtype=torch.uint8, device=self.device)
        # After allocating, so that a rank that is out of memory stops its peers here.
        self._exchange(b"", header)
        start = -padded.data_ptr() % ALIGNMENT
        return padded[start : start + nbytes]

    def _all_gather(self, output: torch.Tensor, shard: torch.Tensor, op: Operation) -> Handle:
        return self._issue(op, _collectives.all_gather, output, shard, op, self._on_gloo)

    def _reduce_scatter(self, shard: torch.Tensor, full: torch.Tensor, op: Operation) -> Handle:
        return self._issue(op, _collectives.reduce_scatter, shard, full, op, self._on_gloo)

    def _all_to_all(self, received: torch.Tensor, full: torch.Tensor, op: Operation) -> Handle:
        return self._issue(op, _collectives.all_to_all, received, full, op)

    def _all_reduce(self, tensor: torch.Tensor, op: Operation) -> Handle:
        return self._issue(op, _collectives.all_reduce, tensor)

    @_aborts_if_interrupted
    def _coalesce(
        self, kind: str, wholes: Sequence[torch.Tensor], shards: Sequence[torch.Tensor], tag: str
    ) -> Handle:
        if self._on_gloo:
            try:
                return _packing.start_packed(self, kind, wholes, shards, tag)
            except Exception as error:  # peers would wait for this rank
                self._fail(error)
                raise
        ops = [self._describe(kind, whole, "storage", None, tag) for whole in wholes]
        for op, whole, shard in zip(ops, wholes, shards, strict=False):
            check_tensor(shard, "shard", self.device)
            check_shard(shard, whole, op, self.rank)
        for op in ops[:-1]:
            self._announce(op.header)
        return self._issue(ops[-1], _collectives.coalesced, kind, wholes, shards)

    def _exchange(self, payload: bytes, header: bytes) -> list[bytes]:
        try:
            if self._journal is None:
                return self._channel.exchange(payload, header)
            if self._union(0, _masks.digest_of(payload), header) is None:
                return self._channel.gather(payload, header)
            return [payload] * self.world_size
        except BaseException as error:
            self._fail(error)
            raise

    def _union(self, mask: int, digest: bytes, header: bytes) -> int | None:
        try:
            if self._journal is None:
                return self._channel.union(mask, digest, header)
            value = _masks.pack(mask, digest)
            return _masks.unpack(self._compare_journals(self._journal, value, header))
        except BaseException as error:
            self._fail(error)
            raise

    def _compare_journals(self, journal: Journal, value: bytes, header: bytes) -> bytes:
        """Raise unless all ranks ran the same operations. The same round merges a union's value."""
        self._journal = Journal()
        # Ranks may have parted before this exchange, so the journal judges its header too.
        journal.record(header)
        total = self._channel.reduce(value, _masks.merge, journal.digest(), header)
        if total is None:
            dumps = self._channel.gather(journal.dump(), header, compare=False)
            raise first_difference(dict(zip(self.global_ranks, dumps, strict=True)))
        return total

    def _announce(self, header: bytes) -> None:
        """Have the next operation compared between ranks, now or at the next exchange."""
        if self._journal is None:
            self._exchange(b"", header)
            return
        self._journal.record(header)
        try:
            self._channel.raise_if_aborted(header)
        except CommunicationError as error:
            self._fail(error)
            raise

    def _issue(self, op: Operation, start: Callable[..., Started], *arguments: object) -> Handle:
        self._announce(op.header)
        # The fake process group, whose results mean nothing, refuses unequal counts.
        idle = not any(op.counts) or (self._transport == "fake" and not op.even)
        try:
            self._control_group.mark_issue(self._device_type)
            started = Started([]) if idle else self._start(start, arguments)
            self._control_group.mark_issue(self._device_type)
        except BaseException as error:
            self._fail(error)
            raise
        return _TorchHandle(self, started, op.header)

    def _start(self, start: Callable[..., Started], arguments: tuple[object, ...]) -> Started:
        # The group's own stream has normal priority, so its kernels queue behind computation. A
        # stream of raised priority is a side stream already, and takes the collective itself.
        if self._on_streams and getattr(self._current_stream(), "priority", 0) < 0:
            buffers = start(self.group, *arguments, False).buffers
            return Started([StreamWork(self._current_stream, buffers)])
        # The work objects hold the buffers, and on a device let go of them at the first wait.
        works, _, finish = start(self.group, *arguments, True)
        return Started(works, (), finish)

    def _wait(self, started: Started, header: bytes) -> None:
        self._check_usable()
        try:
            self._channel.set_waiting(True)
            for work in started.works:
                if self._on_gloo:
                    self._wait_on_host(work, header)
                elif work is not None:
                    work.wait()
            if started.finish is not None:
                started.finish()
            if self._on_gloo and self.device.type != "cpu":
                # Gloo has blocked the host already. This makes one wait serve every stream.
                torch.accelerator.current_stream(self.device).synchronize()
            self._channel.set_waiting(False)
        except BaseException as error:
            if isinstance(error, RuntimeError) and not isinstance(error, CommunicationError):
                raise self._fail(self._channel.explain(error, header)) from error
            self._fail(error)
            raise

    def _wait_on_host(self, work: Any, header: bytes) -> None:
        """Wait in slices, because gloo does not wake a rank whose peer's peer has failed."""
        while True:
            try:
                work.wait(_WAIT_SLICE)
                return
            except RuntimeError:
                if work.is_completed():
                    work.wait()  # Raises the work's own error, unless it finished just now.
                    return
            self._channel.raise_if_lost_or_aborted(header)

    def _poll(self, done: Callable[[], bool], header: bytes) -> None:
        """Block until `done()`, for vendor work that no watchdog covers. Raises on a fault."""
        backoff = Backoff(self.group, _SPIN_SECONDS)
        while not done():
            if not backoff.pause():
                continue
            try:
                self._channel.raise_if_lost_or_aborted(header)
                if timeout := backoff.expired_timeout():
                    raise CommunicationError(
                        f"Waited {timeout:g} s, the process group's timeout, for "
                        f"{readable(header)}. Look for a rank that is stuck or runs something else."
                    )
            except CommunicationError as error:
                self._fail(error)
                raise

    def _notify_peers(self, reason: str | None) -> None:
        self._channel.leave(reason)

    def _close(self) -> None:
        if hasattr(self, "_channel"):
            self._channel.linger()


class _TorchHandle(Handle):
    __slots__ = ("_backend", "_header", "_started")

    def __init__(self, backend: TorchBackend, started: Started, header: bytes) -> None:
        self._backend = backend
        self._started: Started | None = started
        self._header = header

    def wait(self) -> None:
        if self._started is None:
            return
        self._backend._wait(self._started, self._header)
        # Work that only orders a stream is kept: a later wait may be for another stream.
        if self._backend._on_gloo or self._backend.device.type == "cpu":
            self._started = None
