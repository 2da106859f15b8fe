"""Carries a module's writes to a list, dictionary or dataclass back to its caller's.

Casting or moving the tensors in a container needs a copy of it, since the caller keeps its own.
Yet modules use containers to share state, such as keys and values that later layers reuse.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any


class Copy:
    def __init__(self, original: Any, copy: Any) -> None:
        self.original, self.copy = original, copy
        self._seen = items_of(copy)

    def write_back(self) -> None:
        """Repeat on the original what has been done to the copy since the last call."""
        seen, now = self._seen, items_of(self.copy)
        if seen.keys() == now.keys() and all(map(operator.is_, seen.values(), now.values())):
            return
        self._seen = now
        if isinstance(self.original, list):  # whose items may have shifted
            if len(now) > len(seen) and all(map(operator.is_, seen.values(), self.copy)):
                self.original.extend(self.copy[len(seen) :])  # Others may have appended too.
                return
            unconverted = dict(zip(map(id, seen.values()), self.original, strict=False))
            self.original[:] = [unconverted.get(id(item), item) for item in self.copy]
            return
        for key in seen.keys() - now.keys():
            self.original.pop(key, None)
        for key, item in now.items():
            if key not in seen or seen[key] is not item:
                set_item(self.original, key, item)


def still_shared(
    converted: list[Copy], returned: list[Copy], given: Any, output: Any
) -> list[Copy]:
    """The copies that a call's `output` hands on, in place of containers that it was `given`."""
    passed = {*_identities(given)} if returned else set()
    wanted, kept = {*_identities(output)}, []
    for each in reversed([*converted, *(c for c in returned if id(c.original) in passed)]):
        if id(each.copy) in wanted:
            wanted.update(_identities(each.original))
            kept.append(each)
    return kept[::-1]


def items_of(container: Any) -> dict[Any, Any]:
    if isinstance(container, dict):
        return dict(container)
    if isinstance(container, (list, tuple)):
        return dict(enumerate(container))
    fields = dataclasses.fields(container)
    return {each.name: getattr(container, each.name, None) for each in fields}


def set_item(container: Any, key: Any, item: Any) -> None:
    if isinstance(container, dict):
        container[key] = item
    else:
        object.__setattr__(container, key, item)  # a dataclass may be frozen


def _identities(value: Any) -> Iterator[int]:
    """Of all the containers in `value`."""
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        is_container = isinstance(value, (dict, list, tuple))
        if (is_container or dataclasses.is_dataclass(type(value))) and id(value) not in seen:
            seen.add(id(value))
            pending += items_of(value).values()
            yield id(value)
