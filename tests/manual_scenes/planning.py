"""The scene for the page on planning."""

import contextlib
import io
import re
import shlex

import manual
import pytest
from mfsdp_fsdp2 import summary
from mfsdp_layout._cli import main

from . import Pages

pages = Pages("docs/planning.md")


@pages.scene("get_submodule")
def recommended_code():
    pytest.importorskip("transformers")
    from tiny_transformers import build

    model = build()
    names = yield {"model": model}
    assert summary(model).units == model.config.num_hidden_layers + 1
    assert model.is_gradient_checkpointing

    shown = next(each for each in manual.blocks("console") if each.page in pages.pages)
    command = re.sub(r"\\\n", "", shown.text).splitlines()[0]
    _, _, verb, path, *flags = shlex.split(command)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main([verb, str(manual.ROOT / path), *flags])
    assert printed.getvalue().endswith(names["__text__"])
