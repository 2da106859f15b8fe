"""Reading a text file, however it was saved, and dealing its tokens into batches."""

import os
import re
import stat
from importlib.util import find_spec
from pathlib import Path

import torch

from .options import InputError

# Legacy encodings are left out: any bytes are valid in most, so a wrong guess would go unseen.
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# chardet would call a log binary for its colour codes and backspaces.
TERMINAL_CODES = bytes.maketrans(b"\x1b\b", b"  ")
CURE = "Save it as UTF-8 text, or name its encoding, as in --encoding cp1252."


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return the file's text, with "\\n" line ends and no byte-order mark."""
    try:
        # Every rank reads it for itself, so a pipe will not do.
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{path} is not a regular file. Give --data a text file.")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the --data path.") from None
    encoding = encoding or detect_encoding(path, content)
    try:
        text = content.decode(encoding)
    except LookupError:
        raise InputError(f"{encoding!r} is no text encoding. Try utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        found = f"byte {content[error.start]:#04x} on line {line}"
        raise InputError(f"{path} is not {encoding} text ({found}). {CURE}") from None
    if "\0" in text:
        raise InputError(f"{path} is not {encoding} text (it holds NUL characters). {CURE}")
    # Files that were joined end to end have a mark at the start of each.
    text = re.sub("\r+\n|\r", "\n", text.replace("\ufeff", ""))
    if not text.strip():
        raise InputError(f"{path} is empty. Give --data a file with some text in it.")
    return text


def detect_encoding(path: Path, content: bytes) -> str:
    if not find_spec("chardet"):
        raise InputError("--data needs chardet, or --encoding. Run: pip install chardet")
    import chardet

    encoding = chardet.detect(
        content.translate(TERMINAL_CODES),
        include_encodings=ENCODINGS,
        no_match_encoding="utf-8",
        compat_names=False,
    )["encoding"]
    if encoding is None:
        raise InputError(f"{path} is not text: it looks binary, as with NUL bytes. {CURE}")
    if os.environ.get("RANK") == "0":
        print(f"Reading {path} as {encoding.upper()}. --encoding names another.", flush=True)
    return encoding.upper()


class Batches:
    """Cuts tokens into sequences, and shuffles them anew for each pass over the text."""

    def __init__(self, tokens: torch.Tensor, batch_size: int, context: int, seed: int) -> None:
        needed = batch_size * context + 1
        if len(tokens) < needed:
            raise InputError(
                f"The text has {len(tokens)} tokens, but one batch takes {needed}. "
                "Give --data a longer text, or lower --batch-size or --context."
            )
        # A sequence carries one more token: the target of its last position.
        self._sequences = tokens.unfold(0, context + 1, context)
        self._batch_size = batch_size
        self._seed = seed

    def for_step(self, step: int) -> torch.Tensor:
        """Return all ranks' sequences for a step, counted from 1."""
        epoch, index = divmod(step - 1, len(self._sequences) // self._batch_size)
        generator = torch.Generator().manual_seed(hash((self._seed, epoch)))
        order = torch.randperm(len(self._sequences), generator=generator)
        return self._sequences[order.narrow(0, index * self._batch_size, self._batch_size)].long()
