"""The interface that every backend implements."""

import contextlib
import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar, cast

import torch
import torch.distributed as dist

from mfsdp_comm import _errors, _masks
from mfsdp_comm._errors import CommunicationError
from mfsdp_comm._operation import (
    Operation,
    check_received,
    check_shard,
    check_tensor,
    describe,
    dtype_name,
    make_header,
)

INTERFACE_VERSION = 1

AddUp = Callable[[Sequence[torch.Tensor]], object]

_Self = TypeVar("_Self", bound="Backend")
_Error = TypeVar("_Error", bound=BaseException)
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _aborts_if_interrupted(method: _Method) -> _Method:
    """An interrupt can land on any line, so it may leave this rank out of step with its peers."""

    @functools.wraps(method)
    def guarded(self: "Backend", *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except BaseException as error:
            if not isinstance(error, Exception):
                self._fail(error)
            raise

    return cast(_Method, guarded)


class Handle(ABC):
    """An operation in flight. It owns its buffers until `wait()`."""

    __slots__ = ()

    @abstractmethod
    def wait(self) -> None:
        """Order the caller after the operation: its result is readable, its buffers reusable.

        On a GPU this orders the current stream and does not block the host. It may be called
        again, and on several streams.
        """

    def wait_readable(self) -> None:
        """Order the caller after the result. No buffer may be written until `wait()`."""
        self.wait()


class Backend(ABC):
    """Memory and collectives for one process group on one device, for one thread at a time.

    Get one from `open_backend` or `shared_backend`. Every rank must make the same calls in the
    same order. Public methods check their arguments and call the underscored method of the same
    name, which is what a new backend implements.
    """

    name: ClassVar[str]
    #: The version of this interface that the backend was written against.
    interface_version: ClassVar[int]
    #: What the backend runs itself rather than through torch.distributed, out of "all_gather",
    #: "reduce_scatter", "all_reduce" and "uneven" (the first two with unequal counts).
    accelerated: ClassVar[frozenset[str]] = frozenset()
    #: Whether ranks can read each other's allocations in place, as `reduce_scatter_with` needs.
    maps_peers: ClassVar[bool] = False
    # The kinds of collective that `_coalesce` takes.
    _coalesced_kinds: frozenset[str] = frozenset()
    _largest_coalesced = float("inf")  # bytes in a lane

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        """Set up local state only. Whatever involves peers belongs in `_open`."""
        self.group = group
        self.device = device
        self.rank = group.rank()
        self.world_size = group.size()
        self.global_ranks = tuple(dist.get_process_group_ranks(group))
        self.registered = False
        self._failure: str | None = None
        self._closed = False
        self._pid = os.getpid()

    @classmethod
    def unavailable_reason(cls, device: torch.device) -> str | None:
        """Why this process cannot use the backend on `device`, with the cure; None if it can."""
        return None

    @classmethod
    def diagnose(cls, device: torch.device) -> dict[str, str]:
        """Facts for `mfsdp-comm preflight` to show and compare between nodes, such as versions.

        Local, and called even where the backend is unavailable.
        """
        return {}

    @property
    def usable(self) -> bool:
        """False once this rank has closed the backend, aborted it or seen it fail."""
        return self._failure is None

    @property
    def ranks_per_node(self) -> int:
        """The n such that each run of n consecutive ranks shares a node; 1 if that is unknown.

        It divides `world_size`, and is equal on all ranks.
        """
        return 1

    @property
    def prefers_all_to_all(self) -> bool:
        """Whether `all_to_all` moves bytes as fast as `reduce_scatter`. Equal on all ranks."""
        return False

    @property
    def needs_own_memory(self) -> bool:
        """False if collectives run as well on any tensor as on memory from `allocate`."""
        return True

    @_aborts_if_interrupted
    def reserve(self, sizes_in_bytes: Sequence[int]) -> None:
        """Announce the allocations to come, for backends whose heap is fixed. Collective."""
        self._check_usable()
        sizes = tuple(sizes_in_bytes)
        if not all(isinstance(size, int) and size >= 0 for size in sizes):
            raise ValueError(f"Sizes to reserve must be non-negative integers; got {sizes}.")
        self._reserve(sizes)

    @_aborts_if_interrupted
    def allocate(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """An uninitialized vector of communication memory, 256-byte aligned. Collective.

        It lives as long as any view of it, even past `close()`, and is freed without a collective.
        """
        self._check_usable()
        if not isinstance(numel, int) or numel < 0:
            raise ValueError(f"`numel` must be a non-negative integer, not {numel!r}.")
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"`dtype` must be a torch.dtype, not {dtype!r}.")
        header = make_header(f"allocate of {numel} x {dtype_name(dtype)}", "")
        # The memory outlives this call, and inference tensors cannot be written later.
        with torch.inference_mode(False):
            try:
                return self._allocate(numel * dtype.itemsize, header).view(dtype)
            except BaseException as error:
                self._fail(error)
                raise

    @_aborts_if_interrupted
    def register(self) -> None:
        """Register the allocated memory with the transport. Collective; repeats do nothing."""
        self._check_usable()
        if not self.registered:
            self._register()
            self.registered = True

    def lend_memory(self, borrower: "Backend") -> None:  # noqa: B027
        """Announce that a backend on another group will run collectives on this one's memory.

        Collective on the borrower's group. A backend may then register its memory there too.
        """

    def registration_kind(self, group: dist.ProcessGroup | None = None) -> str:
        """How the memory is registered for collectives on `group`, by default this backend's.

        "symmetric", "ordinary" or "none", or "unknown" where the backend cannot tell.
        """
        ours = group is None or group is self.group
        return "unknown" if self.registered and ours else "none"

    def step_finished(self) -> None:  # noqa: B027
        """Called on every rank after each backward, when a step's memory has been allocated."""

    @_aborts_if_interrupted
    def all_gather(
        self,
        output: torch.Tensor,
        shard: torch.Tensor,
        *,
        counts: Sequence[int] | None = None,
        tag: str = "",
    ) -> Handle:
        """Fill `output` with every rank's `shard`, which may be this rank's slice of `output`.

        `counts` gives each rank's number of elements where they differ. `tag` says in words what
        the operation is for; ranks compare it, and errors quote it.
        """
        op = self._describe("all_gather", output, "output", counts, tag)
        check_tensor(shard, "shard", self.device)
        check_shard(shard, output, op, self.rank)
        return self._all_gather(output, shard, op)

    @_aborts_if_interrupted
    def reduce_scatter(
        self,
        shard: torch.Tensor,
        full: torch.Tensor,
        *,
        counts: Sequence[int] | None = None,
        tag: str = "",
    ) -> Handle:
        """Sum this rank's slice of every rank's `full` into `shard`, which may be that slice."""
        op = self._describe("reduce_scatter", full, "full", counts, tag)
        check_tensor(shard, "shard", self.device)
        check_shard(shard, full, op, self.rank)
        return self._reduce_scatter(shard, full, op)

    @_aborts_if_interrupted
    def reduce_scatter_with(
        self,
        add_up: AddUp,
        full: torch.Tensor,
        *,
        counts: Sequence[int] | None = None,
        tag: str = "",
    ) -> Handle:
        """A `reduce_scatter` whose sum this rank forms itself. Peers may call either.

        By the end of the wait, `add_up` has been called once with this rank's slice of each peer's
        `full`, flat, starting with the next rank's. It may read them until it returns, and must not
        communicate. This rank's slice of its own `full` is neither read nor written.
        """
        op = self._describe("reduce_scatter", full, "full", counts, tag)
        if not callable(add_up):
            raise TypeError(f"`add_up` must be a function, not {type(add_up).__name__}.")
        return self._reduce_scatter_with(add_up, full, op)

    @_aborts_if_interrupted
    def all_to_all(
        self,
        received: torch.Tensor,
        full: torch.Tensor,
        *,
        counts: Sequence[int] | None = None,
        tag: str = "",
    ) -> Handle:
        """Fill `received` with this rank's slice of every rank's `full`, in rank order.

        That is a `reduce_scatter` without the sum. The two buffers must not overlap.
        """
        op = self._describe("all_to_all", full, "full", counts, tag)
        check_tensor(received, "received", self.device)
        check_received(received, full, op, self.rank)
        return self._all_to_all(received, full, op)

    @_aborts_if_interrupted
    def all_reduce(self, tensor: torch.Tensor, *, tag: str = "") -> Handle:
        """Sum `tensor` over the ranks in place. Every rank gets the same bits."""
        return self._all_reduce(tensor, self._describe("all_reduce", tensor, "tensor", None, tag))

    @_aborts_if_interrupted
    def exchange(self, payload: bytes, *, tag: str = "") -> list[bytes]:
        """Every rank's `payload`, by rank. Blocks on peers' hosts, never on the device."""
        self._check_usable()
        if not isinstance(payload, bytes | bytearray):
            raise TypeError(f"`payload` must be bytes, not {type(payload).__name__}. Encode it.")
        return self._exchange(bytes(payload), make_header("exchange", tag))

    def discard(self, tensor: torch.Tensor) -> None:  # noqa: B027
        """A hint that nobody will read the present contents of `tensor` again."""

    def abort(self, reason: str) -> None:
        """Break the backend, so that peers waiting for this rank raise with `reason`.

        Never waits for a peer, and never raises. The first reason stands.
        """
        self._leave(f"The {self.name} backend is broken by an earlier error: {reason}", str(reason))

    def close(self) -> None:
        """Release the backend without waiting for peers. Allocated memory stays valid."""
        if not self._closed and os.getpid() == self._pid:
            self._closed = True
            self._leave(f"The {self.name} backend is closed. Open another.", None)
            self._close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._fail(error)
        self.close()

    def _describe(
        self, kind: str, whole: torch.Tensor, role: str, counts: Sequence[int] | None, tag: str
    ) -> Operation:
        if self._failure is not None:
            raise CommunicationError(self._failure)
        check_tensor(whole, role, self.device)
        counts = None if counts is None else tuple(counts)
        return describe(kind, whole.numel(), whole.dtype, counts, self.world_size, tag)

    def _check_usable(self) -> None:
        if self._failure is not None:
            raise CommunicationError(self._failure)

    def _fail(self, error: _Error) -> _Error:
        """Abort because of `error`, and return it for the caller to raise."""
        # A rank without peers cannot fall out of step, so it goes on after a signal. The faults of
        # transports are all RuntimeErrors.
        if self.world_size > 1 or isinstance(error, RuntimeError):
            self.abort(_errors.describe(error))
        return error

    def _leave(self, failure: str, reason: str | None) -> None:
        if self._failure is not None:
            return
        self._failure = failure
        # A forked data-loader worker has a copy of this object, but does not speak for the rank.
        if os.getpid() == self._pid:
            # Telling peers is a courtesy: they notice a silent rank too, only later.
            with contextlib.suppress(Exception):
                self._notify_peers(reason)

    @abstractmethod
    def _open(self) -> None:
        """Connect to the peers. Collective. If it raises on one rank, opening fails on all."""

    def _reserve(self, sizes_in_bytes: tuple[int, ...]) -> None:  # noqa: B027
        """Size a fixed heap. Backends without one have nothing to do."""

    def _register(self) -> None:  # noqa: B027
        """Register memory. Backends that need no registration have nothing to do."""

    def _union(self, mask: int, digest: bytes, header: bytes) -> int | None:
        """The OR of all ranks' masks, or None if their digests differ. For `Control.union`."""
        values = set(self._exchange(_masks.pack(mask, digest), header))
        return _masks.unpack(functools.reduce(_masks.merge, values))

    def _reduce_scatter_with(self, add_up: AddUp, full: torch.Tensor, op: Operation) -> Handle:
        """For backends that set `maps_peers`."""
        raise TypeError(
            f"The {self.name} backend does not map its peers' memory (see `maps_peers`). "
            "Use reduce_scatter."
        )

    def _coalesce(
        self, kind: str, wholes: Sequence[torch.Tensor], shards: Sequence[torch.Tensor], tag: str
    ) -> Handle:
        """Check and launch as one the collectives of a `DBuffer`'s even, non-empty lanes."""
        raise NotImplementedError

    def _all_to_all(self, received: torch.Tensor, full: torch.Tensor, op: Operation) -> Handle:
        raise TypeError(
            f"The {self.name} backend has no all_to_all. Use reduce_scatter, or the torch backend."
        )

    @abstractmethod
    def _allocate(self, nbytes: int, header: bytes) -> torch.Tensor:
        """An aligned uint8 vector, once ranks have agreed on `header`."""

    @abstractmethod
    def _all_gather(self, output: torch.Tensor, shard: torch.Tensor, op: Operation) -> Handle: ...

    @abstractmethod
    def _reduce_scatter(self, shard: torch.Tensor, full: torch.Tensor, op: Operation) -> Handle: ...

    @abstractmethod
    def _all_reduce(self, tensor: torch.Tensor, op: Operation) -> Handle: ...

    @abstractmethod
    def _exchange(self, payload: bytes, header: bytes) -> list[bytes]: ...

    @abstractmethod
    def _notify_peers(self, reason: str | None) -> None:
        """Say, without blocking, that this rank aborted for `reason`, or closed if that is None."""

    @abstractmethod
    def _close(self) -> None:
        """Release everything but allocated memory. Also called after a failed `_open`."""
