"""What `nccl` and `rccl_sdma` share: slabs, their registration, and the rule of equal offsets."""

import socket
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from mfsdp_comm import CommunicationError, Handle, Operation, TorchBackend

from mfsdp_comm_nccl import _compat as compat
from mfsdp_comm_nccl import _environment
from mfsdp_comm_nccl._environment import Variable
from mfsdp_comm_nccl._slab import Slab, aligned

_ORDINARY = "in ordinary memory"


class SymmetricBackend(TorchBackend):
    """torch.distributed runs the collectives. The library speeds up those in registered memory."""

    _vendor: ClassVar[str]
    _library: ClassVar[str]
    _oldest_library: ClassVar[tuple[int, int]]

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        nccl = compat.nccl_of(group)
        if nccl is None:
            raise CommunicationError(
                f"the process group ({dist.get_backend_config(group)}) does not use "
                f"{self._library}. Initialize it with 'nccl' or 'cpu:gloo,cuda:nccl'."
            )
        self._nccl = nccl
        self._mode = _environment.registration_mode()
        self._slabs: list[Slab] = []  # In the order of their making, which all ranks share.
        self._reserved = 0  # Bytes that were announced and are not yet allocated.
        self._aborted = False
        # How `register` registers the memory with each group. Opening decides it for our own.
        self._kinds: dict[dist.ProcessGroup, str] = {}
        _environment.provide(self._variables(), nccl_has_started=compat.nccl_has_started())

    @classmethod
    def unavailable_reason(cls, device: torch.device) -> str | None:
        vendor, version = compat.gpu_vendor(), compat.nccl_version()
        if vendor != cls._vendor:
            instead = {"NVIDIA": "'nccl'", "AMD": "'rccl_sdma' or 'mori'", None: "'auto'"}[vendor]
            found = f"{vendor}'s" if vendor else "none"
            return (
                f"{cls.name} needs an {cls._vendor} GPU, and torch {torch.__version__} finds "
                f"{found}. Use {instead}, or check the driver and the build of torch."
            )
        if device.type != compat.DEVICE_TYPE:
            return f"{cls.name} serves GPUs, not {device}. Use a 'cuda' mesh or device."
        if version is None or version < cls._oldest_library:
            return (
                f"{cls.name} needs {cls._library} {dotted(cls._oldest_library)} or later, and "
                f"torch has {dotted(version)}. Install a newer build of torch."
            )
        for name in ("NCCL_CUMEM_ENABLE", "NCCL_WIN_ENABLE"):
            if _environment.is_on(name) is False:
                return f"{name}=0 makes registration succeed and do nothing. Set it to 1."
        return _environment.registration_mode_problem()

    @classmethod
    def diagnose(cls, device: torch.device) -> dict[str, str]:
        facts = {cls._library: dotted(compat.nccl_version()), **_environment.report()}
        if compat.gpu_vendor() is not None:
            gpus = range(compat.cuda.device_count())
            linked = all(
                compat.cuda.can_device_access_peer(a, b) for a in gpus for b in gpus if a != b
            )
            facts["peer access between all GPUs"] = "yes" if linked else "no"
        return facts

    def registration_kind(self, group: dist.ProcessGroup | None = None) -> str:
        group = self.group if group is None else group
        return self._kinds.get(group, "none") if self.registered else "none"

    def step_finished(self) -> None:
        if self._mode == "auto":
            self.register()

    def abort(self, reason: str) -> None:
        self._aborted = True
        super().abort(reason)

    def _open(self) -> None:
        super()._open()
        self.exchange(b"", tag=f"opening {self.name} with {self._mode} registration")
        self._connect(self.group)

    def _connect(self, group: dist.ProcessGroup) -> None:
        """Registration needs the group's communicator, which the first collective creates."""
        dist.all_reduce(torch.zeros(1, device=self.device), group=group)

    def _count_nodes(self) -> int:
        return len(set(self.exchange(socket.gethostname().encode(), tag="host names")))

    def _reserve(self, sizes_in_bytes: tuple[int, ...]) -> None:
        total = sum(map(aligned, sizes_in_bytes))
        self.exchange(b"", tag=f"reserve of {total} bytes")
        self._reserved += total

    def _allocate(self, nbytes: int, header: bytes) -> torch.Tensor:
        idle = self._exchange(bytes(not slab.in_use for slab in self._slabs), header)
        if not self._slabs or self._slabs[-1].room < nbytes:
            # Ranks collect garbage at different times, so a slab goes once all are done with it.
            self._release([all(votes) for votes in zip(*idle, strict=True)])
            self._grow(max(aligned(nbytes), self._reserved))
        self._reserved = max(self._reserved - aligned(nbytes), 0)
        return self._slabs[-1].take(nbytes)

    def _grow(self, nbytes: int) -> None:
        self._slabs.append(self._new_slab(nbytes))
        if self.registered:
            self._register()
        else:
            # A rank that ran out of memory stops its peers here.
            self.exchange(b"", tag=f"growth by {nbytes} bytes")

    def _new_slab(self, nbytes: int) -> Slab:
        # Torch empties its cache when its own allocation fails, but not when the library's does.
        compat.cuda.empty_cache()
        try:
            return Slab(self._allocator(), nbytes, self.device)
        except RuntimeError as error:
            free, _ = compat.cuda.mem_get_info(self.device)
            if free >= nbytes:
                raise
            raise torch.OutOfMemoryError(
                f"{self.device} is out of memory: the {self.name} backend needs {nbytes:,} bytes "
                f"in one piece, and {free:,} are free. Shard the model in smaller units."
            ) from error

    def _register(self) -> None:
        # No rank enters the library's blocking call unless all are about to.
        self.exchange(b"", tag="registration")
        compat.cuda.synchronize(self.device)
        for group in self._kinds:
            self._register_with(group)
        self.exchange(b"", tag="end of registration")

    def _register_with(self, group: dist.ProcessGroup) -> None:
        try:
            for slab in self._slabs:
                if group not in slab.groups and not compat.is_destroyed(group):
                    self._register_slab(slab, group)
                    slab.groups.append(group)
        except Exception as error:
            failure = CommunicationError(
                f"{self._library} could not register the {self.name} backend's memory: {error}. "
                "Run with NCCL_DEBUG=WARN for the cause, or use the 'torch' backend."
            )
            raise self._fail(failure) from error

    def _release(self, chosen: list[bool]) -> None:
        if any(chosen):
            compat.cuda.synchronize(self.device)  # Collectives may still be running on them.
        kept = []
        for slab, goes in zip(self._slabs, chosen, strict=True):
            if not goes:
                kept.append(slab)
            elif not any(map(compat.is_destroyed, slab.groups)):  # Otherwise it lasts until exit.
                self._release_slab(slab)
        self._slabs = kept

    def _all_gather(self, output: torch.Tensor, shard: torch.Tensor, op: Operation) -> Handle:
        self._announce_places(op, output, shard)
        return super()._all_gather(output, shard, op)

    def _reduce_scatter(self, shard: torch.Tensor, full: torch.Tensor, op: Operation) -> Handle:
        self._announce_places(op, full, shard)
        return super()._reduce_scatter(shard, full, op)

    def _all_to_all(self, received: torch.Tensor, full: torch.Tensor, op: Operation) -> Handle:
        self._announce_places(op, full, received)
        return super()._all_to_all(received, full, op)

    def _all_reduce(self, tensor: torch.Tensor, op: Operation) -> Handle:
        self._announce_places(op, tensor)
        return super()._all_reduce(tensor, op)

    def _announce_places(
        self, op: Operation, whole: torch.Tensor, shard: torch.Tensor | None = None
    ) -> None:
        """Have ranks compare where their buffers are: symmetric kernels assume it, unchecked."""
        if not self.registered or not whole.numel() or (shard is not None and not op.even):
            return
        place = self._place(whole)
        if shard is not None:
            in_place = shard.data_ptr() == whole.data_ptr() + self.rank * shard.nbytes
            # In ordinary memory, ranks need not agree on whether they work in place.
            if not in_place and (self._place(shard), place) != (_ORDINARY, _ORDINARY):
                place += f", with the shard {self._place(shard)}"
        self._announce(b"%.300s %s" % (op.header, place.encode()))

    def _place(self, tensor: torch.Tensor) -> str:
        for index, slab in enumerate(self._slabs):
            if (offset := slab.offset_of(tensor)) is not None:
                return f"at byte {offset} of registered slab {index}"
        return _ORDINARY

    def _close(self) -> None:
        super()._close()
        # After a fault, kernels that will never finish may still use the slabs, so they are kept.
        if not self._aborted and not compat.is_destroyed(self.group):
            self._release([True] * len(self._slabs))
        self._slabs = []

    @abstractmethod
    def _variables(self) -> Iterable[Variable]:
        """What to set in the environment, unless the user has."""

    @abstractmethod
    def _allocator(self) -> Any | None:
        """The library's allocator, for a MemPool; None for ordinary memory."""

    @abstractmethod
    def _register_slab(self, slab: Slab, group: dist.ProcessGroup) -> None:
        """On our own group this may be collective, and block. On others it is local."""

    @abstractmethod
    def _release_slab(self, slab: Slab) -> None:
        """Undo the registrations and give the memory up. Local."""


def dotted(version: tuple[int, ...] | None) -> str:
    return "none" if version is None else ".".join(map(str, version))
