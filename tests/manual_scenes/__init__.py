"""What each Python example in the manual takes for granted, and what it must do.

A scene yields the names that its example uses, is sent the example's variables, and checks them.
Each module here serves some pages. Within a page, words from the example pick the scene.
"""

import collections

SCENES = collections.defaultdict(dict)
# For examples that need another session's packages, or are whole programs: the test that runs them.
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
