"""What vendor backends must pass, on stand-ins and on real devices alike. Runs on ranks."""

import torch
from fsdp_harness import Block, Net, Twins, stock_blocks
from mfsdp_comm import open_backend
from mfsdp_fsdp2 import attach
from torch import nn


class TwoLaneBlock(Block):
    """On four ranks, its four long rows get a lane of their own."""

    def __init__(self):
        super().__init__()
        self.wide = nn.Parameter(torch.randn(4, 20016))

    def forward(self, x):
        return super().forward(x) + self.wide.square().mean()


def unequal_net(middle=Block):
    net = Net(blocks=0)
    net.blocks = nn.ModuleList([Block(7), middle(), Block(100)])
    return net


def two_lane_net():
    return unequal_net(TwoLaneBlock)


def shard_stock(model, backend, **options):
    attach(stock_blocks(model, **options), backend=backend)


class Trainer:
    """Compares every loss, gradient and weight with those of an unsharded model."""

    def __init__(self, backend, mesh, build=unequal_net, **options):
        self.twins = Twins(build, device=mesh.device_type, mesh=mesh, backend=backend, **options)
        self.model = self.twins.model

    def train(self, steps=3):
        self.twins.train(steps)
        return self


def random_bytes(rank, nbytes):
    """Any bit pattern, NaNs and -0.0 included, with a prime period."""
    generator = torch.Generator().manual_seed(rank + nbytes)
    pattern = torch.randint(256, (4099,), dtype=torch.uint8, generator=generator)
    return pattern.repeat(nbytes // 4099 + 1)[:nbytes]


def start_gather(backend, memory, shard_bytes):
    """In place, at the start of `memory`. Returns a function that waits and checks the result."""
    expected = [random_bytes(rank, shard_bytes) for rank in range(backend.world_size)]
    output = memory[: shard_bytes * backend.world_size]
    shard = output[shard_bytes * backend.rank :][:shard_bytes].copy_(expected[backend.rank])
    handle = backend.all_gather(output, shard)

    def finish():
        handle.wait()
        assert torch.equal(output.cpu(), torch.cat(expected)), f"shards of {shard_bytes} bytes"

    return finish


def check_registered_collectives(name, group=None, device=None):
    """The contract suite registers last. Here collectives follow registration, and growth."""
    with open_backend(name, group, device=device) as backend:
        ranks = backend.world_size
        backend.reserve([ranks << 20, 4096 * ranks])
        first = backend.allocate(ranks << 20, torch.uint8)
        sums = backend.allocate(1024 * ranks, torch.float32)
        backend.register()
        grown = backend.allocate(ranks << 20, torch.uint8)
        for shard_bytes in (2, 12, 16, 4096, 1 << 19):
            # The odd offset misaligns even a shard of a good size.
            pending = [start_gather(backend, each, shard_bytes) for each in (first, grown[6:])]
            for finish in reversed(pending):
                finish()
        shard = sums.fill_(backend.rank + 1).chunk(ranks)[backend.rank]
        backend.reduce_scatter(shard, sums).wait()
        assert shard.tolist() == [ranks * (ranks + 1) / 2] * 1024
        backend.exchange(b"")
