"""Shows how far a rank has got."""

import contextlib
from collections.abc import Callable, Iterator

from tqdm import tqdm

from ._errors import LayoutError

Progress = bool | Callable[[int, int], object]


def check_progress(progress: Progress) -> None:
    if not (isinstance(progress, bool) or callable(progress)):
        raise LayoutError(f"progress must be a bool or a function (done, total), not {progress!r}.")


@contextlib.contextmanager
def track(progress: Progress, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each further number of bytes. Only that function can raise."""
    done, bar = 0, None

    def advance(nbytes: int) -> None:
        nonlocal done, bar
        done += nbytes
        if callable(progress):
            progress(done, total)
        elif progress:
            if bar is None:
                bar = tqdm(
                    desc="Resharding", total=total, unit="B", unit_scale=True, unit_divisor=1024
                )
            bar.update(nbytes)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.close()
