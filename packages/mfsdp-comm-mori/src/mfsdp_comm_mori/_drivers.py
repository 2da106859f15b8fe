"""MORI's three all-gathers behind one interface. All take the input first, and 32-bit words."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from mfsdp_comm_mori import _machine
from mfsdp_comm_mori._settings import Settings
from mfsdp_comm_mori._sizes import SLICE_MIN_BYTES, Sizes
from mfsdp_comm_mori._topology import Topology


class Driver(ABC):
    needs_finish = False

    @abstractmethod
    def start(self, shard: torch.Tensor, output: torch.Tensor, stream: Any) -> None:
        """Begin a gather on `stream`, once the last one is finished."""

    def finish(self) -> None:  # noqa: B027
        """Put the rest of the gather on its stream, if `start` could not. May block."""

    def registers_output(self, shard_bytes: int) -> bool:
        """Whether MORI would register the output tensor, collectively, and write it directly."""
        return False


class OneNode(Driver):
    def __init__(self, rank: int, topology: Topology, sizes: Sizes) -> None:
        self._barrier = _machine.shmem().shmem_barrier_on_stream
        self._gather = _machine.ccl().AllgatherSdma(
            rank,
            topology.ranks,
            input_buffer_size=sizes.input_buffer,
            output_buffer_size=sizes.output_buffer,
            copy_output_to_user=True,
        )

    def start(self, shard: torch.Tensor, output: torch.Tensor, stream: Any) -> None:
        # We write into each peer's workspace, from which it may still be copying the last result.
        self._barrier(stream)
        # `capturing` only skips MORI's host waits.
        _check(self._gather(shard, output, shard.numel(), stream, capturing=True))


class AcrossNodes(Driver):
    def __init__(self, rank: int, topology: Topology, sizes: Sizes, compact: bool) -> None:
        self._compact = compact
        self._gather = _machine.ccl().HierAllGather(
            rank,
            topology.ranks,
            input_buffer_size=sizes.input_buffer,
            output_buffer_size=sizes.output_buffer,
            copy_output_to_user=True,
            ranks_per_node=topology.ranks_per_node,
            slice_min_bytes=SLICE_MIN_BYTES,
            slice_direct=compact,
        )

    def start(self, shard: torch.Tensor, output: torch.Tensor, stream: Any) -> None:
        _check(self._gather(shard, output, shard.numel(), stream))

    def registers_output(self, shard_bytes: int) -> bool:
        return self._compact and shard_bytes >= SLICE_MIN_BYTES


class HostProxy(Driver):
    needs_finish = True

    def __init__(self, rank: int, topology: Topology, sizes: Sizes, device: torch.device) -> None:
        self._barrier = _machine.shmem().shmem_barrier_on_stream
        self._gather = _machine.ccl().HostProxyHierAllGather(
            rank, topology.ranks, topology.ranks_per_node, sizes.output_buffer, device=device
        )
        self._posted: object | None = None

    def start(self, shard: torch.Tensor, output: torch.Tensor, stream: Any) -> None:
        # The proxy waits for the stream, then writes into its partner's workspace. The barrier
        # keeps that from overtaking the partner's last read.
        self._barrier(stream)
        self._posted = self._gather.call_async(shard, output, shard.numel(), stream)

    def finish(self) -> None:
        posted, self._posted = self._posted, None
        if posted is not None:
            _check(self._gather._complete(posted))  # Private, but `call_async` requires it.


def build_driver(
    rank: int, topology: Topology, sizes: Sizes, settings: Settings, device: torch.device
) -> Driver:
    """Allocate the workspace in MORI's heap. Collective."""
    if settings.mode == "host_proxy":
        return HostProxy(rank, topology, sizes, device)
    if topology.nodes == 1:
        return OneNode(rank, topology, sizes)
    return AcrossNodes(rank, topology, sizes, settings.is_compact(topology.nodes))


def _check(succeeded: bool) -> None:
    if not succeeded:
        raise RuntimeError("MORI reported a failed all-gather")
