"""Every Python example in the manual runs, on real ranks, and does what the text says."""

import contextlib

import manual
import manual_scenes
import pytest
from manual_scenes import SCENES
from mfsdp_comm.testing import ranks

manual_scenes.load()


def scenes_of(block):
    return [scene for words, scene in SCENES[block.page].items() if words in block.text]


def play(block):
    ((scene, _),) = scenes_of(block)
    steps = scene()
    names = block.run(next(steps) | {"__text__": block.text})
    with contextlib.suppress(StopIteration):
        steps.send(names)


@pytest.mark.parametrize("block", manual.blocks("python"), ids=str)
def test_example(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if manual_scenes.runs_elsewhere(block.page, block.text):
        return
    found = scenes_of(block)
    assert len(found) == 1, f"The example at {block} needs exactly one scene, and has {found}."
    if size := found[0][1]:
        ranks(size).run(play, block)
    else:
        play(block)


def test_every_scene_has_an_example():
    scenes = {scene for page in SCENES.values() for scene in page.values()}
    played = {scene for block in manual.blocks("python") for scene in scenes_of(block)}
    assert scenes - played == set()
