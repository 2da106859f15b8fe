"""Decides which saved value each name of a state gets, or refuses the state.

One name may have several *variants*: a plain value or tensor has one for each content that ranks
gave it, and a sharded tensor one for each mesh. A name with several is per-rank state.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from .._errors import some
from .record import Record
from .state import is_sharded, is_tensor, is_under
from .votes import SnapshotError

RULES = ("keep", "first")
_OTHER_MODEL = "If it is another model's, use another folder or call remove()."


class Variant(NamedTuple):
    key: str
    shape: list[int] | None
    """None for a plain value."""
    part: str
    """One that holds it."""


class Catalogue:
    """Every name in a step, with its variants. `listed` has each part's names, keys and shapes."""

    def __init__(
        self,
        record: Record,
        listed: Mapping[str, Any],
        rank: int,
        size: int,
        per_rank: Mapping[str, str],
    ) -> None:
        self._step, self._old_size, self._size = record.step, len(record.ranks), size
        self._per_rank = per_rank
        self.variants: dict[str, dict[str, Variant]] = {}
        """The lowest rank's comes first."""
        seen: set[int] = set()
        for part in (part for parts in record.ranks for part in parts):
            if id(listed[part]) not in seen:  # Most ranks' listings are one object.
                seen.add(id(listed[part]))
                for name, key, shape in listed[part]:
                    self.variants.setdefault(name, {}).setdefault(key, Variant(key, shape, part))
        self._own = {
            name: Variant(key, shape, part)
            for part in (record.ranks[rank] if self._old_size == size else [])
            for name, key, shape in listed[part]
        }

    def is_kept(self, name: str) -> bool:
        """Whether the snapshot has no say in it. Its keys may then differ too."""
        return self._old_size != self._size and self._rule(name) == "keep"

    def names_for(self, optimizer: str) -> Collection[str]:
        """This rank's, if it saved that optimizer. Pipeline stages all number theirs from 0."""
        is_own = any(name.startswith(f"{optimizer}.param_groups") for name in self._own)
        return self._own if is_own else self.variants

    def require_same_names(self, wanted: set[str], ignored: tuple[str, ...]) -> None:
        """`wanted` are all ranks' names, and `ignored` are prefixes."""
        for key in self._per_rank:
            if not any(is_under(name, key) for name in (*wanted, *self.variants)):
                raise SnapshotError(
                    f"per_rank names {key!r}, which is not in the state. Join nested keys by dots."
                )

        def counted(names: Iterable[str]) -> list[str]:
            return sorted(n for n in names if not (n.startswith(ignored) or self.is_kept(n)))

        extra, absent = counted(self.variants.keys() - wanted), counted(wanted - {*self.variants})
        faults = [
            f"Only {side} has {some(map(repr, names))}."
            for side, names in (("the snapshot", extra), ("the state", absent))
            if names
        ]
        if any(".state." in f".{name}" for name in extra):
            faults.append(
                "A new optimizer's state_dict() is empty: pass the optimizer itself, or use "
                "torch.distributed.checkpoint.state_dict.get_state_dict."
            )
        if faults:
            raise self._misfit(" ".join(faults))

    def choose(self, leaves: Mapping[str, Any]) -> dict[str, Variant]:
        """For this rank. Names that it keeps as they are get none."""
        chosen, undecided = {}, []
        for name, leaf in leaves.items():
            if self._rule(name) == "keep" and is_sharded(leaf):
                raise SnapshotError(
                    f"per_rank would keep the sharded tensor {name!r} from being restored. Name "
                    "only the keys that belong to one rank."
                )
            if name in self._own:
                chosen[name] = self._own[name]
            elif self._rule(name) == "keep":
                continue
            elif len(self.variants[name]) == 1 or self._rule(name) == "first":
                chosen[name] = next(iter(self.variants[name].values()))
            else:
                undecided.append(name)
        if misfits := [
            f"{name!r} is {_spell(each.shape)} in the snapshot and {_spell(shape)} in the state"
            for name, each in chosen.items()
            if each.shape != (shape := _shape_of(leaves[name]))
        ]:
            raise self._misfit(f"{some(misfits)}.")
        if staged := [name for name in undecided if is_sharded(leaves[name])]:
            raise SnapshotError(
                f"Several meshes saved {some(map(repr, staged))} in step {self._step}, so a job of "
                "another size cannot tell which to take. Nothing was changed. If they held the "
                f"same values, pass per_rank={{{staged[0]!r}: 'first'}}. Pipeline stages do not: "
                "restore with the same number of ranks, and give each stage keys of its own."
            )
        if undecided:
            raise SnapshotError(
                f"{some(map(repr, undecided))} differed between the {self._old_size} ranks that "
                f"saved step {self._step}, so the job's {self._size} cannot each get their own. "
                f"Nothing was changed. Pass per_rank={{{undecided[0]!r}: 'keep'}} to leave it as "
                "it is, or 'first' to give every rank the first one's."
            )
        return chosen

    def _rule(self, name: str) -> str | None:
        keys = [key for key in self._per_rank if is_under(name, key)]
        return self._per_rank[max(keys, key=len)] if keys else None

    def _misfit(self, faults: str) -> SnapshotError:
        return SnapshotError(
            f"The snapshot of step {self._step} does not fit the state, and nothing was changed. "
            f"{faults} {_OTHER_MODEL}"
        )


def _shape_of(leaf: Any) -> list[int] | None:
    return list(leaf.shape) if is_tensor(leaf) else None


def _spell(shape: list[int] | None) -> str:
    return "a plain value" if shape is None else f"a tensor of shape {tuple(shape)}"
