"""The manual's links, index and quoted messages are current, and no block escapes the tests."""

import ast
import re

import manual
import pytest

NOT_RUN = ("diff", "json", "mermaid", "text", "toml", "yaml")
SOURCES = sorted(manual.ROOT.glob("packages/*/src/**/*.py"))


def links_in(page):
    return re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text("utf-8"))


def exists(target, page):
    name, _, anchor = target.partition("#")
    path = page.parent / name if name else page
    if not anchor or not path.exists():
        return path.exists()
    titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles]


@pytest.mark.parametrize("page", manual.PAGES, ids=manual.name_of)
def test_links_lead_somewhere(page):
    assert [target for target in links_in(page) if not exists(target, page)] == []


def test_the_source_points_to_pages_that_exist():
    text = "".join(path.read_text("utf-8") for path in SOURCES)
    targets = re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", text)
    assert targets
    assert [target for target in targets if not exists(target, manual.PAGES[0])] == []


def test_the_readme_links_to_every_page():
    linked = {target.partition("#")[0] for target in links_in(manual.ROOT / "README.md")}
    assert set(map(manual.name_of, manual.ROOT.glob("docs/*.md"))) - linked == set()


def test_every_block_is_run_or_says_that_it_is_not_code():
    known = ("python", *manual.SHELL, *NOT_RUN)
    assert [str(block) for block in manual.blocks() if block.language not in known] == []
    text = "".join(page.read_text("utf-8") for page in manual.PAGES)
    assert len(re.findall("```|~~~", text)) == 2 * len(manual.blocks())


def strings_in(path):
    """With "…" for each value that is formatted in, as the manual writes them."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        parts = node.values if isinstance(node, ast.JoinedStr) else [node]
        if isinstance(node, (ast.JoinedStr, ast.Constant)):
            yield "".join(str(p.value) if isinstance(p, ast.Constant) else "…" for p in parts)


def test_the_errors_page_quotes_real_messages():
    page = (manual.ROOT / "docs/errors.md").read_text("utf-8")
    section = page.partition("\n## Messages\n")[2].partition("\n## ")[0]
    first_cells = re.findall(r"^\|(.*?)\|", section, re.MULTILINE)
    quotes = re.findall("`(.*?)`", "".join(first_cells))
    strings = "\n".join(text for path in SOURCES for text in strings_in(path))
    assert quotes
    assert [quote for quote in quotes if quote not in strings] == []
