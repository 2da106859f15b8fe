"""Moves a communicator's data between processes. Each call blocks until it is done.

These are plain sockets, since gloo's threads spin when ranks outnumber cores.
"""

import pickle
import selectors
import socket
import tempfile
from pathlib import Path

import torch

_LENGTH_BYTES = 8


class Stuck(Exception):
    """A peer has died, never came, or runs another operation. NCCL would wait for good."""


class Wire:
    def __init__(self, store, rank, size, timeout):
        self._rank, self._size, self._peers = rank, size, {}
        # Counted in the store, which can outlive a group and keeps its old keys.
        prefix = f"simcl/{store.add(f'simcl/generation/{rank}', 1)}"
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(Path(folder, "socket")))
            listener.listen(size)
            listener.settimeout(timeout.total_seconds())
            store.set(f"{prefix}/{rank}", listener.getsockname())
            for peer in range(rank):
                self._peers[peer] = socket.socket(socket.AF_UNIX)
                self._peers[peer].connect(store.get(f"{prefix}/{peer}"))
                self._peers[peer].sendall(bytes([rank]))
            for _ in range(rank + 1, size):
                connection, _ = listener.accept()
                self._peers[connection.recv(1)[0]] = connection
        for connection in self._peers.values():
            connection.setblocking(False)

    def share(self, label, tensors, patience):
        """Each rank's tensors, flat. `label` must be equal on all."""
        ours = _encode(label, tensors)
        messages = self._exchange(dict.fromkeys(self._peers, ours), self._peers, patience)
        return [_decode(label, messages.get(rank, ours)) for rank in range(self._size)]

    def send_and_receive(self, sends, receives, patience):
        """Both are lists of (peer, tensor). Returns what arrived, flat and in that order."""
        outgoing = {peer: _encode("send", _of(peer, sends)) for peer, _ in sends}
        messages = self._exchange(outgoing, {peer for peer, _ in receives}, patience)
        arrived = {peer: _decode("send", message) for peer, message in messages.items()}
        for peer, tensors in arrived.items():
            if [each.nbytes for each in tensors] != [each.nbytes for each in _of(peer, receives)]:
                raise Stuck
        return [arrived[peer].pop(0).view(tensor.dtype) for peer, tensor in receives]

    def _exchange(self, outgoing, senders, patience):
        unsent = {peer: memoryview(message) for peer, message in outgoing.items()}
        received = {peer: bytearray() for peer in senders}
        while True:
            with selectors.PollSelector() as selector:
                for peer, connection in self._peers.items():
                    events = selectors.EVENT_WRITE * bool(unsent.get(peer))
                    events |= selectors.EVENT_READ * bool(
                        peer in received and _missing(received[peer])
                    )
                    if events:
                        selector.register(connection, events, peer)
                if not selector.get_map():
                    return received
                if not (ready := selector.select(patience.total_seconds())):
                    raise Stuck
            try:
                for (connection, _, _, peer), events in ready:
                    if events & selectors.EVENT_WRITE:
                        unsent[peer] = unsent[peer][connection.send(unsent[peer]) :]
                    if events & selectors.EVENT_READ:
                        if not (part := connection.recv(min(_missing(received[peer]), 1 << 20))):
                            raise Stuck
                        received[peer] += part
            except OSError as error:
                raise Stuck from error


def _of(peer, pairs):
    return [tensor for theirs, tensor in pairs if theirs == peer]


def _missing(message):
    if len(message) < _LENGTH_BYTES:
        return _LENGTH_BYTES - len(message)
    return _LENGTH_BYTES + int.from_bytes(message[:_LENGTH_BYTES], "little") - len(message)


def _encode(label, tensors):
    contents = [(each.dtype, _as_bytes(each)) for each in tensors]
    body = pickle.dumps((label, contents))
    return len(body).to_bytes(_LENGTH_BYTES, "little") + body


def _as_bytes(tensor):
    flat = tensor.contiguous().view(-1)
    return bytearray(flat.view(torch.uint8).numpy()) if tensor.numel() else b""


def _decode(label, message):
    theirs, contents = pickle.loads(message[_LENGTH_BYTES:])
    if theirs != label:
        raise Stuck
    return [
        torch.frombuffer(values, dtype=dtype)
        if values
        else torch.empty(0, dtype=dtype, device="cpu")
        for dtype, values in contents
    ]
