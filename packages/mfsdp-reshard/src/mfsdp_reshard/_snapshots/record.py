"""The file that makes a step count."""

import json
from typing import Any, NamedTuple

from .files import Save


class Record(NamedTuple):
    step: int
    previous: Save | None
    """The whole step that this one's state came from."""
    nodes: list[str]
    """Of each rank."""
    ranks: list[list[str]]
    """The checksums of each rank's parts."""
    sizes: dict[str, int]
    """The bytes of each part."""

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @classmethod
    def decode(cls, content: str | bytes) -> "Record":
        fields: dict[str, Any] = json.loads(content)
        return cls(**{**fields, "previous": fields["previous"] and Save(*fields["previous"])})
