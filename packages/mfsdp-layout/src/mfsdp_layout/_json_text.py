"""Strict JSON parsing that accepts text as editors save it."""

import json
from typing import Any


def parse_json(text: str | bytes) -> Any:
    """Parse UTF-8, -16 or -32, with or without a byte-order mark. Faults are `ValueError`s."""
    if isinstance(text, str):
        text = text.removeprefix("\ufeff")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    except UnicodeDecodeError as error:
        reason = f"byte {error.start} is not {error.encoding.upper()} text"
    except RecursionError:
        reason = "it is nested too deeply"
    raise ValueError(f"Not valid JSON: {reason}.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # `json` would keep the last value, and a tensor would vanish without a word.
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"The key {key!r} appears twice in one JSON object; remove one.")
        found[key] = value
    return found
