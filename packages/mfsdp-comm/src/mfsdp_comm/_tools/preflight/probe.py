"""Bit-exact collectives among some ranks, each in a child process.

A child can be killed when it hangs, takes only itself down when a vendor library exits, and
starts afresh for libraries that serve one process group in a process's life.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from mfsdp_comm._backend import Backend
from mfsdp_comm._errors import CommunicationError, SelectionError
from mfsdp_comm._launcher import RankDied, Returned, Workers
from mfsdp_comm._selection import open_backend
from mfsdp_comm._tools.job import Job, start_method
from mfsdp_comm._tools.preflight.hints import hints_of
from mfsdp_comm._tools.preflight.report import Problem
from mfsdp_comm._tools.trial import KINDS, Trial

WITHIN, ACROSS, SHARDS = "within the node", "across nodes", "in shard groups"

Groups = list[list[int]]

_USUAL_BYTES = 32 << 20

_CHECK_NETWORK = (
    "Check that GLOO_SOCKET_IFNAME, and NCCL_SOCKET_IFNAME on GPUs, name an interface over which "
    "the ranks reach each other, and that no firewall is in the way."
)
_TRY_TORCH = (
    "Run again with --backend torch. If that passes, the fault is in this backend or its vendor's "
    "library; if not, in the drivers, the network or the hardware."
)


@dataclass(frozen=True)
class Probe:
    name: str
    backend: str
    ranks: list[int]
    nbytes: int | None  # None for a size that takes the backend's path for large layers.
    seconds: float
    groups: Groups | None = None  # If the backend is to run in these parts of `ranks`.
    also_open: tuple[str, Groups] | None = None  # A backend that must accept these parts.
    unset: tuple[str, ...] = ()  # Environment variables.

    def run(self, job: Job) -> tuple[str | None, list[Problem]]:
        """The name of the backend that ran, and what went wrong on this rank."""
        with Workers([job], start_method(job.device_type)) as child:
            (outcome,) = child.call(self._attempt, seconds=self.seconds)
        if isinstance(outcome, Returned):
            result: tuple[str | None, list[Problem]] = outcome.value
            return result
        if outcome is None:
            cause = f"The collectives did not finish within {self.seconds:g} s."
            return None, [Problem(cause, f"{_CHECK_NETWORK} Or raise --timeout.")]
        if isinstance(outcome, RankDied):
            return None, [Problem(f"The process died with status {outcome.exit_code}.", _TRY_TORCH)]
        return None, [Problem(repr(outcome.error), _TRY_TORCH)]

    def _attempt(self, job: Job) -> tuple[str | None, list[Problem]]:
        # Peers give up before we are killed, and can then say whom they were waiting for.
        timeout = self.seconds * 0.8
        for variable in self.unset:
            os.environ.pop(variable, None)
        try:
            job.join_group(self.ranks, self.name, timeout)
        except Exception as error:
            return None, [Problem(f"The ranks could not connect: {error}", _CHECK_NETWORK)]
        try:
            if self.also_open is not None:
                name, groups = self.also_open
                open_backend(name, _own_group(groups, timeout), device=job.device).close()
            group = _own_group(self.groups, timeout) if self.groups else None
            backend = open_backend(self.backend, group, device=job.device)
            large = hints_of(self.backend).shard_bytes * backend.world_size
            faults = list(_faults(backend, self.nbytes or max(_USUAL_BYTES, large)))
            backend.exchange(b"", tag="end of preflight")  # No peer still needs this process.
        except SelectionError as error:
            cure = "Do as the cause says."
            if self.name == ACROSS and self.also_open is None:
                cure += (
                    " If the backend is to serve only inside nodes, as under HSDP, pass --hsdp; "
                    "for other shard groups, pass --shard-ranks."
                )
            return None, [Problem(str(error), cure)]
        except CommunicationError as error:
            return None, [Problem(str(error), f"Mend the rank that it names. {_CHECK_NETWORK}")]
        except Exception as error:
            return None, [Problem(repr(error), _TRY_TORCH)]
        return backend.name, [Problem(fault, _TRY_TORCH) for fault in faults[:1]]


def _own_group(groups: Groups, seconds: float) -> dist.ProcessGroup:
    own: dist.ProcessGroup
    own, _ = dist.new_subgroups_by_enumeration(groups, timeout=timedelta(seconds=seconds))
    return own


def _faults(backend: Backend, nbytes: int) -> Iterator[str]:
    """Small, unaligned and large buffers, before and after the memory is registered."""
    largest = max(1024, nbytes // 4 // backend.world_size)
    capacity = largest * 4 * backend.world_size
    backend.reserve([capacity])
    memory = backend.allocate(capacity, torch.uint8)
    for seed in range(2):
        for kind in KINDS:
            dtype = torch.bfloat16 if kind == "all_gather" else torch.float32
            for count in (3, 1024, largest * 4 // dtype.itemsize):
                whole = memory.view(dtype)[: count * backend.world_size]
                shard = whole.chunk(backend.world_size)[backend.rank]
                trial = Trial(kind, whole, shard, backend.rank, backend.world_size)
                trial.fill(seed)
                trial.start(backend).wait()
                if fault := trial.fault(seed):
                    yield fault
        backend.register()
