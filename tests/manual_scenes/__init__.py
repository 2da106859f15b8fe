"""What each Python example in the manual takes for granted, and what it must do.

A scene yields the names that its example uses, is sent the example's variables, and checks them.
Each module here serves some pages. Within a page, words from the example pick the scene.
"""

import collections
import importlib
import pkgutil
import sys

import manual
import pytest

SCENES = collections.defaultdict(dict)
# For examples and commands that need another session's packages or a set-up of their own: the test
# that runs them. It has to quote the words, as a call of `manual.find` does.
RUN_ELSEWHERE = collections.defaultdict(dict)


class Pages:
    def __init__(self, *pages):
        self.pages = pages

    def scene(self, *words, size=2):
        """`size` is the number of ranks, or 0 to run in pytest's process."""

        def register(function):
            for page in self.pages:
                SCENES[page].update(dict.fromkeys(words, (function, size)))
            return function

        return register

    def run_elsewhere(self, words, test):
        for page in self.pages:
            RUN_ELSEWHERE[page][words] = test


def load():
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        if module.name not in sys.modules:
            pytest.register_assert_rewrite(module.name)
            importlib.import_module(module.name)


def runs_elsewhere(page, text):
    tests = {words: test for words, test in RUN_ELSEWHERE[page].items() if words in text}
    for words, test in tests.items():
        assert f'"{words}"' in (manual.ROOT / "tests" / test).read_text("utf-8")
    return bool(tests)
