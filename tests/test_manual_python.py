"""Every Python example in the manual runs, on real ranks, and does what the text says."""

import contextlib
import importlib
import pkgutil

import manual
import manual_scenes
import pytest
from manual_scenes import RUN_ELSEWHERE, SCENES
from mfsdp_comm.testing import ranks

for module in pkgutil.iter_modules(manual_scenes.__path__, "manual_scenes."):
    pytest.register_assert_rewrite(module.name)
    importlib.import_module(module.name)


def words_in(block, table):
    return [words for words in table[block.page] if words in block.text]


def play(block):
    (words,) = words_in(block, SCENES)
    steps = SCENES[block.page][words][0]()
    names = block.run(next(steps) | {"__text__": block.text})
    with contextlib.suppress(StopIteration):
        steps.send(names)


@pytest.mark.parametrize("block", manual.blocks("python"), ids=str)
def test_example(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for words in words_in(block, RUN_ELSEWHERE):
        test = manual.ROOT / "tests" / RUN_ELSEWHERE[block.page][words]
        assert f'"{words}"' in test.read_text("utf-8")
        return
    if "huggingface" in block.text:
        pytest.importorskip("transformers")
    found = words_in(block, SCENES)
    assert len(found) == 1, f"The example at {block} needs exactly one scene, and has {found}."
    size = SCENES[block.page][found[0]][1]
    if size:
        ranks(size).run(play, block)
    else:
        play(block)
