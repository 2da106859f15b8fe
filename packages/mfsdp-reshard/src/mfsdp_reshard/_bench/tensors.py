"""`Shard(0)` to `Shard(1)` over all ranks."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import torch
import torch.distributed as dist
from mfsdp_comm.bench_support import meters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from .._transfer import plan_transfer, transfer
from .timing import Figures, clock, race

Shapes = Sequence[tuple[int, ...]]


def measure(shapes: Shapes, dtype: torch.dtype, repeats: int, device: torch.device) -> Figures:
    """Each rival is weighed before the next one's tensors exist."""
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))

    def shard(whole: torch.Tensor, placement: Placement) -> DTensor:
        return distribute_tensor(whole, mesh, [placement], src_data_rank=None)

    source = {name: shard(whole, Shard(0)) for name, whole in _draw(shapes, dtype, device)}

    def redistribute() -> list[torch.Tensor]:
        return [each.redistribute(mesh, [_by_columns(each)]).to_local() for each in source.values()]

    memory = {"redistribute": meters.weigh(device, redistribute)}
    destination = {
        name: shard(torch.zeros(each.shape, dtype=dtype, device=device), _by_columns(each))
        for name, each in source.items()
    }
    first = clock(lambda: transfer(source, destination), device)
    plan = plan_transfer(source, destination)

    def over_gloo() -> None:
        """As between nodes."""
        with mock.patch.dict(os.environ, MFSDP_NODE=str(dist.get_rank())):
            transfer(source, destination)

    def is_right() -> bool:
        return all(
            torch.equal(destination[name].to_local(), shard(whole, _by_columns(whole)).to_local())
            for name, whole in _draw(shapes, dtype, device)
        )

    ours: dict[str, Callable[[], object]] = {"transfer": lambda: transfer(source, destination)}
    if device.type == "cpu":  # Only there does a node's traffic take a way of its own.
        ours["transfer over gloo"] = over_gloo
    ours["kept plan"] = lambda: plan.run(source, destination)
    for label, move in ours.items():
        for tensor in destination.values():
            tensor.to_local().zero_()
        move()
        if not is_right():
            raise RuntimeError(f"The {label} gave wrong values.")
        memory[label] = meters.weigh(device, move)
    raw = _raw_exchange(sum(map(math.prod, shapes)), dtype, device)
    times = race(ours | {"raw exchange": raw}, repeats, device)
    times |= race({"redistribute": redistribute}, max(repeats // 5, 1), device)
    return Figures(times | {"first transfer": first}, memory)


def _draw(
    shapes: Shapes, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, torch.Tensor]]:
    """The same whole tensors each time, one by one, because all at once may not fit."""
    torch.manual_seed(0)
    for number, shape in enumerate(shapes):
        yield str(number), torch.rand(shape, dtype=dtype, device=device)


def _by_columns(tensor: torch.Tensor) -> Placement:
    return Shard(1) if tensor.ndim > 1 else Replicate()


def _raw_exchange(numel: int, dtype: torch.dtype, device: torch.device) -> Callable[[], None]:
    """As many bytes in one message for each peer, and one copy of what a rank keeps."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    outgoing, incoming = torch.ones(2, ranks, numel // ranks**2, dtype=dtype, device=device)
    peers = [peer for peer in range(ranks) if peer != rank]

    def exchange() -> None:
        works = dist.batch_isend_irecv(
            [dist.P2POp(dist.irecv, incoming[peer], peer) for peer in peers]
            + [dist.P2POp(dist.isend, outgoing[peer], peer) for peer in peers]
        )
        incoming[rank].copy_(outgoing[rank])
        for work in works:
            work.wait()

    return exchange
