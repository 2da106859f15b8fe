"""One rank's part of a job: its messages, in rounds. See Note [Planning terms].

Both ends of a connection list its pieces in the same order and cut them into the same messages.
A message's round is (phase, its number on the connection, distance from sender to receiver). All
ranks go through their rounds in that one order, so the earliest unfinished round has been posted
at both ends, and a bounded window of rounds cannot deadlock.

Rounds are posted in waves. Between CPUs each rank makes its own. NCCL needs each batch to match its
peers' batches, so between devices a message is in the same wave at both ends.
"""

import contextlib
import gc
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from . import routes
from .boxes import Box, ceil_div, contains, cut, volume
from .job import Job, Kind, Side, join
from .manifest import decode
from .pace import ALIGNMENT, WAVE, WINDOW, Demand, Pace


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
    slot: int = 0
    start: int = 0
    """Its first byte in that staging slot."""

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
    waves: list[list[Round]]
    keeps: list[LocalCopy]
    slots: int
    send_slot_bytes: int
    receive_slot_bytes: int
    totals: Totals
    neighbours: frozenset[int]
    """The other ranks on this rank's node."""

    @property
    def rounds(self) -> list[Round]:
        return [each for wave in self.waves for each in wave]


_Streams = dict[tuple[int, int], list[Segment]]
"""What passes over each connection, by phase and peer."""
_Key = tuple[int, int, int]
"""A round's phase, number and distance."""


@dataclass(frozen=True)
class Duties:
    """What a rank sends, receives and keeps, before any of it is cut."""

    job: Job
    rank: int
    sends: _Streams
    receives: _Streams
    keeps: list[tuple[LocalBox, LocalBox, Box, int]]
    """From where, to where, which part, and the bytes of an element."""

    def demand(self) -> Demand:
        size = len(self.job.node_of)
        phases = [Counter(phase for phase, _ in each) for each in (self.sends, self.receives)]
        lengths = (
            sum(aligned(volume(each.box) * each.dtype.itemsize) for each in segments)
            for segments in self.sends.values()
        )
        return Demand(
            peers=max((count for each in phases for count in each.values()), default=0),
            longest=max(lengths, default=0),
            distances=hex(sum({1 << (peer - self.rank) % size for _, peer in self.sends})),
        )


def aligned(nbytes: int) -> int:
    return ceil_div(nbytes, ALIGNMENT) * ALIGNMENT


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Planning makes many tuples and no cycles, so they would walk the whole heap for nothing."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@_without_collections()
def plan_rank(payloads: Sequence[bytes], global_ranks: Sequence[int], rank: int) -> Duties:
    """From every rank's encoded request to one rank's duties."""
    return duties_of(join(decode(payloads), global_ranks), rank)


def duties_of(job: Job, rank: int) -> Duties:
    duties = Duties(job, rank, {}, {}, [])
    for kind in job.kinds:
        wire_dtype = kind.wire_dtype
        for sender, receiver, phase, box, held, wanted in _hops_of(job, kind, rank):
            if sender == receiver:
                assert held and wanted
                duties.keeps.append((held, wanted, box, kind.destination.dtype.itemsize))
                continue
            origin = held or wanted
            assert origin
            streams, peer = (
                (duties.sends, receiver) if sender == rank else (duties.receives, sender)
            )
            streams.setdefault((phase, peer), []).append(Segment(origin, box, wire_dtype))
    return duties


@_without_collections()
def schedule_for(duties: Duties, pace: Pace) -> Schedule:
    node_of, rank = duties.job.node_of, duties.rank
    keeps = [
        LocalCopy(held, wanted, each, volume(each) * itemsize)
        for held, wanted, box, itemsize in duties.keeps
        for each in cut(box, pace.keep_bytes // itemsize)
    ]
    size = len(node_of)
    outgoing = _number(duties.sends, pace, [(peer - rank) % size for peer in range(size)])
    incoming = _number(duties.receives, pace, [(rank - peer) % size for peer in range(size)])
    rounds = {
        k: Round(k[0], outgoing.get(k), incoming.get(k)) for k in sorted({*outgoing, *incoming})
    }
    waves, slots = _cpu_waves(rounds) if pace.turns is None else _device_waves(rounds, pace.turns)
    widths = [
        max((m.start + m.end for m in each.values()), default=0) for each in (outgoing, incoming)
    ]
    near = node_of == node_of[rank]
    totals = Totals(
        kept=sum(keep.nbytes for keep in keeps),
        sent=sum(message.payload_bytes for message in outgoing.values()),
        received_within_node=sum(m.payload_bytes for m in incoming.values() if near[m.peer]),
        received_across_nodes=sum(m.payload_bytes for m in incoming.values() if not near[m.peer]),
        staging=slots * sum(widths),
    )
    neighbours = frozenset(np.flatnonzero(near).tolist()) - {rank}
    return Schedule(waves, keeps, slots, widths[0], widths[1], totals, neighbours)


def _cpu_waves(rounds: Mapping[_Key, Round]) -> tuple[list[list[Round]], int]:
    """The waves, and the number of slots. Each round takes a slot.

    Each call into gloo while it is busy stalls both threads, so several rounds are posted at once
    when it is idle.
    """
    for number, (_, *messages) in enumerate(rounds.values()):
        for message in filter(None, messages):
            message.slot = number % WINDOW
    phases = [list(group) for _, group in groupby(rounds.values(), lambda each: each.phase)]
    waves = [phase[at : at + WAVE] for phase in phases for at in range(0, len(phase), WAVE)]
    return waves, min(WINDOW, len(rounds))


def _device_waves(
    rounds: Mapping[_Key, Round], turns: Mapping[int, int]
) -> tuple[list[list[Round]], int]:
    """The waves, and the number of slots. A wave's messages lie side by side in one."""
    groups = groupby(rounds, lambda key: (*key[:2], turns[key[2]]))
    waves = [[rounds[key] for key in keys] for _, keys in groups]
    for number, wave in enumerate(waves):
        for messages in ([each.send for each in wave], [each.receive for each in wave]):
            start = 0
            for message in filter(None, messages):
                message.slot, message.start = number % 2, start
                start += message.end
    return waves, min(2, len(waves))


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


def _number(streams: _Streams, pace: Pace, distance: Sequence[int]) -> dict[_Key, Message]:
    return {
        (phase, number, distance[peer]): message
        for (phase, peer), segments in streams.items()
        for number, message in enumerate(_messages(peer, segments, pace))
    }


def _messages(peer: int, segments: list[Segment], pace: Pace) -> Iterator[Message]:
    bucket, capacity = Message(peer), pace.bucket_bytes
    for segment in segments:
        (first, last), within = segment.box[0], segment.box[1:]
        elements, size = volume(within), segment.dtype.itemsize
        if elements * size >= pace.alone_bytes:
            for box in cut(segment.box, min(elements, pace.message_bytes // size)):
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
