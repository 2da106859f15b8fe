"""A time limit for a call to the store.

A TCPStore waits for most replies without one. If its host loses power, the call blocks until TCP
gives up, a quarter of an hour later, and the launcher sees no failure to restart from.
"""

import _thread
import queue
from collections.abc import Callable
from typing import Any, TypeVar

from mfsdp_comm._errors import CommunicationError

_T = TypeVar("_T")


def store_is_silent(seconds: float) -> CommunicationError:
    return CommunicationError(
        f"The process group's store did not answer in {seconds:g} s. Its host may be down."
    )


def call_store(call: Callable[[], _T], seconds: float) -> _T:
    """After the time limit this raises, and leaves the call waiting in its thread."""
    outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def run() -> None:
        try:
            outcomes.put(call())
        except BaseException as error:
            outcomes.put(error)

    _thread.start_new_thread(run, ())  # Ctrl-C could land between the lines of `Thread.start`.
    try:
        outcome: _T | BaseException = outcomes.get(timeout=seconds)
    except queue.Empty:
        raise store_is_silent(seconds) from None
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome
