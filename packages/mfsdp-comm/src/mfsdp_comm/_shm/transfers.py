"""Moving the data. Buffers are raw addresses; the queue keeps their tensors alive.

Where every rank's buffer is at the same place in one segment, a rank reads its peers' directly,
`stride` bytes apart. Otherwise (`stride` is None) the data passes through the control block.
"""

from collections.abc import Iterator, Sequence
from ctypes import memmove

import torch

from mfsdp_comm._operation import Operation
from mfsdp_comm._shm.control import PHASE, STAGE_BYTES, Control
from mfsdp_comm._shm.memory import view

# A transfer yields whenever it must wait for every peer's (word, target), so it never blocks.
Steps = Iterator[tuple[int, int]]

_ACCUMULATOR_NUMEL = 1 << 15


def gather(control: Control, whole: int, stride: int | None, op: Operation) -> Steps:
    """Fill the peers' slices of `whole`; this rank's is already there."""
    if stride is None:
        yield from _gather_staged(control, whole, op)
        return
    size = op.dtype.itemsize
    for peer in control.peers:
        here = whole + op.offsets[peer] * size
        memmove(here, here + (peer - control.rank) * stride, op.counts[peer] * size)


def reduce(control: Control, shard: int, whole: int, stride: int | None, op: Operation) -> Steps:
    """Sum this rank's slice of every rank's `whole` into `shard`."""
    if stride is None:
        yield from _reduce_staged(control, shard, whole, op)
        return
    own = whole + op.offsets[control.rank] * op.dtype.itemsize
    others = [own + (peer - control.rank) * stride for peer in control.peers]
    _sum(shard, own, others, op.counts[control.rank], op.dtype)


def reduce_then_gather(control: Control, whole: int, stride: int | None, op: Operation) -> Steps:
    """Each element is summed by one rank and copied by the rest, so all get the same bits."""
    shard = whole + op.offsets[control.rank] * op.dtype.itemsize
    yield from reduce(control, shard, whole, stride, op)
    if stride is not None:
        yield from _barrier(control)
    yield from gather(control, whole, stride, op)


def _barrier(control: Control) -> Steps:
    phase = control.own_words[PHASE] + 1
    control.own_words[PHASE] = phase
    while not control.reached(PHASE, phase):
        yield PHASE, phase


def _pieces(op: Operation, piece_bytes: int) -> Iterator[tuple[int, list[int]]]:
    """Cut every slice into pieces: each round's byte offset in the slices, and sizes by rank."""
    sizes = [count * op.dtype.itemsize for count in op.counts]
    for start in range(0, max(sizes), piece_bytes):
        yield start, [max(0, min(size - start, piece_bytes)) for size in sizes]


def _gather_staged(control: Control, whole: int, op: Operation) -> Steps:
    rank = control.rank
    slices = [whole + offset * op.dtype.itemsize for offset in op.offsets]
    for start, sizes in _pieces(op, STAGE_BYTES):
        phase = control.own_words[PHASE]
        memmove(control.stage(rank, phase), slices[rank] + start, sizes[rank])
        yield from _barrier(control)
        for peer in control.peers:
            memmove(slices[peer] + start, control.stage(peer, phase), sizes[peer])


def _reduce_staged(control: Control, shard: int, whole: int, op: Operation) -> Steps:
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
        numel = sizes[rank] // op.dtype.itemsize
        _sum(shard + start, slices[rank] + start, others, numel, op.dtype)


def _sum(result: int, own: int, others: Sequence[int], numel: int, dtype: torch.dtype) -> None:
    """Add up the vectors at `own` and `others`. `result` may be `own`."""
    if not numel:
        return
    if not others:
        memmove(result, own, numel * dtype.itemsize)
        return
    total = view(result, numel, dtype)
    if len(others) > 1 and dtype in (torch.bfloat16, torch.float16):
        _sum_in_float32(total, [view(address, numel, dtype) for address in (own, *others)])
        return
    torch.add(view(own, numel, dtype), view(others[0], numel, dtype), out=total)
    for other in others[1:]:
        total.add_(view(other, numel, dtype))


def _sum_in_float32(total: torch.Tensor, terms: Sequence[torch.Tensor]) -> None:
    """Round once rather than after each term, in pieces that stay in the cache."""
    for start in range(0, total.numel(), _ACCUMULATOR_NUMEL):
        piece = slice(start, start + _ACCUMULATOR_NUMEL)
        accumulator = terms[0][piece].float()
        for term in terms[1:]:
            accumulator.add_(term[piece])
        total[piece] = accumulator
