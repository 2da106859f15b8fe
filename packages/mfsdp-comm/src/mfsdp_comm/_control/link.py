"""Messages to and from one neighbour.

Gloo cannot say whether a receive has finished, and a wait that times out closes every connection.
So receives are posted ahead into zeroed buffers, every message ends in a non-zero byte, and we
poll that byte.
"""

import contextlib
from datetime import timedelta
from typing import Any

import torch

UNANSWERED_TAG = 2**31 - 1


class Message:
    """A posted send or receive. Gloo's thread may use `buffer` until `Link.finish`."""

    __slots__ = ("buffer", "works")

    def __init__(self, buffer: bytearray) -> None:
        self.buffer = buffer
        self.works: list[Any] = []  # Empty if the connection was already closed.

    @property
    def arrived(self) -> bool:
        return self.buffer[-1] != 0


class Link:
    """Several threads may use one link, each with tags of its own."""

    def __init__(self, gloo: Any, peer: int) -> None:
        self.peer = peer
        self.closed = False  # Gloo only tells when we post something.
        self._gloo = gloo
        # A posted message that is dropped blocks the connection for every tag. So the link holds
        # each until it is finished, and for good if its channel fails first.
        self._unfinished: set[Message] = set()

    def send(self, tag: int, content: bytes) -> Message:
        return self._post("send", tag, bytearray(content + b"\x01"))

    def receive(self, tag: int, nbytes: int) -> Message:
        return self._post("recv", tag, bytearray(nbytes + 1))

    def finish(self, message: Message) -> None:
        """Release a receive that has arrived, or a send whose receive the peer has posted."""
        with contextlib.suppress(RuntimeError):  # The next wait for a lost peer names it.
            while message.works:
                message.works[0].wait()
                message.works.clear()
        self._unfinished.discard(message)

    def close(self) -> None:
        """Closes the other links of the same gloo backend too."""
        # The connection goes first, by a wait that times out. If data still came for a dropped
        # buffer, gloo's thread would spin on it for ever, and the process could not exit.
        for work in self.receive(UNANSWERED_TAG, 0).works:
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(milliseconds=1))
        self.closed, self._gloo = True, None
        while self._unfinished:
            self._unfinished.pop().works.clear()

    def _post(self, action: str, tag: int, buffer: bytearray) -> Message:
        message = Message(buffer)
        if not self.closed:
            self._unfinished.add(message)
            tensors = [torch.frombuffer(buffer, dtype=torch.uint8)]
            try:
                # One call into C both posts and stores, so no KeyboardInterrupt can come between.
                message.works.extend(
                    map(getattr(self._gloo, action), [tensors], [self.peer], [tag])
                )
            except RuntimeError:
                self.closed = True
        return message
