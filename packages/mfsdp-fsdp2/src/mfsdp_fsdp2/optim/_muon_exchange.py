"""One all-to-all of pieces of matrices."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping

import torch
import torch.distributed as dist

from .. import _compat as compat

# A piece is known by the peer that it goes to or comes from, and by its matrix's key.
Address = tuple[int, int]
Shapes = Mapping[Address, tuple[int, ...]]


def make_header(plan: object, device: torch.device) -> torch.Tensor:
    """A digest that leads every message. Transports deliver mismatched ones without a word."""
    digest = hashlib.blake2b(repr(plan).encode(), digest_size=8).digest()
    return torch.tensor(list(digest), dtype=torch.bfloat16, device=device)


class Exchange:
    """Starts on construction. It owns both buffers until `finish` has waited."""

    def __init__(
        self,
        outgoing: Mapping[Address, torch.Tensor],
        incoming: Shapes,
        header: torch.Tensor,
        group: dist.ProcessGroup,
    ) -> None:
        shapes = {address: tuple(piece.shape) for address, piece in outgoing.items()}
        self._header = header
        self._sent = _Messages(shapes, header, group.size())
        self._received = _Messages(incoming, header, group.size())
        compat.foreach_copy(self._sent.headers, [header] * group.size())
        for address, piece in outgoing.items():
            self._sent.pieces[address].copy_(piece)
        self._work = dist.all_to_all_single(
            self._received.flat.view(torch.uint8),
            self._sent.flat.view(torch.uint8),
            self._received.nbytes,
            self._sent.nbytes,
            group=group,
            async_op=True,
        )

    def finish(self) -> dict[Address, torch.Tensor]:
        """The incoming pieces. Call it once: the buffers live only as long as those."""
        self._work.wait()
        received = self._received
        del self._work, self._sent, self._received
        compat.assert_without_sync(
            (torch.stack(received.headers) == self._header).all(),
            "Ranks disagree on the matrices in this Muon step. Give the optimizer the same "
            "parameters in the same order, and set a gradient to None on all ranks or on none.",
        )
        return received.pieces


class _Messages:
    """One message for each peer, end to end: a header, then pieces in the order of their keys."""

    def __init__(self, shapes: Shapes, header: torch.Tensor, peers: int) -> None:
        header_shapes = {(peer, -1): tuple(header.shape) for peer in range(peers)}
        ordered = sorted({**header_shapes, **shapes}.items())
        sizes = [math.prod(shape) for _, shape in ordered]
        self.flat = header.new_empty(sum(sizes))
        self.nbytes = [0] * peers
        self.pieces: dict[Address, torch.Tensor] = {}
        for (address, shape), part in zip(ordered, self.flat.split(sizes), strict=True):
            self.pieces[address] = part.view(shape)
            self.nbytes[address[0]] += part.nbytes
        self.headers = [self.pieces.pop(address) for address in header_shapes]
