"""Fills a state from a step's parts, with `transfer`."""

import pickle
from collections.abc import Collection, Mapping
from typing import Any

import torch

from .._coordinator import Coordinator
from .._errors import LayoutError
from .._local_tensors import Shards
from .._transfer import transfer
from . import optimizers, values
from .checksum import checksum
from .matching import Catalogue, Variant
from .parts import SHARDED, VALUES, Layout
from .state import FlatState
from .survey import Found
from .votes import SnapshotError, poll, share, vote

_STAGE = "restoring a snapshot"


def load(coordinator: Coordinator, found: Found, state: Any, per_rank: Mapping[str, str]) -> None:
    """Nothing changes until every rank has found that the state fits."""
    sources = vote(coordinator, _STAGE, lambda: _Sources(found))
    answers = share(coordinator, _STAGE, sources.listed)
    listed = {part: listing for answer in answers for part, listing in answer.items()}
    size = len(coordinator.global_ranks)
    catalogue = Catalogue(found.record, listed, coordinator.rank, size, per_rank)
    flat = vote(coordinator, _STAGE, lambda: FlatState(state))
    _fit_optimizers(coordinator, flat, catalogue)
    chosen = _match(coordinator, flat, catalogue, ())

    plain = _fetch_values(coordinator, found, sources, chosen)
    vote(coordinator, _STAGE, lambda: optimizers.require_same_groups(flat, plain))
    wanted = {_label(n, each.key): flat.leaves[n] for n, each in chosen.items() if n not in plain}
    _move(coordinator, sources.tensors, wanted)

    def finish() -> None:
        # A writer renames a file before it overwrites it.
        if not all(file.path.exists() for file in found.parts.values()):
            raise SnapshotError("Another job replaced the step while it was read. End that job.")
        flat.load(plain)

    vote(coordinator, "loading a snapshot, which has left the state partly restored", finish)


class _Sources:
    """What this rank can send. A part with plain values travels whole, under its checksum."""

    def __init__(self, found: Found) -> None:
        self.tensors: dict[str, Any] = {}
        self.values: dict[str, dict[str, Any]] = {}
        self.listed: dict[str, list[Any]] = {}
        """The name, variant and shape of each entry of each part."""
        for part, file in found.parts.items():
            layout = Layout.read(file.bytes)
            if layout.kind == VALUES:
                self.tensors[part] = file.bytes
                self.values[part] = _values_in(file.bytes)
                decoded = self.values[part].items()
                self.listed[part] = [[n, values.fingerprint(each), None] for n, each in decoded]
                continue
            shards = layout.shards(file.bytes)
            self.listed[part] = [
                self._add(each.name, shards[each.name], each.mesh, layout.kind)
                for each in layout.entries
            ]

    def _add(self, name: str, shards: Shards, mesh: str, kind: str) -> list[Any]:
        contents = (checksum(view.reshape(-1).view(torch.uint8)) for _, view in shards.parts)
        variant = [mesh] if kind == SHARDED else list(contents)
        key = values.fingerprint([variant, shards.shape, str(shards.dtype)])
        earlier = self.tensors.get(_label(name, key))
        parts = [*(earlier.parts if earlier else []), *shards.parts]
        distinct = {(tuple(at), view.shape): (at, view) for at, view in parts}
        self.tensors[_label(name, key)] = shards._replace(parts=list(distinct.values()))
        return [name, key, shards.shape]


def _label(name: str, key: str) -> str:
    return f"{name} #{key[:16]}"


def _values_in(data: torch.Tensor) -> Any:
    (content,) = Layout.read(data).views(data)
    try:
        return values.decode(content.numpy().tobytes())
    except pickle.UnpicklingError as error:
        raise SnapshotError(
            "The snapshot has a value that cannot be loaded safely. Allow the same classes with "
            "torch.serialization.add_safe_globals as when it was saved, and before restore."
        ) from error


def _fit_optimizers(coordinator: Coordinator, flat: FlatState, catalogue: Catalogue) -> None:
    names = [name for name in optimizers.optimizers_of(flat) if not catalogue.is_kept(name)]
    saved = {name: catalogue.names_for(name) for name in names}
    own = [names, [name for name in names if optimizers.lacks_state(flat, name, saved[name])]]
    _, answers = poll(coordinator, _STAGE, lambda: (None, own))
    if lacking := {name for _, each in answers for name in each}:
        # No step, however small, is taken for the snapshot of another model.
        later = tuple({f"{name}.state." for each, _ in answers for name in each})
        _match(coordinator, flat, catalogue, later)

    def fit() -> None:
        for name in names:
            optimizers.fit(flat, name, saved[name], name in lacking)

    vote(coordinator, "making the optimizer's state", fit)


def _match(
    coordinator: Coordinator, flat: FlatState, catalogue: Catalogue, ignored: tuple[str, ...]
) -> dict[str, Variant]:
    catalogue.require_same_names(_union(coordinator, flat.leaves), ignored)
    leaves = {name: leaf for name, leaf in flat.leaves.items() if not name.startswith(ignored)}
    return vote(coordinator, _STAGE, lambda: catalogue.choose(leaves))


def _fetch_values(
    coordinator: Coordinator, found: Found, sources: _Sources, chosen: Mapping[str, Variant]
) -> dict[str, Any]:
    parts = {name: each.part for name, each in chosen.items() if each.shape is None}
    buffers = {
        part: torch.empty(found.record.sizes[part], dtype=torch.uint8, device="cpu")
        for part in set(parts.values()) - sources.values.keys()
    }
    _move(coordinator, sources.tensors, buffers)
    fetched = vote(coordinator, _STAGE, lambda: {p: _values_in(b) for p, b in buffers.items()})
    decoded = sources.values | fetched
    return {name: decoded[part][name] for name, part in parts.items()}


def _union(coordinator: Coordinator, names: Collection[str]) -> set[str]:
    answers = share(coordinator, _STAGE, {"": sorted(names)})
    return set().union(*{id(answer[""]): answer[""] for answer in answers}.values())


def _move(coordinator: Coordinator, sources: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    if names := _union(coordinator, wanted):
        try:
            source, destination = ({n: side.get(n) for n in names} for side in (sources, wanted))
            transfer(source, destination, group=coordinator.group)
        except LayoutError as error:
            raise SnapshotError(f"The snapshot does not fit the state. {error}") from error
