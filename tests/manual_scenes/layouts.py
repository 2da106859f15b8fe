"""Scenes for the pages on layouts."""

from . import Pages

pages = Pages("docs/layouts.md", "packages/mfsdp-layout/README.md")


@pages.scene("from mfsdp_layout import BlockAtomic, plan", size=1)
def layouts():
    names = yield {}
    claims = [line.split("  # ") for line in names["__text__"].splitlines() if "  # " in line]
    assert claims
    for expression, value in claims:
        assert eval(expression, names) == eval(value)


@pages.scene("owner_loads", size=1)
def owners():
    names = yield {}
    loads, up, out = names["loads"], 256 * 64 * 64, 64**3
    assert sum(loads) == 8 * (up + out)
    assert max(loads) - min(loads) <= up
