"""States that can be saved but not restored well. Otherwise they would show only after a crash."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from .._errors import some
from .optimizers import optimizers_of
from .state import FlatState, is_tensor, is_under
from .votes import SnapshotError

_PASS_OPTIMIZER = "Pass the optimizer itself."


class Pitfalls:
    """Compares each state that is saved with the earlier ones."""

    def __init__(self) -> None:
        self._entries: set[tuple[str, Any]] | None = None
        """The names and shapes that a restarted script would give to `restore`."""
        self._unseen: Collection[str] = ()
        """Statefuls whose entries are not among them yet."""
        self._groups: dict[str, tuple[int, Any]] = {}
        """Of each optimizer's dictionary: the last save's step, and its `param_groups`."""
        self._told: set[str] = set()

    def expect(self, state: Any) -> None:
        """The state given to `restore`. No `state_dict` is called, since some step an optimizer."""
        flat = FlatState(state, exports=False)
        self._entries, self._unseen = _entries_of(flat), list(flat.statefuls)

    def check(self, step: int, flat: FlatState) -> list[str]:
        """Returns warnings, each kind once."""
        notes = {"old": self._old_optimizers(step, flat), "new": self._changed_entries(flat)}
        news = {kind: note for kind, note in notes.items() if note and kind not in self._told}
        self._told.update(news)
        return list(news.values())

    def _old_optimizers(self, step: int, flat: FlatState) -> str | None:
        note, groups = None, {}
        for name, each in _optimizer_dictionaries("", flat.state):
            groups[name] = step, each["param_groups"]
            last_step, last = self._groups.get(name, (step, None))
            if last is each["param_groups"] and last_step != step:
                old = f"{name or 'The state'!r} is the optimizer's state_dict() of an earlier step"
                if not each["state"]:
                    raise SnapshotError(f"{old}, and has none of its state. {_PASS_OPTIMIZER}")
                note = f"{old}, so snapshots miss changes of its learning rate. {_PASS_OPTIMIZER}"
        self._groups = groups
        return note

    def _changed_entries(self, flat: FlatState) -> str | None:
        if self._entries is None:
            return None
        earlier, self._entries = self._entries, _entries_of(flat)
        changed = {name for name, _ in earlier ^ self._entries}
        # An optimizer's entries are made as the snapshot needs them.
        exempt = [*self._unseen, *optimizers_of(flat)]
        self._unseen = ()
        if not (names := [n for n in changed if not any(is_under(n, key) for key in exempt)]):
            return None
        return (
            f"Since restore, {some(map(repr, sorted(names)))} came, went or changed shape, so a "
            "restarted script would refuse this snapshot. Make each key and tensor at the start, "
            "put a growing dictionary of plain values into a list, and pass an optimizer itself."
        )


def _entries_of(flat: FlatState) -> set[tuple[str, Any]]:
    return {(name, leaf.shape if is_tensor(leaf) else None) for name, leaf in flat.leaves.items()}


def _optimizer_dictionaries(name: str, value: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if isinstance(value, Mapping):
        if "state" in value and "param_groups" in value:
            yield name, value
        else:
            for key, child in value.items():
                if isinstance(child, Mapping | list | tuple):
                    yield from _optimizer_dictionaries(f"{name}.{key}".lstrip("."), child)
    elif value and isinstance(value[0], Mapping):  # Such as a list of optimizers' dictionaries.
        yield from _optimizer_dictionaries(name, dict(enumerate(value)))
