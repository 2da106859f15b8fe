"""One rank's part of a job: its messages, in rounds. See Note [Planning terms].

Both ends of a connection list its pieces in the same order and cut them into the same messages.
A message's round is (phase, its number on the connection, distance from sender to receiver). All
ranks go through their rounds in that one order, so the earliest unfinished round has been posted
at both ends, and a bounded window of rounds cannot deadlock.
"""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from . import routes
from .boxes import Box, ceil_div, contains, cut, volume
from .job import Job, Kind, Side, join
from .manifest import decode

WAVE = 4
"""Rounds in flight, while as many more are packed."""
WINDOW = 2 * WAVE
"""Rounds under way. Each has one staging slot to send from and one to receive into."""
ALIGNMENT = 16
MIN_STAGING_BYTES = 2 * WINDOW * ALIGNMENT
# A tensor's share of a piece from this size up travels alone, and if contiguous without a copy.
_ALONE_BYTES = 1 << 20
# Smaller ones fill buckets, which overlap with packing best when they are not too large.
_BUCKET_BYTES = 2 << 20


class LocalBox(NamedTuple):
    """One of this rank's own boxes, in all the tensors of a kind."""

    names: tuple[str, ...]
    in_source: bool
    number: int
    box: Box


class Segment(NamedTuple):
    """A box of the stack at `origin`, which lies at byte `offset` of a message as `dtype`."""

    origin: LocalBox
    box: Box
    dtype: torch.dtype
    offset: int = 0


@dataclass
class Message:
    peer: int
    segments: list[Segment] = field(default_factory=list)
    nbytes: int = 0
    """Padding included, unlike `payload_bytes`."""
    payload_bytes: int = 0

    @property
    def end(self) -> int:
        return aligned(self.nbytes)

    def add(self, segment: Segment, box: Box) -> None:
        offset, nbytes = self.end, volume(box) * segment.dtype.itemsize
        self.segments.append(Segment(segment.origin, box, segment.dtype, offset))
        self.nbytes = offset + nbytes
        self.payload_bytes += nbytes


class Round(NamedTuple):
    phase: int
    send: Message | None
    receive: Message | None


class LocalCopy(NamedTuple):
    source: LocalBox
    destination: LocalBox
    box: Box
    nbytes: int


class Totals(NamedTuple):
    kept: int
    sent: int
    received_within_node: int
    received_across_nodes: int
    staging: int


@dataclass(frozen=True)
class Schedule:
    rounds: list[Round]
    keeps: list[LocalCopy]
    send_slot_bytes: int
    receive_slot_bytes: int
    totals: Totals
    neighbours: frozenset[int]
    """The other ranks on this rank's node."""

    @property
    def slots(self) -> int:
        return min(WINDOW, len(self.rounds))


_Streams = dict[tuple[int, int], list[Segment]]
"""What passes over each connection, by phase and peer."""


def aligned(nbytes: int) -> int:
    return ceil_div(nbytes, ALIGNMENT) * ALIGNMENT


def plan_rank(payloads: Sequence[bytes], global_ranks: Sequence[int], rank: int) -> Schedule:
    """From every rank's encoded request to one rank's schedule."""
    # Planning makes many tuples and no cycles; collections would walk the whole heap for nothing.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return schedule_for(join(decode(payloads), global_ranks), rank)
    finally:
        if collecting:
            gc.enable()


def schedule_for(job: Job, rank: int) -> Schedule:
    limit = job.staging_bytes // (2 * WINDOW) // ALIGNMENT * ALIGNMENT
    sends: _Streams = {}
    receives: _Streams = {}
    keeps: list[LocalCopy] = []
    for kind in job.kinds:
        wire_dtype = kind.wire_dtype
        for sender, receiver, phase, box, held, wanted in _hops_of(job, kind, rank):
            if sender == receiver:
                assert held and wanted
                size = kind.destination.dtype.itemsize
                boxes = cut(box, min(limit, _BUCKET_BYTES) // size)
                keeps += (LocalCopy(held, wanted, each, volume(each) * size) for each in boxes)
                continue
            origin = held or wanted
            assert origin
            streams, peer = (sends, receiver) if sender == rank else (receives, sender)
            streams.setdefault((phase, peer), []).append(Segment(origin, box, wire_dtype))

    size = len(job.node_of)
    outgoing = _number(sends, limit, [(peer - rank) % size for peer in range(size)])
    incoming = _number(receives, limit, [(rank - peer) % size for peer in range(size)])
    rounds = [Round(k[0], outgoing.get(k), incoming.get(k)) for k in sorted({*outgoing, *incoming})]
    slots = [max((m.end for m in each.values()), default=0) for each in (outgoing, incoming)]
    near = job.node_of == job.node_of[rank]
    totals = Totals(
        kept=sum(keep.nbytes for keep in keeps),
        sent=sum(message.payload_bytes for message in outgoing.values()),
        received_within_node=sum(m.payload_bytes for m in incoming.values() if near[m.peer]),
        received_across_nodes=sum(m.payload_bytes for m in incoming.values() if not near[m.peer]),
        staging=min(WINDOW, len(rounds)) * sum(slots),
    )
    neighbours = frozenset(np.flatnonzero(near).tolist()) - {rank}
    return Schedule(rounds, keeps, slots[0], slots[1], totals, neighbours)


def _hops_of(
    job: Job, kind: Kind, rank: int
) -> Iterator[tuple[int, int, int, Box, LocalBox | None, LocalBox | None]]:
    """Sender, receiver, phase and box of this rank's hops, and where it holds and wants each."""
    have, want = kind.source.cells, kind.destination.cells
    pairs = np.union1d(
        routes.overlapping_pairs(kind, have.of(rank), np.arange(len(want))),
        routes.overlapping_pairs(kind, np.arange(len(have)), want.of(rank)),
    )
    if not len(pairs):
        return
    pieces = routes.cut_pieces(kind, pairs)
    held, wanted = _origins(kind, kind.source, rank), _origins(kind, kind.destination, rank)
    for hops in (
        routes.across_nodes(kind, pieces),
        routes.within_nodes(kind, pieces, job.node_of, only=int(job.node_of[rank])),
    ):
        mine = (hops.sender == rank) | (hops.receiver == rank)
        columns = [column[mine].tolist() for column in (hops.sender, hops.receiver, hops.phase)]
        columns += [column[hops.piece[mine]].tolist() for column in pieces]
        for sender, receiver, phase, source, cell, _, start, stop in zip(*columns, strict=True):
            box = tuple(zip(start, stop, strict=True))
            yield sender, receiver, phase, box, held.get(source), wanted.get(cell)


def _origins(kind: Kind, side: Side, rank: int) -> dict[int, LocalBox]:
    """For each of the rank's cells, the one of its boxes that contains it."""
    return {
        cell: next(
            LocalBox(kind.names, side is kind.source, number, box)
            for number, box in enumerate(side.metas[rank].boxes)
            if contains(box, side.cells.boxes[cell])
        )
        for cell in side.cells.of(rank).tolist()
    }


def _number(
    streams: _Streams, limit: int, distance: Sequence[int]
) -> dict[tuple[int, int, int], Message]:
    return {
        (phase, number, distance[peer]): message
        for (phase, peer), segments in streams.items()
        for number, message in enumerate(_messages(peer, segments, limit))
    }


def _messages(peer: int, segments: list[Segment], limit: int) -> Iterator[Message]:
    bucket, capacity = Message(peer), min(limit, _BUCKET_BYTES)
    for segment in segments:
        (first, last), within = segment.box[0], segment.box[1:]
        elements, size = volume(within), segment.dtype.itemsize
        if elements * size >= min(capacity, _ALONE_BYTES):
            for box in cut(segment.box, min(elements, limit // size)):
                alone = Message(peer)
                alone.add(segment, box)
                yield alone
            continue
        while first < last:
            if count := min(last - first, (capacity - bucket.end) // (elements * size)):
                bucket.add(segment, ((first, first + count), *within))
                first += count
            else:
                yield bucket
                bucket = Message(peer)
    if bucket.segments:
        yield bucket
