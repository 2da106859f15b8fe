"""How large MORI's workspace and heap must be. Everything is in bytes."""

from typing import NamedTuple

from mfsdp_comm_mori._settings import Settings
from mfsdp_comm_mori._topology import Topology

# MORI rounds lengths up to 4 bytes after halving them, without a word. Its tiles have 16.
ALIGNMENT = 16
# Between nodes, a shard of this size or more takes MORI's sliced path.
SLICE_MIN_BYTES = 8 << 20
# A shard travels as one copy packet, and MORI cuts its length to 30 bits without a word. This is
# the largest that AMD has published; larger shards go in pieces.
LARGEST_PIECE = 512 << 20

_GIB = 1 << 30
_SMALLEST_CAPACITY = 1 << 20  # Keeps a tiny first gather from splitting later ones into crumbs.


class Sizes(NamedTuple):
    shard: int  # The most that a rank can contribute to one call.
    input_buffer: int
    output_buffer: int
    in_heap: int  # What MORI allocates for those two.

    @property
    def heap(self) -> int:
        """With room for MORI's own flags and queues."""
        spare = max(_GIB // 2, self.in_heap // 4)
        return max(round_up(self.in_heap + spare, _GIB), 2 * _GIB)


def sizes_for(largest_gather: int, topology: Topology, settings: Settings) -> Sizes:
    ranks = topology.ranks
    shard = max(round_up(ceil_div(largest_gather, ranks), ALIGNMENT), _SMALLEST_CAPACITY)
    shard = min(shard, LARGEST_PIECE)
    input_buffer, output_buffer = shard, ranks * shard
    if settings.is_compact(topology.nodes):
        # Large shards bypass the workspace within a node; only the ring between nodes holds them.
        input_buffer = min(shard, SLICE_MIN_BYTES)
        output_buffer = max(topology.nodes * shard, ranks * input_buffer)
    if settings.mode == "host_proxy":
        in_heap = output_buffer + (output_buffer // 2 if topology.nodes > 1 else 0)
    elif topology.nodes > 1:
        in_heap = max(topology.ranks_per_node * input_buffer, output_buffer) + output_buffer
    else:
        in_heap = input_buffer + output_buffer
    return Sizes(shard, input_buffer, output_buffer, in_heap)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(nbytes: int, multiple: int) -> int:
    return ceil_div(nbytes, multiple) * multiple
