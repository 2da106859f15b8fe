"""How large messages are, and which of them are posted together."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

WAVE = 4
"""Rounds in flight between CPUs, while as many more are packed."""
WINDOW = 2 * WAVE
"""Rounds under way between CPUs. Each has one staging slot to send from and one to receive into."""
ALIGNMENT = 16
MIN_STAGING_BYTES = 2 * WINDOW * ALIGNMENT
# A tensor's share of a piece from this size up travels alone, and if contiguous without a copy.
_ALONE_BYTES = 1 << 20
# Smaller ones fill buckets, which overlap with packing best when they are not too large.
_BUCKET_BYTES = 2 << 20
# Each message costs the host time, so a wave takes no more peers if that cuts them below this.
_DEVICE_MESSAGE_BYTES = 4 << 20


class Demand(NamedTuple):
    """What the others must know of a rank's connections to reach the same waves."""

    peers: int
    """The most that it sends to, or receives from, in one phase."""
    longest: int
    """The most bytes that it sends to one peer in one phase, padding included."""
    distances: str
    """Those of its receivers, as the bits of a hexadecimal number."""


class Pace(NamedTuple):
    message_bytes: int
    alone_bytes: int
    bucket_bytes: int
    keep_bytes: int
    turns: Mapping[int, int] | None = None
    """Between devices, messages of one phase and number share a wave if their distances have the
    same turn."""


def cpu_pace(staging_bytes: int) -> Pace:
    limit = _share(staging_bytes, 2 * WINDOW)
    bucket = min(limit, _BUCKET_BYTES)
    return Pace(limit, min(bucket, _ALONE_BYTES), bucket, bucket)


def device_pace(staging_bytes: int, demands: Sequence[Demand]) -> Pace:
    """From every rank's demand. A device packs fast and its host is slow, so waves are full.

    Two waves are under way, each with a quarter of the cap to send from and one to receive into.
    """
    room = staging_bytes // 4
    peers = max(1, *(each.peers for each in demands))
    longest = max(ALIGNMENT, *(each.longest for each in demands))
    width = min(peers, max(WAVE, room // min(longest, _DEVICE_MESSAGE_BYTES)))
    used = 0
    for bits in {each.distances for each in demands}:
        used |= int(bits, 16)
    distances = [each for each in range(used.bit_length()) if used >> each & 1]
    # A rank has one receiver and one sender at each distance.
    turns = {each: 0 if width == peers else at // width for at, each in enumerate(distances)}
    limit = _share(room, width)
    # A local copy to or from the host may take a temporary of its own size.
    return Pace(limit, limit, limit, _share(staging_bytes, 2 * WINDOW), turns)


def _share(nbytes: int, parts: int) -> int:
    return nbytes // parts // ALIGNMENT * ALIGNMENT
