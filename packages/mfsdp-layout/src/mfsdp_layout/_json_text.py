"""Strict JSON parsing that accepts text as editors save it, in bounded time and memory."""

import itertools
import json
import re
from typing import Any

# Size alone is no bound: `[],` takes 3 bytes in a file and 64 in memory.
MAX_BYTES = 50_000_000
MAX_STRINGS = 1_600_000  # keys included
MAX_VALUES = 2_600_000
MAX_DEPTH = 64

_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))
_STEPS = {"[": 1, "{": 1, "]": -1, "}": -1, ",": 0}


def parse_json(text: str | bytes, allow_repeats: bool = False) -> Any:
    """Parse UTF-8, -16 or -32, with or without a byte-order mark. Faults are `ValueError`s."""
    _limit(len(text), MAX_BYTES, "bytes")
    try:
        if not isinstance(text, str):
            text = text.decode(json.detect_encoding(text), "surrogatepass")
        text = text.removeprefix("\ufeff")
        _check_structure(text)
        return json.loads(text, object_pairs_hook=None if allow_repeats else _without_repeats)
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    except UnicodeDecodeError as error:
        reason = f"byte {error.start} is not {error.encoding.upper()} text"
    raise ValueError(f"Not valid JSON: {reason}.")


def _check_structure(text: str) -> None:
    """Count the punctuation outside strings, before the parser builds an object for each mark."""
    unescaped = text.encode("ascii", "ignore").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _NOT_PUNCTUATION).decode()
    _limit(marks.count('"') // 2, MAX_STRINGS, "strings")
    marks = re.sub('"[^"]*"?', "", marks.replace('""', ""))
    _limit(sum(map(marks.count, ",[{")), MAX_VALUES, "values")
    # Only stray closing brackets can make it longer than this, and the parser stops at the first.
    steps = map(_STEPS.__getitem__, marks[: 2 * MAX_VALUES])
    if max(itertools.accumulate(steps), default=0) > MAX_DEPTH:
        raise ValueError(f"Not valid JSON: it is nested too deeply, over {MAX_DEPTH} levels.")


def _limit(count: int, most: int, what: str) -> None:
    if count > most:
        raise ValueError(
            f"The JSON is over the limit of {most:,} {what}. It is damaged, or the wrong file."
        )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # `json` would keep the last value, and a tensor would vanish without a word.
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"The key {key[:200]!r} appears twice in one JSON object; remove one.")
        found[key] = value
    return found
