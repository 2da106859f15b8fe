"""One NCCL rank. Each probe runs on mfsdp, and again on stock FSDP2."""

import contextlib

import pytest
import torch
from fsdp_harness import BF16, Block, Net, batch, square_loss
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.utils.checkpoint import checkpoint

from .training import make_twins


def bf16(rank, engine):
    make_twins(rank.join(), engine, mp_policy=BF16).train()


class PackedBlock(Block):
    def forward(self, x, lengths):
        self.devices_seen.add(lengths.device.type)
        return super().forward(x)


class Checkpointed(Net):
    """Hands its blocks a CPU tensor, as a model of packed sequences hands them the lengths."""

    def __init__(self):
        super().__init__(block=PackedBlock)
        self.devices_seen = set()
        for block in self.blocks:
            block.devices_seen = self.devices_seen

    def forward(self, x):
        x, lengths = self.first(x), torch.tensor([1, 2])
        for block in self.blocks:
            x = checkpoint(block, x, lengths, use_reentrant=False)
        return self.head(x)


def checkpointing(rank, engine):
    twins = make_twins(rank.join(), engine, Checkpointed).train()
    assert twins.model.devices_seen == {"cpu"}, "A block's CPU argument was moved to the device."


def compiled_blocks(rank, engine):
    backend = "aot_eager" if rank.simulated else "inductor"

    def compile_blocks(model):
        for block in model.blocks:
            block.compile(backend=backend)

    twins = make_twins(rank.join(), engine, before_sharding=compile_blocks)
    twins.tolerance = {"atol": 1e-4, "rtol": 1e-4}  # Fused kernels round differently.
    twins.train()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert graphs, "Nothing was compiled."
    return {"compiler": backend, "graphs": graphs}


def offload(rank, engine):
    twins = make_twins(rank.join(with_cpu=True), engine, offload_policy=CPUOffloadPolicy())
    twins.train()
    assert all(parameter.to_local().is_cpu for parameter in twins.model.parameters())


def grad_scaler(rank, engine):
    """The second step overflows. It must be skipped, and must not spoil the third."""
    device = rank.join()
    twins = make_twins(device, engine)
    scalers = [torch.amp.GradScaler(device.type, init_scale=1024.0) for _ in twins]
    optimizers = (twins.optimizer, twins.plain_optimizer)
    for step, factor in enumerate([1.0, float("inf"), 1.0]):
        for model, optimizer, scaler in zip(twins, optimizers, scalers, strict=True):
            scaler.scale(factor * square_loss(model, batch(step).to(device), 0)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        twins.assert_weights()
    assert [scaler.get_scale() for scaler in scalers] == [512.0, 512.0]


def steady_steps(rank, engine):
    """After the first steps, nothing makes the host wait for the device."""
    device = rank.join()
    x = batch().to(device)
    with refusing_host_waits(rank), pytest.raises(RuntimeError, match="synchroniz"):
        x.sum().item()

    def step(twins):
        square_loss(twins.model, x, 0).backward()
        torch.nn.utils.clip_grad_norm_(twins.model.parameters(), 1.0)
        twins.optimizer.step()
        twins.optimizer.zero_grad()

    def fused(parameters):
        return torch.optim.AdamW(parameters, fused=True)

    cases = [{}, {"mp_policy": BF16}, {"reshard_after_forward": False}, {"build": Checkpointed}]
    for options in cases:
        twins = make_twins(device, engine, optimizer=fused, **options)
        for _ in range(2):
            step(twins)
        with refusing_host_waits(rank):
            for _ in range(3):
                step(twins)
        assert square_loss(twins.model, x, 0) < square_loss(twins.plain, x, 0)


@contextlib.contextmanager
def refusing_host_waits(rank):
    rank.gpu.set_sync_debug_mode("error")
    try:
        yield
    finally:
        rank.gpu.set_sync_debug_mode("default")
