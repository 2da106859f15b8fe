"""Backends that do the worst the contract allows, so that a missing wait fails on CPU."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mfsdp_comm._backend import Handle
from mfsdp_comm._errors import CommunicationError, readable
from mfsdp_comm._operation import Operation, as_bytes, flat
from mfsdp_comm._torch_backend import TorchBackend

_NAN_BYTE = 0xFF  # Repeated, it is a NaN in every floating-point dtype that has one.


class HostileBackend(TorchBackend):
    """The base of `EarlyBackend` and `LateBackend`: new and discarded memory holds NaNs."""

    name = "hostile"

    def discard(self, tensor: torch.Tensor) -> None:
        if tensor.is_contiguous():
            as_bytes(tensor).fill_(_NAN_BYTE)
        else:
            tensor.data.unsqueeze(-1).view(torch.uint8).fill_(_NAN_BYTE)

    def _allocate(self, nbytes: int, header: bytes) -> torch.Tensor:
        return super()._allocate(nbytes, header).fill_(_NAN_BYTE)


class EarlyBackend(HostileBackend):
    """Finishes each operation as it is issued: inputs must be ready, outputs no longer in use."""

    name = "hostile-early"

    def _issue(self, *arguments: Any) -> Handle:
        handle = super()._issue(*arguments)
        handle.wait()
        return handle


class _Claim(NamedTuple):
    """Memory that an operation owns. It lapses with the storage, whose address may be reused."""

    storage: "weakref.ref[torch.UntypedStorage]"
    start: int
    stop: int
    header: bytes

    def covers(self, tensor: torch.Tensor) -> bool:
        start = tensor.data_ptr()
        return max(start, self.start) < min(start + tensor.nbytes, self.stop)


class LateBackend(HostileBackend):
    """Holds each operation's buffers until the last moment that the contract allows.

    The output, apart from an in-place input, holds NaNs until that very handle is waited for.
    Any write to its buffers before `wait()` raises, even after `wait_readable()`: a transport
    that reads late would have sent the new contents.
    """

    name = "hostile-late"

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group, device)
        self._claims: list[_Claim] = []

    def discard(self, tensor: torch.Tensor) -> None:
        # After a fault, clean-up may discard buffers whose waits can no longer succeed.
        if self.usable and tensor.is_contiguous():
            self._check_unclaimed(tensor, "discard")
        super().discard(tensor)

    # Each collective runs at once, on copies, so that ranks may wait in different orders.

    def _all_gather(self, output: torch.Tensor, shard: torch.Tensor, op: Operation) -> Handle:
        result = torch.empty_like(flat(output))
        super()._all_gather(result, shard, op).wait()
        return self._hold_back(result, output, shard, op)

    def _reduce_scatter(self, shard: torch.Tensor, full: torch.Tensor, op: Operation) -> Handle:
        result = torch.empty_like(flat(shard))
        super()._reduce_scatter(result, full, op).wait()
        return self._hold_back(result, shard, full, op)

    def _all_to_all(self, received: torch.Tensor, full: torch.Tensor, op: Operation) -> Handle:
        result = torch.empty_like(flat(received))
        super()._all_to_all(result, full, op).wait()
        return self._hold_back(result, received, full, op)

    def _all_reduce(self, tensor: torch.Tensor, op: Operation) -> Handle:
        result = flat(tensor).clone()
        super()._all_reduce(result, op).wait()
        return self._hold_back(result, tensor, tensor, op)

    def _hold_back(
        self, result: torch.Tensor, output: torch.Tensor, source: torch.Tensor, op: Operation
    ) -> Handle:
        self._check_unclaimed(output, readable(op.header))
        kept = as_bytes(source).clone()
        as_bytes(output).fill_(_NAN_BYTE)
        as_bytes(source).copy_(kept)
        claims = [
            _Claim(
                weakref.ref(t.untyped_storage()), t.data_ptr(), t.data_ptr() + t.nbytes, op.header
            )
            for t in (output, source)
        ]
        self._claims += claims
        return _LateHandle(self, as_bytes(result), [as_bytes(output), as_bytes(source)], claims)

    def _check_unclaimed(self, tensor: torch.Tensor, writer: str) -> None:
        self._claims = [claim for claim in self._claims if claim.storage() is not None]
        for claim in self._claims:
            if claim.covers(tensor):
                raise self._written_too_soon(claim.header, f"by {writer} ")

    def _release(self, claims: Sequence[_Claim]) -> None:
        released = set(map(id, claims))
        self._claims = [claim for claim in self._claims if id(claim) not in released]

    def _written_too_soon(self, header: bytes, culprit: str = "") -> CommunicationError:
        return self._fail(
            CommunicationError(
                f"On rank {self.global_ranks[self.rank]}, a buffer of {readable(header)} was "
                f"written {culprit}before wait(). Call wait() on its handle first."
            )
        )


class _LateHandle(Handle):
    def __init__(
        self,
        backend: LateBackend,
        result: torch.Tensor,
        buffers: list[torch.Tensor],
        claims: list[_Claim],
    ) -> None:
        self._backend = backend
        self._result: torch.Tensor | None = result
        self._buffers = buffers  # The output comes first.
        self._expected = [buffer.clone() for buffer in buffers]
        self._claims = claims

    def wait_readable(self) -> None:
        if not self._buffers:
            return
        self._backend._check_usable()
        if not all(map(torch.equal, self._buffers, self._expected)):
            raise self._backend._written_too_soon(self._claims[0].header)
        if self._result is not None:
            with torch.inference_mode(self._buffers[0].is_inference()):
                self._buffers[0].copy_(self._result)
            self._result = None
            self._expected = [buffer.clone() for buffer in self._buffers]

    def wait(self) -> None:
        self.wait_readable()
        self._backend._release(self._claims)
        self._buffers, self._expected = [], []
