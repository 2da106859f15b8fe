"""Fills a state from a step's parts, with `transfer`.

One name may have several *variants*: a plain value or tensor has one for each content that ranks
gave it, and a sharded tensor one for each mesh. A name with several is per-rank state.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from .._coordinator import Coordinator
from .._errors import LayoutError, some
from .._local_tensors import Shards
from .._transfer import transfer
from . import optimizers, values
from .checksum import checksum
from .parts import SHARDED, VALUES, Layout
from .state import FlatState, is_tensor
from .survey import Found
from .votes import SnapshotError, poll, share, vote

RULES = ("keep", "first")
_STAGE = "restoring a snapshot"


class Variant(NamedTuple):
    key: str
    shape: list[int] | None
    """None for a plain value."""
    part: str
    """One that holds it."""


def load(coordinator: Coordinator, found: Found, state: Any, per_rank: Mapping[str, str]) -> None:
    """Nothing changes until every rank has found that the state fits."""
    sources, listed = vote(coordinator, _STAGE, lambda: _open(found))
    catalogue = _Catalogue(found, share(coordinator, _STAGE, listed), coordinator)
    flat = vote(coordinator, _STAGE, lambda: FlatState(state))
    _fit_optimizers(coordinator, flat, catalogue, per_rank)
    chosen = _match(coordinator, flat, catalogue, per_rank, ())

    parts = {each.part for each in chosen.values() if each.shape is None}
    buffers = {
        part: torch.empty(catalogue.value_bytes[part], dtype=torch.uint8, device="cpu")
        for part in parts
    }
    _move(coordinator, sources, buffers)
    decoded = vote(
        coordinator,
        _STAGE,
        lambda: {part: values.decode(data.numpy().tobytes()) for part, data in buffers.items()},
    )
    plain = {name: decoded[each.part][name] for name, each in chosen.items() if each.shape is None}
    vote(coordinator, _STAGE, lambda: optimizers.require_same_groups(flat, plain))
    tensors = {name: each for name, each in chosen.items() if each.shape is not None}
    _move(coordinator, sources, {_label(n, v.key): flat.leaves[n] for n, v in tensors.items()})

    def finish() -> None:
        # A writer renames a file before it overwrites it.
        if not all(file.path.exists() for file in found.parts.values()):
            raise SnapshotError("Another job replaced the step while it was read. End that job.")
        flat.load(plain)

    vote(coordinator, "loading a snapshot, which has left the state partly restored", finish)


class _Catalogue:
    """Every name in a step, with its variants."""

    def __init__(self, found: Found, answers: list[dict[str, Any]], coordinator: Coordinator):
        listed = {part: listing for answer in answers for part, listing in answer.items()}
        self.step, self.size = found.record.step, len(found.record.ranks)
        self.value_bytes = {part: listing["bytes"] for part, listing in listed.items()}
        self.variants: dict[str, dict[str, Variant]] = {}
        """The lowest rank's comes first."""
        seen: set[int] = set()
        for part in (part for parts in found.record.ranks for part in parts):
            if id(listed[part]) not in seen:  # Most ranks' listings are one object.
                seen.add(id(listed[part]))
                for name, key, shape in listed[part]["entries"]:
                    self.variants.setdefault(name, {}).setdefault(key, Variant(key, shape, part))
        self.new_size = len(coordinator.global_ranks)
        own = found.record.ranks[coordinator.rank] if self.size == self.new_size else []
        self.own = {
            name: Variant(key, shape, part)
            for part in own
            for name, key, shape in listed[part]["entries"]
        }


def _label(name: str, key: str) -> str:
    return f"{name} #{key[:16]}"


def _open(found: Found) -> tuple[dict[str, Shards], dict[str, Any]]:
    """What this rank can send, and a listing of each of its parts."""
    sources: dict[str, Shards] = {}
    boxes: dict[str, dict[Any, torch.Tensor]] = {}
    listed = {}
    for part, file in found.parts.items():
        layout = Layout.read(file.bytes)
        shards, entries, nbytes = layout.shards(file.bytes), [], 0
        if layout.kind == VALUES:
            sources[part], ((_, data),) = shards[""], shards[""].parts
            nbytes, decoded = len(data), values.decode(data.numpy().tobytes())
            entries = [[name, values.fingerprint(each), None] for name, each in decoded.items()]
        for entry in layout.entries if layout.kind != VALUES else ():
            tensor = shards[entry.name]
            content = entry.mesh if layout.kind == SHARDED else _content(tensor)
            key = values.fingerprint([content, entry.shape, entry.dtype])
            entries.append([entry.name, key, entry.shape])
            held = boxes.setdefault(label := _label(entry.name, key), {})
            held.update({(tuple(at), view.shape): view for at, view in tensor.parts})
            sources[label] = tensor._replace(parts=[(at, view) for (at, _), view in held.items()])
        listed[part] = {"entries": entries, "bytes": nbytes}
    return sources, listed


def _content(tensor: Shards) -> list[str]:
    return [checksum(view.reshape(-1).view(torch.uint8)) for _, view in tensor.parts]


def _fit_optimizers(
    coordinator: Coordinator, flat: FlatState, catalogue: _Catalogue, per_rank: Mapping[str, str]
) -> None:
    names, saved = optimizers.optimizers_of(flat), catalogue.variants
    own = [names, [name for name in names if optimizers.lacks_state(flat, name, saved)]]
    _, answers = poll(coordinator, _STAGE, lambda: (None, own))
    if lacking := {name for _, each in answers for name in each}:
        # No step, however small, is taken for the snapshot of another model.
        later = tuple({f"{name}.state." for each, _ in answers for name in each})
        _match(coordinator, flat, catalogue, per_rank, later)

    def fit() -> None:
        for name in names:
            optimizers.fit(flat, name, saved, name in lacking)

    vote(coordinator, "making the optimizer's state", fit)


def _match(
    coordinator: Coordinator,
    flat: FlatState,
    catalogue: _Catalogue,
    per_rank: Mapping[str, str],
    ignored: tuple[str, ...],
) -> dict[str, Variant]:
    """The variant that each of this rank's names gets. `ignored` are prefixes of names."""
    own = [name for name in flat.leaves if not name.startswith(ignored)]
    saved = {name for name in catalogue.variants if not name.startswith(ignored)}
    _require_same_names(catalogue.step, saved, _union(coordinator, own))
    leaves = {name: flat.leaves[name] for name in own}
    return vote(coordinator, _STAGE, lambda: _choose(leaves, catalogue, per_rank))


def _union(coordinator: Coordinator, names: Collection[str]) -> set[str]:
    answers = share(coordinator, _STAGE, {"": sorted(names)})
    return set().union(*{id(answer[""]): answer[""] for answer in answers}.values())


def _require_same_names(step: int, saved: set[str], wanted: set[str]) -> None:
    if saved == wanted:
        return
    faults = [
        f"Only {side} has {some(map(repr, sorted(names)))}."
        for side, names in (("the snapshot", saved - wanted), ("the state", wanted - saved))
        if names
    ]
    cure = "If it is another model's, use another folder or call remove()."
    if any(".state." in f".{name}" for name in saved - wanted):
        cure += (
            " A new optimizer's state_dict() is empty: pass the optimizer itself, or use "
            "torch.distributed.checkpoint.state_dict.get_state_dict."
        )
    raise SnapshotError(
        f"The snapshot of step {step} does not fit the state, and nothing was changed. "
        f"{' '.join(faults)} {cure}"
    )


def _choose(
    leaves: Mapping[str, Any], catalogue: _Catalogue, per_rank: Mapping[str, str]
) -> dict[str, Variant]:
    chosen, undecided = {}, []
    for name in leaves:
        variants = catalogue.variants[name]
        prefixes = [key for key in per_rank if f"{name}.".startswith(f"{key}.")]
        rule = per_rank[max(prefixes, key=len)] if prefixes else None
        if name in catalogue.own:
            chosen[name] = catalogue.own[name]
        elif rule == "keep" and (len(variants) > 1 or catalogue.size == 1):
            continue  # With one rank, nothing shows which values are its own.
        elif len(variants) == 1 or rule == "first":
            chosen[name] = next(iter(variants.values()))
        else:
            undecided.append(name)
    if undecided:
        raise SnapshotError(
            f"{some(map(repr, undecided))} differed between the {catalogue.size} ranks that saved "
            f"step {catalogue.step}, so these {catalogue.new_size} ranks cannot each get their "
            f"own. Nothing was changed. Pass per_rank={{{undecided[0]!r}: 'keep'}} to leave it as "
            "it is, or 'first' to give every rank the first one's."
        )
    shapes = {name: list(leaf.shape) if is_tensor(leaf) else None for name, leaf in leaves.items()}
    if misfits := [
        f"{name!r} is {_spell(each.shape)} in the snapshot and {_spell(shapes[name])} in the state"
        for name, each in chosen.items()
        if each.shape != shapes[name]
    ]:
        raise SnapshotError(
            f"The snapshot of step {catalogue.step} does not fit the state, and nothing was "
            f"changed: {some(misfits)}. If it is another model's, use another folder or call "
            "remove()."
        )
    return chosen


def _spell(shape: list[int] | None) -> str:
    return "a plain value" if shape is None else f"a tensor of shape {tuple(shape)}"


def _move(coordinator: Coordinator, sources: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    if names := _union(coordinator, wanted):
        try:
            source, destination = ({n: side.get(n) for n in names} for side in (sources, wanted))
            transfer(source, destination, group=coordinator.group)
        except LayoutError as error:
            raise SnapshotError(f"The snapshot does not fit the state. {error}") from error
