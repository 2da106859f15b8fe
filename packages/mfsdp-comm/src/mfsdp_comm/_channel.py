"""Small host-side messages between the ranks of a group, over a gloo context of our own.

Gloo cannot say whether a receive has finished, and a wait that times out kills the context. So
receives are posted ahead into zeroed buffers, every message ends in a non-zero byte, and we poll
that byte. A wait can then watch all peers at once, and name the one that fails it.
"""

import contextlib
import os
import struct
import time
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from mfsdp_comm import _errors
from mfsdp_comm._operation import MAX_HEADER_BYTES
from mfsdp_comm._patience import Patience
from mfsdp_comm._torch_compat import is_fake, new_side_group

_INLINE_BYTES = 512
_FRAME = struct.Struct(f"<HQ{MAX_HEADER_BYTES}s{_INLINE_BYTES}s")  # Two lengths, header, payload.
_NOTICE = struct.Struct("<?2047s")  # Whether the rank aborted or merely closed, and its reason.
_FRAME_TAG, _OVERFLOW_TAG, _NOTICE_TAG, _PROBE_TAG = range(4)
_SPIN_SECONDS = 0.0005
# A peer may leave just after an operation that is about to finish here as well.
_GRACE_SECONDS = 1.0
_DELIVERY_SECONDS = 0.1

# A forked child, such as a data loader's worker, must never destroy its copy of a gloo context:
# that joins threads which it does not have. So it holds every channel for good.
_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()
_inherited: "list[Channel]" = []
os.register_at_fork(after_in_child=lambda: _inherited.extend(_channels))


class _Incoming:
    """A posted receive. Gloo's thread writes `_buffer` until the last byte is set."""

    def __init__(self, gloo: Any, peer: int, tag: int, nbytes: int) -> None:
        self._buffer = bytearray(nbytes + 1)
        self._work = None
        # A lost peer is no fault until its message is needed; the wait for it then names it.
        with contextlib.suppress(RuntimeError):
            self._work = gloo.recv([torch.frombuffer(self._buffer, dtype=torch.uint8)], peer, tag)

    @property
    def arrived(self) -> bool:
        return self._buffer[-1] != 0

    def read(self) -> bytes:
        work, self._work = self._work, None  # A second wait would block.
        if work is not None:
            work.wait()
        return bytes(self._buffer[:-1])


class Channel:
    """Blocking exchanges of bytes, and a last word for when a rank leaves. Opening is collective.

    After an error the channel is out of step with its peers, and must not be used again.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._rank = group.rank()
        self._global_ranks = dist.get_process_group_ranks(group)
        alone = group.size() == 1 or is_fake(group)
        self._peers = [] if alone else [p for p in range(group.size()) if p != self._rank]
        self._gloo = None if alone else _connect(group)
        self._frames = self._expect(_FRAME_TAG, _FRAME.size)
        self._notices = self._expect(_NOTICE_TAG, _NOTICE.size)
        # Dropping a send loses it, so each is held until it is known to have left.
        self._sends: list[Any] = []
        self._notified = False
        self._reason_delivered = 0.0
        _channels.add(self)

    def exchange(self, payload: bytes, header: bytes, *, compare: bool = True) -> list[bytes]:
        """Every rank's payload. With `compare`, all ranks must give the same header."""
        payloads = [payload] * len(self._global_ranks)
        if not self._peers:
            return payloads
        self._send(_FRAME_TAG, _FRAME.pack(len(header), len(payload), header, payload))
        frames = self._receive(self._frames, header)
        self._frames = self._expect(_FRAME_TAG, _FRAME.size)
        self._flush()

        headers = dict.fromkeys(self._global_ranks, header)
        overflows = {}
        for peer, frame in frames.items():
            header_size, size, padded_header, inline = _FRAME.unpack(frame)
            headers[self._global_ranks[peer]] = padded_header[:header_size]
            payloads[peer] = inline[:size]
            if size > _INLINE_BYTES:
                overflows[peer] = size - _INLINE_BYTES
        if compare and len(set(headers.values())) > 1:
            raise _errors.mismatch(headers)
        for peer, rest in self._exchange_overflow(payload, overflows, header).items():
            payloads[peer] += rest
        return payloads

    def notify(self, reason: str | None) -> None:
        """Tell peers, once, that this rank aborted for `reason`, or closed if that is None."""
        if not self._notified:
            self._notified = True
            text = (reason or "").encode(errors="backslashreplace")
            self._send(_NOTICE_TAG, _NOTICE.pack(reason is not None, text))
            if reason is not None and self._peers:
                self._reason_delivered = time.monotonic() + _DELIVERY_SECONDS

    def linger(self) -> None:
        """Call before dropping the channel: a reason that is still on its way would be lost."""
        time.sleep(max(self._reason_delivered - time.monotonic(), 0))

    def raise_if_aborted(self, header: bytes) -> None:
        for peer, reason in self._departures(self._peers).items():
            if reason is not None:
                raise _errors.peer_left(self._global_ranks[peer], reason, header)

    def raise_if_lost(self, peers: Iterable[int], header: bytes) -> None:
        """Raise if any of `peers` has closed its connection without a word."""
        lost = [p for p in peers if not self._connected(p) and not self._notices[p].arrived]
        if lost:
            raise _errors.peer_gone([self._global_ranks[peer] for peer in lost], header)

    def explain(self, error: Exception, header: bytes) -> _errors.CommunicationError:
        """Name the ranks behind a failed torch collective: those that are lost, else silent."""
        failure = f"torch.distributed failed in {_errors.readable(header)}"
        try:
            time.sleep(0.1)  # A dying process closes its connections one by one.
            self.raise_if_lost(self._peers, header)
        except _errors.PeerLeftError as lost:
            return lost
        # Peers that are still running meet the same failure, and say so too.
        self.notify(f"{failure}: {error}")
        time.sleep(_GRACE_SECONDS)
        if silent := [self._global_ranks[peer] for peer in self._missing(self._notices)]:
            failure += f", with no word from {_errors.name_ranks(silent)}"
        return _errors.CommunicationError(f"{failure}: {error}")

    def _exchange_overflow(
        self, payload: bytes, sizes: dict[int, int], header: bytes
    ) -> dict[int, bytes]:
        incoming = {p: _Incoming(self._gloo, p, _OVERFLOW_TAG, size) for p, size in sizes.items()}
        if len(payload) > _INLINE_BYTES:
            self._send(_OVERFLOW_TAG, payload[_INLINE_BYTES:])
        received = self._receive(incoming, header)
        self._flush()
        return received

    def _expect(self, tag: int, nbytes: int) -> dict[int, _Incoming]:
        return {peer: _Incoming(self._gloo, peer, tag, nbytes) for peer in self._peers}

    def _send(self, tag: int, message: bytes) -> None:
        tensor = torch.frombuffer(bytearray(message + b"\x01"), dtype=torch.uint8)
        gloo: Any = self._gloo
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):  # The wait for its answer names a lost peer.
                self._sends.append(gloo.send([tensor], peer, tag))

    def _flush(self) -> None:
        """Wait until our messages have left, so that this process may exit without losing them."""
        sends, self._sends = self._sends, []
        for send in sends:
            with contextlib.suppress(RuntimeError):  # The next exchange names a lost peer.
                send.wait()

    def _receive(self, incoming: dict[int, _Incoming], header: bytes) -> dict[int, bytes]:
        patience = Patience(self._group, _SPIN_SECONDS)
        while missing := self._missing(incoming):
            try:
                self._check(missing, patience, header)
            except _errors.CommunicationError:
                # A peer's last message can arrive between our look for it and its departure.
                if missing == self._missing(incoming):
                    raise
        return {peer: message.read() for peer, message in incoming.items()}

    def _check(self, missing: list[int], patience: Patience, header: bytes) -> None:
        check_due = patience.pause()
        departures = self._departures(missing)
        if departures or check_due:
            # A lost peer is the likely reason for any other's departure, so it is named first.
            self.raise_if_lost(missing, header)
        for peer, reason in departures.items():
            raise _errors.peer_left(self._global_ranks[peer], reason, header)
        if check_due and (timeout := patience.expired_timeout()):
            raise _errors.stalled([self._global_ranks[peer] for peer in missing], header, timeout)
        if check_due and patience.waited > _GRACE_SECONDS:
            self.raise_if_aborted(header)

    @staticmethod
    def _missing(incoming: dict[int, _Incoming]) -> list[int]:
        return [peer for peer, message in incoming.items() if not message.arrived]

    def _departures(self, peers: Iterable[int]) -> dict[int, str | None]:
        departures = {}
        for peer in peers:
            if self._notices[peer].arrived:
                aborted, text = _NOTICE.unpack(self._notices[peer].read())
                departures[peer] = _errors.readable(text.rstrip(b"\0")) if aborted else None
        return departures

    def _connected(self, peer: int) -> bool:
        """Posting a receive that nobody answers is harmless, and fails on a closed connection."""
        gloo: Any = self._gloo
        try:
            gloo.recv([torch.empty(1, dtype=torch.uint8, device="cpu")], peer, _PROBE_TAG)
        except RuntimeError:
            return False
        return True


def _connect(group: dist.ProcessGroup) -> Any:
    try:
        return new_side_group(group)
    except RuntimeError as error:
        raise _errors.CommunicationError(
            "Could not connect the group's ranks over gloo. Every rank must open the backend; "
            f"between hosts, GLOO_SOCKET_IFNAME may have to name the network interface. {error}"
        ) from error
