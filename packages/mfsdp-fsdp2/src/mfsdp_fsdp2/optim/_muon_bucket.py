"""This rank's part in taking a bucket of matrices to their owners, and the updates back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist

from ._muon_exchange import Address, Exchange
from ._muon_matrix import MatrixStep
from ._muon_plan import Box, Matrix

Steps = Mapping[int, MatrixStep]


class Bucket:
    """Holds no tensor of a step, so it serves for as long as the plan does."""

    def __init__(
        self,
        owners: Mapping[int, int],
        matrices: Sequence[Matrix],
        header: torch.Tensor,
        group: dist.ProcessGroup,
    ) -> None:
        self._matrices, self._header, self._group = matrices, header, group
        rank = group.rank()
        moving = {key: owner for key, owner in owners.items() if [*matrices[key].boxes] != [owner]}
        self.communicates = bool(moving)
        self.at_home = [key for key, owner in owners.items() if owner == rank and key not in moving]
        self._sources = {
            key: matrices[key].sources(rank) for key, owner in moving.items() if owner == rank
        }
        self._held = [(owner, key) for key, owner in moving.items() if rank in matrices[key].boxes]
        self._sent = [
            (owner, key) for owner, key in self._held if rank in matrices[key].sources(owner)
        ]
        self._gathered_shapes = {
            (source, key): _shape(matrices[key].boxes[source])
            for key, sources in self._sources.items()
            for source in sources
        }
        self._update_shapes = {
            (owner, key): _shape(matrices[key].boxes[rank]) for owner, key in self._held
        }

    def send_directions(self, steps: Steps) -> Exchange:
        # Replicas whose rows are not needed must still keep their momentum up to date.
        directions = {key: steps[key].advance(self._header.device) for _, key in self._held}
        outgoing = {(owner, key): directions[key] for owner, key in self._sent}
        return Exchange(outgoing, self._gathered_shapes, self._header, self._group)

    def send_updates(self, steps: Steps, directions: dict[Address, torch.Tensor]) -> Exchange:
        """Orthogonalize the matrices that this rank owns. Uses up `directions`."""
        outgoing: dict[Address, torch.Tensor] = {}
        for key, sources in self._sources.items():
            shape, boxes, _ = self._matrices[key]
            whole = self._header.new_empty(shape)
            for source in sources:
                _part(whole, boxes[source]).copy_(directions.pop((source, key)))
            update = steps[key].orthogonalize(whole)
            outgoing |= {(holder, key): _part(update, box) for holder, box in boxes.items()}
        return Exchange(outgoing, self._update_shapes, self._header, self._group)


def _shape(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def _part(whole: torch.Tensor, box: Box) -> torch.Tensor:
    return whole[tuple(slice(indices.start, indices.stop) for indices in box)]
