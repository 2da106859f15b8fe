"""Reading a text file, however it was saved, and dealing its tokens into batches."""

import codecs
import re
import stat
from pathlib import Path

import torch

from .options import InputError

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
    codecs.BOM_UTF8: "UTF-8",
}


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return the file's text, with "\\n" line ends and no byte-order mark."""
    try:
        # Every rank reads it for itself, so a pipe will not do.
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{path} is not a regular file. Give --data a text file.")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the --data path.") from None
    encoding = encoding or detect_encoding(content)
    cure = "Save it as UTF-8 text, or name its encoding, as in --encoding cp1252."
    try:
        text = content.decode(encoding)
    except LookupError:
        raise InputError(f"{encoding!r} is no text encoding. Try utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        found = f"byte {content[error.start]:#04x} on line {line}"
        raise InputError(f"{path} is not {encoding} text ({found}). {cure}") from None
    if "\0" in text:
        raise InputError(f"{path} is not {encoding} text (it holds NUL characters). {cure}")
    # Files that were joined end to end have a mark at the start of each.
    text = re.sub("\r+\n|\r", "\n", text.replace("\ufeff", ""))
    if not text.strip():
        raise InputError(f"{path} is empty. Give --data a file with some text in it.")
    return text


def detect_encoding(content: bytes) -> str:
    for mark, encoding in BYTE_ORDER_MARKS.items():
        if content.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in its line ends and spaces: each has a zero byte on one side.
    even, odd = content[0::2].count(0), content[1::2].count(0)
    if max(even, odd) > len(content) / 20 and min(even, odd) < max(even, odd) / 10:
        return "UTF-16-BE" if even > odd else "UTF-16-LE"
    return "UTF-8"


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
