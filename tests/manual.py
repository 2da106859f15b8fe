"""The code blocks in the READMEs and in docs/."""

import re
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # The one that the examples name.
PAGES = [
    ROOT / "README.md",
    *sorted(
        [*ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md"), ROOT / "examples/README.md"]
    ),
]


class Block(NamedTuple):
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    def run(self, names, **strings):
        """Run Python with `names` and torch in scope, and some of its strings replaced."""
        text = self.text
        for old, new in strings.items():
            text = text.replace(f'"{old}"', repr(new))
        scope = {"torch": torch, **names}
        exec(compile("\n" * self.line + text, ROOT / self.page, "exec"), scope)
        return scope


def blocks(*languages):
    return [
        Block(str(page.relative_to(ROOT)), text.count("\n", 0, found.end(1)) + 1, *found.groups())
        for page in PAGES
        for text in [page.read_text("utf-8")]
        for found in re.finditer(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
        if not languages or found[1] in languages
    ]


def find(page, words):
    (block,) = (each for each in blocks("python") if each.page == page and words in each.text)
    return block
