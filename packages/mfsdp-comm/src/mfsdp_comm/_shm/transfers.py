"""Moving the data. Buffers are raw addresses; the queue keeps their tensors alive.

Where every rank's buffer is at the same place in one segment, a rank reads its peers' directly,
`stride` bytes apart. Otherwise the data passes through the control block.
"""

from collections.abc import Callable, Iterator, Sequence
from ctypes import memmove
from functools import partial

import torch

from mfsdp_comm._backend import AddUp
from mfsdp_comm._operation import Operation
from mfsdp_comm._shm.control_block import PHASE, STAGE_BYTES, ControlBlock
from mfsdp_comm._shm.memory import view

# A transfer yields whenever it must wait for every peer's (word, target), so it never blocks.
Steps = Iterator[tuple[int, int]]

_ACCUMULATOR_NUMEL = 1 << 15


class Route:
    """An operation on particular addresses. Steady steps repeat these, so routes are cached.

    `stride` is that of the segment which holds `whole`, or None for other memory.
    """

    def __init__(
        self, control: ControlBlock, op: Operation, whole: int, shard: int, stride: int | None
    ) -> None:
        self._control, self._op, self._whole, self._shard = control, op, whole, shard
        # Alone, a rank has nothing to stage.
        self._direct = stride is not None or not control.peers
        size = op.dtype.itemsize
        self._own = whole + op.offsets[control.rank] * size
        self._sum: Callable[[], object] | None = None
        distances = [(peer - control.rank) * (stride or 0) for peer in control.peers]
        slices = [(whole + op.offsets[p] * size, op.counts[p] * size) for p in control.peers]
        self._addends = [self._own + distance for distance in distances]
        self._copies = [
            (here, here + distance, nbytes)
            for (here, nbytes), distance in zip(slices, distances, strict=True)
        ]

    def gather(self, index: int, same_place: bool) -> Steps | None:
        """Fill the peers' slices of the whole buffer; this rank's is already there."""
        if not (same_place and self._direct):
            return gather_staged(self._control, self._whole, self._op)
        for destination, source, nbytes in self._copies:
            memmove(destination, source, nbytes)
        return None

    def gather_from_shards(self, note: bytes, stride: int) -> Callable[[int, bool], Steps | None]:
        """A `gather` that reads the peers' separate shards, if all post this same `note`.

        Their slices hold the same data, but have just been written: reading those would pull
        every line out of a peer's cache, and its next write would have to pull it back.
        """
        control = self._control
        copies = [
            (destination, self._shard + (peer - control.rank) * stride, nbytes)
            for (destination, _, nbytes), peer in zip(self._copies, control.peers, strict=True)
        ]

        def gather(index: int, same_place: bool) -> Steps | None:
            if not (same_place and self._direct and control.all_posted(index, note)):
                return self.gather(index, same_place)
            for destination, source, nbytes in copies:
                memmove(destination, source, nbytes)
            return None

        return gather

    def reduce(self, index: int, same_place: bool) -> Steps | None:
        """Sum this rank's slice of every rank's whole buffer into the shard."""
        op = self._op
        if not (same_place and self._direct):
            return _reduce_staged(self._control, self._shard, self._whole, op)
        if self._sum is None:
            numel = op.counts[self._control.rank]
            self._sum = _summation(self._shard, self._own, self._addends, numel, op.dtype)
        self._sum()
        return None

    def reduce_with(self, add_up: AddUp, index: int, same_place: bool) -> Steps | None:
        """Like `reduce` to peers, but `add_up` does the arithmetic here."""
        op, numel = self._op, self._op.counts[self._control.rank]
        if not (same_place and self._direct):
            return _reduce_staged_with(self._control, add_up, self._whole, op)
        # A view cannot be empty.
        add_up([view(address, numel or 1, op.dtype)[:numel] for address in self._addends])
        return None

    def reduce_then_gather(self, index: int, same_place: bool) -> Steps:
        """Each element is summed by one rank and copied by the rest, so all get the same bits."""
        # Staging has barriers of its own. Without it, we must wait for the peers' sums.
        yield from self.reduce(index, same_place) or _barrier(self._control)
        yield from self.gather(index, same_place) or ()


def _barrier(control: ControlBlock) -> Steps:
    phase = control.own_words[PHASE] + 1
    control.own_words[PHASE] = phase
    while not control.reached(PHASE, phase):
        yield PHASE, phase


def _pieces(op: Operation, piece_bytes: int) -> Iterator[tuple[int, list[int]]]:
    """Cut every slice into pieces: each round's byte offset in the slices, and sizes by rank."""
    sizes = [count * op.dtype.itemsize for count in op.counts]
    for start in range(0, max(sizes), piece_bytes):
        yield start, [max(0, min(size - start, piece_bytes)) for size in sizes]


def gather_staged(control: ControlBlock, whole: int, op: Operation) -> Steps:
    rank = control.rank
    slices = [whole + offset * op.dtype.itemsize for offset in op.offsets]
    for start, sizes in _pieces(op, STAGE_BYTES):
        phase = control.own_words[PHASE]
        memmove(control.stage(rank, phase), slices[rank] + start, sizes[rank])
        yield from _barrier(control)
        for peer in control.peers:
            memmove(slices[peer] + start, control.stage(peer, phase), sizes[peer])


def _scatter_staged(
    control: ControlBlock, whole: int, op: Operation, receive: Callable[[int, int, list[int]], None]
) -> Steps:
    """`receive` gets each piece of this rank's slice: byte offset, size, and address by peer."""
    rank = control.rank
    slices = [whole + offset * op.dtype.itemsize for offset in op.offsets]
    piece_bytes = STAGE_BYTES // len(slices) // 64 * 64
    for start, sizes in _pieces(op, piece_bytes):
        phase = control.own_words[PHASE]
        stage = control.stage(rank, phase)
        for peer in control.peers:
            memmove(stage + peer * piece_bytes, slices[peer] + start, sizes[peer])
        yield from _barrier(control)
        others = [control.stage(peer, phase) + rank * piece_bytes for peer in control.peers]
        receive(start, sizes[rank], others)


def _reduce_staged(control: ControlBlock, shard: int, whole: int, op: Operation) -> Steps:
    own = whole + op.offsets[control.rank] * op.dtype.itemsize

    def add(start: int, nbytes: int, others: list[int]) -> None:
        _summation(shard + start, own + start, others, nbytes // op.dtype.itemsize, op.dtype)()

    return _scatter_staged(control, whole, op, add)


def _reduce_staged_with(control: ControlBlock, add_up: AddUp, whole: int, op: Operation) -> Steps:
    numel = op.counts[control.rank]
    addends = [torch.empty(numel, dtype=op.dtype, device="cpu") for _ in control.peers]

    def collect(start: int, nbytes: int, others: list[int]) -> None:
        for addend, address in zip(addends, others, strict=True):
            memmove(addend.data_ptr() + start, address, nbytes)

    yield from _scatter_staged(control, whole, op, collect)
    add_up(addends)


def _summation(
    result: int, own: int, others: Sequence[int], numel: int, dtype: torch.dtype
) -> Callable[[], object]:
    """A function that adds up the vectors at `own` and `others`. `result` may be `own`."""
    if not (numel and others):
        return partial(memmove, result, own, numel * dtype.itemsize)
    total, *terms = (view(address, numel, dtype) for address in (result, own, *others))
    if len(terms) == 2:
        return partial(torch.add, terms[0], terms[1], out=total)
    halves = dtype in (torch.bfloat16, torch.float16)
    return partial(_sum_in_float32 if halves else _sum_in_place, total, terms)


def _sum_in_place(total: torch.Tensor, terms: Sequence[torch.Tensor]) -> None:
    torch.add(terms[0], terms[1], out=total)
    for term in terms[2:]:
        total.add_(term)


def _sum_in_float32(total: torch.Tensor, terms: Sequence[torch.Tensor]) -> None:
    """Round once rather than after each term, in pieces that stay in the cache."""
    for start in range(0, total.numel(), _ACCUMULATOR_NUMEL):
        piece = slice(start, start + _ACCUMULATOR_NUMEL)
        accumulator = terms[0][piece].float()
        for term in terms[1:]:
            accumulator.add_(term[piece])
        total[piece] = accumulator
