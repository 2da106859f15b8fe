"""Runs the contenders on one collective, taking turns so that a noisy machine slows all alike."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mfsdp_comm._backend import Backend
from mfsdp_comm._operation import dtype_name
from mfsdp_comm._tools.bench.contenders import LOCAL, Call, Contender
from mfsdp_comm._tools.bench.meters import DeviceMemory, weigh
from mfsdp_comm._tools.bench.timing import Gemm, Timer
from mfsdp_comm._tools.trial import Trial

ROUNDS = 9


class WrongResultError(RuntimeError):
    pass


@dataclass(frozen=True)
class Row:
    """Sizes and bandwidths are as nccl-tests defines them. A GB is 10**9 bytes."""

    operation: str
    bytes: int  # Of the whole buffer.
    dtype: str
    contender: str
    microseconds: float  # The median of the rounds.
    algorithm_gb_per_s: float
    bus_gb_per_s: float
    over_local: float
    # With --gemm: time when the two run together, over time alone.
    gemm_slowdown: float | None = None
    collective_slowdown: float | None = None
    # On an accelerator: the fullest rank's, with the buffers that all contenders share.
    device_memory: DeviceMemory | None = None


def measure(
    backend: Backend,
    trial: Trial,
    contenders: Sequence[Contender],
    seconds: float,
    gemm: Gemm | None,
) -> list[Row]:
    """`seconds` is how long each contender runs, over all rounds."""
    timer = Timer(backend.device)
    trial.whole.zero_()
    trial.shard.zero_()
    # First, while no other contender holds anything.
    memory = {each.name: _weigh(backend, trial, each) for each in contenders}
    calls = {each.name: _checked(backend, trial, each) for each in contenders}
    # Repeated sums of zeros stay zeros. Others would overflow.
    trial.whole.zero_()
    repeats = {name: timer.repeats_for(call, seconds / ROUNDS) for name, call in calls.items()}
    rounds = [
        {name: timer.time(call, repeats[name]) for name, call in calls.items()}
        for _ in range(ROUNDS)
    ]
    medians = {name: statistics.median(each[name] for each in rounds) for name in calls}
    rows = []
    for name, call in calls.items():
        row = _row(trial, name, medians[name], medians[LOCAL.name])
        if gemm is not None:
            alone = timer.slowest(gemm.seconds_alone(seconds))
            with gemm.running() as products:
                together = timer.time(call, repeats[name] * ROUNDS)
            row = replace(
                row,
                gemm_slowdown=timer.slowest(statistics.fmean(products)) / alone,
                collective_slowdown=together / medians[name],
            )
        rows.append(replace(row, device_memory=memory[name]))
    return rows


def _weigh(backend: Backend, trial: Trial, contender: Contender) -> DeviceMemory | None:
    return weigh(backend.device, lambda: contender.prepare(trial)())


def _checked(backend: Backend, trial: Trial, contender: Contender) -> Call:
    """The contender's call, once it has given the right bits on every rank."""
    call = contender.prepare(trial)
    if contender.communicates:
        trial.fill(seed=0)
        call()
        faults = backend.exchange((trial.fault(seed=0) or "").encode(), tag="checking a result")
        for rank, fault in enumerate(faults):
            if fault:
                raise WrongResultError(f"With {contender.name} on rank {rank}, {fault.decode()}")
    return call


def _row(trial: Trial, name: str, seconds: float, local_seconds: float) -> Row:
    algorithm = trial.whole.nbytes / seconds / 1e9
    passes = 2 if trial.kind == "all_reduce" else 1
    bus = algorithm * passes * (trial.world_size - 1) / trial.world_size
    dtype = dtype_name(trial.whole.dtype)
    over_local = seconds / local_seconds
    return Row(
        trial.kind, trial.whole.nbytes, dtype, name, seconds * 1e6, algorithm, bus, over_local
    )
