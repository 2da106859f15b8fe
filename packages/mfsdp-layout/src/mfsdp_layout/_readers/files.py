"""Reads JSON files within the limits, and names the file in every error."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._json_text import MAX_BYTES, parse_json

MAX_TENSORS = 500_000
MAX_FILES = 100_000
MAX_NAME_LENGTH = 1_000
_MAX_PATH_LENGTH = 255
_MAX_MESSAGE_LENGTH = 2_000


class ModelError(ValueError):
    """A file that cannot be used. The message names it."""


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except FileNotFoundError:
        raise ModelError(f"{path}: No such file or folder. Nothing is downloaded.") from None
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}.") from None
    except (TypeError, ValueError) as error:
        raise ModelError(f"{path}: {str(error)[:_MAX_MESSAGE_LENGTH]}") from None


def read_json(
    path: Path, wanted: str = "a JSON file", *, allow_repeats: bool = False
) -> dict[str, Any]:
    """The object in a JSON file. `wanted` tells the user what to pass in place of a wrong file.

    With `allow_repeats`, a key that appears twice has its last value, as in transformers.
    """
    with blaming(path):
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
        if not text.strip():
            raise ValueError("The file is empty.")
        if text.startswith((b"PK", b"GGUF", b"\x80")):
            raise ValueError(f"This kind of file cannot be read. Pass {wanted}.")
        document = parse_json(text, allow_repeats)
        if not isinstance(document, dict):
            raise ValueError(f"It is not a JSON object. Pass {wanted}.")
        return document


def read_index(path: Path) -> dict[str, Path]:
    """The file that a sharded checkpoint's index gives for each tensor."""
    with blaming(path):
        return files_in_index(read_json(path, "an index"), path.parent)


def files_in_index(index: dict[str, Any], folder: Path) -> dict[str, Path]:
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError("It is not a safetensors index with a weight_map.")
    check_names(weight_map)
    for name, file in weight_map.items():
        if not isinstance(file, str) or not 0 < len(file) <= _MAX_PATH_LENGTH:
            raise ValueError(f"What it gives for {name!r} is not the name of a file.")
    if len(files := set(weight_map.values())) > MAX_FILES:
        raise ValueError(f"It names {len(files):,} files; the limit is {MAX_FILES:,}.")
    paths = {file: folder / file for file in files}
    return {name: paths[file] for name, file in weight_map.items()}


def check_names(names: Collection[str]) -> None:
    check_count(len(names))
    if len(longest := max(names, key=len, default="")) > MAX_NAME_LENGTH:
        raise ValueError(
            f"The name that starts {longest[:40]!r} is over the limit of {MAX_NAME_LENGTH:,} "
            "characters."
        )


def check_count(tensors: int) -> None:
    if tensors > MAX_TENSORS:
        raise ValueError(f"It has {tensors:,} tensors or more; the limit is {MAX_TENSORS:,}.")
