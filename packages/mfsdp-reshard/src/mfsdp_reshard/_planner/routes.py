"""How each piece reaches the ranks that want it. See Note [Planning terms].

A rank that holds a piece keeps it. A node that holds it serves its own ranks. Any other node
receives it once, at one rank, its *gateway*, which serves the rest. At both levels the receivers
form binary trees, each fed by one holder, so the load on a rank does not grow with their number.
Each piece has a *turn*, which rotates every choice of holder, gateway and place in a tree; that
spreads the load without any rank having to know the others' loads.

Everything works on arrays with one entry per piece, or per hop.
"""

from typing import NamedTuple

import numpy as np

from .cells import Ints, overlaps
from .job import Kind

_MAX_PARTS = 8
_MIN_PART_ELEMENTS = 64
# Kinds with this many cells have pieces enough to spread the load without cutting them.
_ENOUGH_CELLS = 2048


class Pieces(NamedTuple):
    source: Ints
    destination: Ints
    turn: Ints
    start: Ints
    """Like `stop`, it has the position in the stack first, then the tensor's dimensions."""
    stop: Ints


class Hops(NamedTuple):
    """A rank that keeps a piece is its own sender."""

    piece: Ints
    sender: Ints
    receiver: Ints
    phase: Ints


def overlapping_pairs(kind: Kind, rows: Ints, columns: Ints) -> Ints:
    """The pairs of these source and destination cells that overlap, each as one number."""
    have, want = kind.source.cells, kind.destination.cells
    row, column = np.nonzero(overlaps(have, rows, want, columns))
    pairs: Ints = rows[row] * len(want) + columns[column]
    return pairs


def cut_pieces(kind: Kind, pairs: Ints) -> Pieces:
    """The pieces of `pairs`, in order. Where ranks can share the work, each gets a part."""
    have, want = kind.source.cells, kind.destination.cells
    source, destination = np.divmod(pairs, len(want))
    start = np.insert(np.maximum(have.start[source], want.start[destination]), 0, 0, axis=1)
    stop = np.minimum(have.stop[source], want.stop[destination])
    stop = np.insert(stop, 0, len(kind.names), axis=1)
    sharers = np.where(have.count[source] > 1, have.count[source], want.count[destination])
    most = min(_MAX_PARTS, _ENOUGH_CELLS // max(len(have), len(want)))
    parts = np.minimum(sharers, (stop - start).prod(1) // _MIN_PART_ELEMENTS).clip(1, max(most, 1))
    turn = parts * (source + destination) + kind.number
    if (parts == 1).all():
        return Pieces(source, destination, turn, start, stop)

    # Cutting an outer dimension keeps parts contiguous; take the first that divides fairly.
    size = stop - start
    fair = (size % parts[:, None] == 0) | (size >= 16 * parts[:, None])
    dim = np.where(fair.any(1), fair.argmax(1), size.argmax(1))
    pair, part = _expand(parts)
    start, stop, at = start[pair], stop[pair], (np.arange(len(pair)), dim[pair])
    first, length = start[at], size[pair, dim[pair]]
    start[at] = first + length * part // parts[pair]
    stop[at] = first + length * (part + 1) // parts[pair]
    filled = stop[at] > start[at]
    pair, part = pair[filled], part[filled]
    return Pieces(source[pair], destination[pair], turn[pair] + part, start[filled], stop[filled])


def across_nodes(kind: Kind, pieces: Pieces) -> Hops:
    """One hop for each piece and each node that wants it without holding it."""
    have, want = kind.source.cells, kind.destination.cells
    piece, place = _expand(want.node_count[pieces.destination])
    node = want.nodes[pieces.destination[piece], place]
    lacking = have.replica_count[pieces.source[piece], node] == 0
    piece, place, node = piece[lacking], place[lacking], node[lacking]
    source, cell, turn = pieces.source[piece], pieces.destination[piece], pieces.turn[piece]

    holders, nodes = have.count[source], want.node_count[cell]
    spin = _spin(turn, nodes)
    root, parent, depth = _forest((place - spin) % nodes, holders)
    holder = have.interleaved[have.first[source] + (root + turn) % holders]
    relay = want.replica(cell, want.nodes[cell, (parent + spin) % nodes], turn)
    sender = np.where(depth == 1, holder, relay)
    return Hops(piece, sender, want.replica(cell, node, turn), depth - 1)


def within_nodes(kind: Kind, pieces: Pieces, node_of: Ints, only: int | None = None) -> Hops:
    """One hop for each piece and each rank that wants it, gateways aside, on node `only` or all."""
    have, want = kind.source.cells, kind.destination.cells
    if only is None:
        first, count = want.first, want.count
    else:
        first, count = want.first_replica[:, only], want.replica_count[:, only]
    piece, offset = _expand(count[pieces.destination])
    source, cell, turn = pieces.source[piece], pieces.destination[piece], pieces.turn[piece]
    receiver = want.members[first[cell] + offset]
    node = node_of[receiver]
    place = (first[cell] + offset - want.first_replica[cell, node] - turn) % want.replica_count[
        cell, node
    ]

    # On a node without holders, the gateway has place 0 and is the only root.
    holders = have.replica_count[source, node]
    via_gateway = holders == 0
    root, parent, depth = _forest(np.maximum(place - via_gateway, 0), np.maximum(holders, 1))
    sender = np.where(
        (depth == 1) & ~via_gateway,
        have.replica(source, node, root + turn),
        want.replica(cell, node, parent + via_gateway + turn),
    )
    sender = np.where(have.has[source, receiver], receiver, sender)
    nodes = want.node_count[cell]
    node_place = (want.node_place[cell, node] - _spin(turn, nodes)) % nodes
    phase = depth - 1 + via_gateway * _forest(node_place, have.count[source])[2]
    served = ~(via_gateway & (place == 0))
    return Hops(piece[served], sender[served], receiver[served], phase[served])


def _spin(turn: Ints, nodes: Ints) -> Ints:
    """The nodes' rotation. It drifts from the turn, so a node's ranks share its busy turns."""
    return turn + turn // nodes


def _forest(place: Ints, roots: Ints) -> tuple[Ints, Ints, Ints]:
    """Deal receivers to one binary tree per root: each one's root, parent's place and depth.

    A root feeds only the top of its tree, which has depth 1, and -1 for a parent.
    """
    row, root = np.divmod(place, roots)
    parent = np.where(row == 0, -1, (row - 1) // 2 * roots + root)
    return root, parent, np.frexp(row + 1)[1].astype(np.int64)


def _expand(counts: Ints) -> tuple[Ints, Ints]:
    """Every (i, j) with j < counts[i], in order."""
    index = np.repeat(np.arange(len(counts)), counts)
    return index, np.arange(len(index)) - (np.cumsum(counts) - counts)[index]
