"""`Shard(0)` to `Shard(1)` on two ranks."""

import os
from collections.abc import Callable
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from .._transfer import plan_transfer, transfer
from .timing import clock, race


def measure(count: int, side: int, repeats: int) -> dict[str, float]:
    """Milliseconds for `count` float32 matrices of `side` by `side`."""
    mesh, rank = DeviceMesh("cpu", [0, 1]), dist.get_rank()
    torch.manual_seed(0)
    source, destination, expected = {}, {}, {}
    for name in map(str, range(count)):
        full = torch.rand(side, side)
        source[name] = DTensor.from_local(full.chunk(2)[rank].clone(), mesh, [Shard(0)])
        expected[name] = full.chunk(2, 1)[rank].contiguous()
        destination[name] = DTensor.from_local(torch.zeros(side, side // 2), mesh, [Shard(1)])
    # Each rank keeps a quarter of the elements and trades another.
    outgoing, incoming, held, copied = (torch.ones(count * side * side // 4) for _ in range(4))

    def raw() -> None:
        works = dist.batch_isend_irecv(
            [dist.P2POp(dist.irecv, incoming, 1 - rank), dist.P2POp(dist.isend, outgoing, 1 - rank)]
        )
        copied.copy_(held)
        for work in works:
            work.wait()

    def redistribute() -> list[torch.Tensor]:
        return [each.redistribute(mesh, [Shard(1)]).to_local() for each in source.values()]

    first = clock(lambda: transfer(source, destination))
    plan = plan_transfer(source, destination)

    def over_gloo() -> None:
        """As between nodes."""
        with mock.patch.dict(os.environ, MFSDP_NODE=str(rank)):
            transfer(source, destination)

    ours: dict[str, Callable[[], object]] = {
        "transfer": lambda: transfer(source, destination),
        "transfer over gloo": over_gloo,
        "kept plan": lambda: plan.run(source, destination),
    }
    for label, move in ours.items():
        for tensor in destination.values():
            tensor.to_local().zero_()
        move()
        if not all(torch.equal(destination[name].to_local(), expected[name]) for name in expected):
            raise RuntimeError(f"The {label} gave wrong values.")
    times = race(ours | {"raw exchange": raw}, repeats)
    times |= race({"redistribute": redistribute}, max(repeats // 5, 1))
    return times | {"first transfer": first}
