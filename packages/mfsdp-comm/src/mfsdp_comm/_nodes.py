"""Which of a group's ranks share a node, found without a message that grows with the group.

Each rank casts a ballot with one field for each n that divides the group's size. Into it go a
token for each neighbour in the rank's run of n, made from the pair's place and the rank's own
node. Neighbours on one node give equal tokens, so the XOR of all ballots has a zero in the field
of each n whose runs lie within nodes.
"""

import hashlib
import math
from collections.abc import Sequence

_FIELD_BYTES = 16


def ballot(node: str, rank: int, size: int) -> bytes:
    def token(pair: int, run: int) -> bytes:
        """For ranks `pair - 1` and `pair`."""
        if pair % run == 0:
            return bytes(_FIELD_BYTES)
        return hashlib.blake2b(f"{pair} {node}".encode(), digest_size=_FIELD_BYTES).digest()

    return b"".join(merge(token(rank, run), token(rank + 1, run)) for run in _divisors(size))


def merge(one: bytes, other: bytes) -> bytes:
    total = int.from_bytes(one, "little") ^ int.from_bytes(other, "little")
    return total.to_bytes(len(one), "little")


def run_from_ballots(total: bytes, size: int) -> int:
    """The largest n such that each run of n ranks shares a node, given all ballots merged."""
    fields = (total[at : at + _FIELD_BYTES] for at in range(0, len(total), _FIELD_BYTES))
    return max(run for run, field in zip(_divisors(size), fields, strict=True) if not any(field))


def run_from_ranks(global_ranks: Sequence[int], node_size: int) -> int:
    """The same n, if every node has `node_size` consecutive global ranks."""
    nodes = [rank // node_size for rank in global_ranks]
    return math.gcd(len(nodes), *(at for at in range(1, len(nodes)) if nodes[at] != nodes[at - 1]))


def _divisors(size: int) -> list[int]:
    return [run for run in range(1, size + 1) if size % run == 0]
