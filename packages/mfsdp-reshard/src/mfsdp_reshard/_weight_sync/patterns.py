"""How the map's entries match names: by whole dotted components, anywhere in the name."""

from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

from .._errors import LayoutError, some

T = TypeVar("T")


class Match(NamedTuple):
    key: str
    before: str
    after: str

    def replaced(self, middle: str) -> str:
        return ".".join(filter(None, (self.before, middle, self.after)))


class Patterns(Generic[T]):
    """One argument of the map. It remembers which of its entries have matched."""

    def __init__(self, label: str, entries: Mapping[str, T]) -> None:
        self._label, self._entries = label, entries
        self._unmatched = set(entries)

    def __getitem__(self, match: Match) -> T:
        return self._entries[match.key]

    def find(self, *names: str) -> Match | None:
        """The one entry that matches any of `names`, which all stand for the same tensor."""
        matches = {each.key: each for name in reversed(names) for each in self._matches(name)}
        if len(matches) > 1:
            raise LayoutError(
                f"{self._label} covers {names[0]!r} twice, with {some(map(repr, matches))}. "
                "Remove an entry, or make it longer."
            )
        return next(iter(matches.values()), None)

    def rewrite(self: "Patterns[str]", name: str) -> str:
        """`name` with every match replaced. Several entries may match, but not overlap."""
        result, rest = [], name
        for match in sorted(self._matches(name), key=lambda each: (len(each.before), each.key)):
            own = _match(match.key, rest)
            if own is None or own.after != match.after:
                self.find(name)
            assert own is not None
            result += [own.before, self[match]]
            rest = own.after
        return ".".join(filter(None, [*result, rest]))

    def require_all_matched(self, where: str) -> None:
        if self._unmatched:
            raise LayoutError(
                f"{self._label} has {some(map(repr, sorted(self._unmatched)))}, which matches no "
                f"tensor {where}. An entry is one or more whole parts of a dotted name. Correct "
                "it or remove it."
            )

    def _matches(self, name: str) -> list[Match]:
        matches = [match for key in self._entries if (match := _match(key, name))]
        self._unmatched.difference_update(match.key for match in matches)
        return matches


def _match(key: str, name: str) -> Match | None:
    """The first place of `key` in `name`. The empty key matches the start of every name."""
    if not key:
        return Match(key, "", name)
    before, found, after = f".{name}.".partition(f".{key}.")
    return Match(key, before[1:], after[:-1]) if found else None
