"""The code blocks in the READMEs and in docs/."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # The one that the examples name.
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/**/*.md")),
    *sorted(ROOT.glob("examples/**/*.md")),
    *sorted(ROOT.glob("packages/*/README.md")),
]
SHELL = ("sh", "bash", "console")
_FENCED = re.compile(r"^ *```(.*?)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    def run(self, names, **strings):
        """Run Python with `names` and torch in scope, and some of its strings replaced."""
        import torch  # Here, because the checks of the text do without it.

        text = self.text
        for old, new in strings.items():
            text = text.replace(f'"{old}"', repr(new))
        scope = {"torch": torch, **names}
        exec(compile("\n" * self.line + text, ROOT / self.page, "exec"), scope)
        return scope


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(*languages):
    return [
        Block(name_of(page), text.count("\n", 0, found.end(1)) + 1, language, textwrap.dedent(code))
        for page in PAGES
        for text in [page.read_text("utf-8")]
        for found in _FENCED.finditer(text)
        for language, code in [found.groups()]
        if not languages or language in languages
    ]


def find(page, words):
    (block,) = (each for each in blocks("python") if each.page == page and words in each.text)
    return block


def first_script():
    """The whole program whose `Model` the other examples use."""
    return find("docs/migration.md", "class Model")
