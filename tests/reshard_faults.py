"""Injects a fault at a line of a reshard, and checks that the ranks agree on what came of it."""

import contextlib
import os
import random
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import mfsdp_reshard
import torch
import torch.distributed as dist
from interrupting import COMM, ENGINE
from mfsdp_reshard import ReshardError

RESHARD = str(Path(mfsdp_reshard.__file__).parent)
IS_WHOLE = bool(os.environ.get("MFSDP_WHOLE_SWEEP"))
SWEEP_SECONDS = 3600 if IS_WHOLE else 280
PROMPT_SECONDS = 20  # Far below the process group's timeout, and enough on a busy machine.


class Preempted(Exception):
    """What the handler of SIGTERM raises."""


def throw(error):
    raise error


# What a fault does, and what the call may raise on its rank.
FAULTS = {
    "SIGINT": (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
    "SIGTERM": (lambda: signal.raise_signal(signal.SIGTERM), Preempted),
    "interrupt": (lambda: throw(KeyboardInterrupt()), KeyboardInterrupt),
    "memory": (lambda: throw(torch.OutOfMemoryError("injected")), ReshardError),
}


@contextlib.contextmanager
def raising_handlers():
    ours = {
        signal.SIGINT: signal.default_int_handler,
        signal.SIGTERM: lambda *_: throw(Preempted()),
    }
    before = {number: signal.signal(number, handler) for number, handler in ours.items()}
    try:
        yield
        assert {number: signal.getsignal(number) for number in ours} == ours
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def attempt(call):
    """The class and the text of what `call` raises, or None."""
    start, outcome = time.monotonic(), None
    try:
        call()
    except (KeyboardInterrupt, Preempted, ReshardError) as error:
        outcome = type(error), str(error)
    assert time.monotonic() - start < PROMPT_SECONDS
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    return outcome


@contextlib.contextmanager
def failing(owner, name, call, fault):
    """Have `fault` happen before the call with that number, or after the first if it is 0."""
    real, calls = getattr(owner, name), []

    def stand_in(*arguments, **options):
        calls.append(None)
        if len(calls) == call:
            fault()
        result = real(*arguments, **options)
        if (call, len(calls)) == (0, 1):
            fault()
        return result

    with mock.patch.object(owner, name, stand_in):
        yield


def fail_at(job, stage, fault, culprits):
    """`stage` is the first three arguments of `failing`. Returns what `attempt` does."""
    fired = []

    def happen():
        fired.append(None)
        FAULTS[fault][0]()

    is_culprit = dist.get_rank() in culprits
    with raising_handlers(), failing(*stage, happen) if is_culprit else contextlib.nullcontext():
        outcome = attempt(job.reshard)
    assert bool(fired) == is_culprit
    check_outcome(outcome, fault, is_culprit, job.is_new)
    return outcome


def check_outcome(outcome, fault, has_fired, is_new):
    """Every rank has the old layout and raised, or has the new one. No signal is lost."""
    assert len(set(everyones(is_new))) == 1
    if has_fired and (fault != "memory" or not is_new):
        assert outcome is not None and outcome[0] is FAULTS[fault][1], outcome
    elif is_new:
        assert outcome is None, outcome
    else:
        assert outcome is not None and outcome[0] is ReshardError, outcome


class Injector:
    """Counts the visits to each line, and has `fault` happen on reaching `target`."""

    def __init__(self, fault=None, target=None):
        self.counts, self.has_fired, self._fault, self._target = {}, False, fault, target
        self._has_begun = False

    def __call__(self, frame, event, _):
        if not frame.f_code.co_filename.startswith((RESHARD, ENGINE, COMM)):
            return None
        # A fault in the few lines before this one is a fault before the call.
        self._has_begun |= frame.f_code.co_name == "hold"
        if event == "line" and self._has_begun and not self.has_fired:
            line = (frame.f_code.co_filename, frame.f_lineno, frame.f_lasti, frame.f_code.co_name)
            count = self.counts[line] = self.counts.get(line, 0) + 1
            if (line, count) == self._target:
                self.has_fired = True
                FAULTS[self._fault][0]()
        return self

    def run(self, call):
        sys.settrace(self)
        try:
            call()
        finally:
            sys.settrace(None)


def sweep(new_job, fault, culprits, sample, wanted=lambda file, function: True):
    """Have `fault` hit the first and the last visit to lines, on the ranks in `culprits`.

    A job has `reshard()`, `is_new` and `go_on()`. With MFSDP_WHOLE_SWEEP set, `sample` is ignored.
    Returns whether each fault left the new layout.
    """
    for _ in range(2):  # The first call of a process runs lines that no later one does.
        job, lister = new_job(), Injector()
        lister.run(job.reshard)
        job.go_on()
    counts = everyones(lister.counts)[culprits[0]]
    lines = [line for line in counts if wanted(Path(line[0]).name, line[3])]
    moments = [(line, count) for line in lines for count in sorted({1, counts[line]})]
    if not IS_WHOLE:
        moments = random.Random(f"{fault}{culprits}").sample(moments, sample)
    outcomes = []
    for moment in moments:
        try:
            outcomes.append(_try_moment(new_job(), fault, culprits, moment))
        except Exception as error:
            (file, line, *_), count = moment
            raise AssertionError(f"After {fault} at {file}:{line}, on visit {count}") from error
    return outcomes


def _try_moment(job, fault, culprits, moment):
    injector = Injector(fault, moment)
    with raising_handlers():
        is_culprit = dist.get_rank() in culprits
        outcome = attempt(lambda: injector.run(job.reshard) if is_culprit else job.reshard())
    is_new = job.is_new
    check_outcome(outcome, fault, injector.has_fired, is_new)
    job.go_on()
    return is_new
