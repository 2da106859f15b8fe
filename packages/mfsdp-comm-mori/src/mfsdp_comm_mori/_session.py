"""MORI's state in this process: one group, one heap and one workspace, until the process ends.

MORI ignores a second start, and its compiled kernels keep the first one's state, so nothing here
is ever finalized. Every backend on the same ranks shares it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from mfsdp_comm import Backend, CommunicationError
from mfsdp_comm.control import Control

from mfsdp_comm_mori import _compat as compat
from mfsdp_comm_mori import _machine, _settings
from mfsdp_comm_mori._drivers import build_driver
from mfsdp_comm_mori._gatherer import Gatherer
from mfsdp_comm_mori._settings import HEAP_SIZE, Settings
from mfsdp_comm_mori._sizes import Sizes, sizes_for
from mfsdp_comm_mori._topology import Topology

T = TypeVar("T")

_MIB = 1 << 20
_LEAST_SPARE_HEAP = 16 * _MIB  # For MORI's flags, in a heap whose size the user chose.
_PROBLEMS_SHOWN = 8


@dataclass
class Session:
    ranks: tuple[int, ...]
    device: torch.device
    settings: Settings
    gatherer: Gatherer | None = None
    # False until MORI has started, and after a failed gather. The gatherer is kept even then:
    # kernels that will never finish may still use its memory.
    healthy: bool = False

    def fits(self, settings: Settings) -> bool:
        return settings._replace(heap=settings.heap or self.settings.heap) == self.settings


current: Session | None = None


def start(backend: Backend, topology: Topology, settings: Settings, largest_gather: int) -> None:
    """Start MORI on the backend's group. Collective; raises on every rank or on none."""
    global current
    sizes = sizes_for(max(largest_gather, settings.largest_gather or 0), topology, settings)
    device, step = backend.device, f"starting MORI for shards of {sizes.shard} bytes"
    with compat.cuda.device(device):
        heap = _together(backend, step, lambda: _heap_bytes(sizes, settings, device))
        _settings.export(settings, heap)
        # MORI's own helper would ask global rank 0 for the id, which a shard group may lack.
        ours = _together(backend, step, lambda: _unique_id(backend.rank))
        unique_id = backend.exchange(ours, tag=step)[0]
        session = current = Session(backend.global_ranks, device, settings._replace(heap=heap))
        _together(backend, step, lambda: _initialize(backend, unique_id))
        driver = _together(
            backend, step, lambda: build_driver(backend.rank, topology, sizes, settings, device)
        )
        # MORI sets its workspace up on the current stream, which later gathers may not follow.
        compat.cuda.synchronize(device)
    session.gatherer = Gatherer(driver, topology.ranks, sizes.shard, device)
    session.healthy = True


def _heap_bytes(sizes: Sizes, settings: Settings, device: torch.device) -> int:
    """Checked here, because MORI ends the process when it cannot allocate."""
    heap = settings.heap or sizes.heap
    if heap < sizes.in_heap + _LEAST_SPARE_HEAP:
        raise CommunicationError(
            f"{HEAP_SIZE} is {heap // _MIB} MiB, too little for a workspace of "
            f"{sizes.in_heap // _MIB} MiB. Unset it, or set it to {sizes.heap >> 30}G."
        )
    compat.cuda.empty_cache()  # The heap lies outside PyTorch's allocator.
    free, _ = compat.cuda.mem_get_info(device)
    if free < heap:
        raise CommunicationError(
            f"MORI's heap needs {heap // _MIB} MiB, and the GPU has {free // _MIB} MiB free. "
            f"Shard smaller modules, free some memory, or set a smaller {HEAP_SIZE}."
        )
    return heap


def _unique_id(rank: int) -> bytes:
    return b"" if rank else bytes(_machine.shmem().shmem_get_unique_id())


def _initialize(backend: Backend, unique_id: bytes) -> None:
    shmem, place = _machine.shmem(), (backend.rank, backend.world_size)
    status = shmem.shmem_init_attr(shmem.MORI_SHMEM_INIT_WITH_UNIQUEID, *place, unique_id)
    if status != 0:
        raise CommunicationError(
            f"shmem_init_attr returned {status}. Check MORI_SOCKET_IFNAME and MORI_RDMA_DEVICES, "
            "and run `mfsdp-comm preflight --backend mori`."
        )
    if (found := (shmem.shmem_mype(), shmem.shmem_npes())) != place:
        raise CommunicationError(
            f"other code has started MORI in this process, as rank {found[0]} of {found[1]}. One "
            "process serves one group: remove that use of MORI, or choose another backend."
        )


def _together(backend: Backend, step: str, action: Callable[[], T]) -> T:
    """Run `action` on every rank. If it raises on any, all raise, and name that rank's node."""
    problem, cause = None, None
    try:
        result = action()
    except Exception as error:
        text = str(error) if isinstance(error, CommunicationError) else repr(error)
        problem, cause = f"on {_machine.host_name()}: {text}", error
    answers = Control(backend).gather(problem, step)
    failed = sorted((rank, text) for text, ranks in answers if text is not None for rank in ranks)
    if problems := [f"\n  rank {rank} {text}" for rank, text in failed]:
        shown = "".join(problems[:_PROBLEMS_SHOWN])
        message = f"MORI could not start on {len(problems)} of {backend.world_size} ranks:{shown}"
        raise CommunicationError(message) from cause
    return result
