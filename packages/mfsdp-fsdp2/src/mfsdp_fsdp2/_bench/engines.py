"""The ways to train that the benchmark compares. To add one, add a row to `ENGINES`."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import mfsdp_fsdp2

from .llama import build_llama
from .workloads import Workload


@dataclass(frozen=True)
class Trainer:
    """One rank's model and optimizer, and the name of what they communicate through."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    backend: str | None

    def step(self, tokens: torch.Tensor) -> float:
        loss: torch.Tensor = self.model(tokens)
        loss.backward()
        self.optimizer.step()
        self.model.zero_grad()
        return loss.item()


@dataclass(frozen=True)
class Engine:
    name: str
    build: Callable[[Workload, str | None], Trainer]  # Called on every rank, with --backend.
    takes_backend: bool = False
    # An engine that only imitates training has no memory figure and no loss after its first.
    trains: bool = True


def adamw(parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=3e-4, fused=True)


def build_floor(workload: Workload, _backend: str | None) -> Trainer:
    """The work that no engine can avoid: forward, backward, and AdamW over one rank's share."""
    model = build_llama(workload)
    numel = sum(parameter.numel() for parameter in model.parameters())
    share = nn.Parameter(torch.randn(math.ceil(numel / dist.get_world_size())))
    share.grad = torch.randn_like(share)
    return Trainer(model, adamw([share]), backend=None)


def build_ddp(workload: Workload, _backend: str | None) -> Trainer:
    model = DistributedDataParallel(build_llama(workload), gradient_as_bucket_view=True)
    return Trainer(model, adamw(model.parameters()), backend="gloo")


def build_fsdp2(workload: Workload, _backend: str | None) -> Trainer:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    def shard(module: nn.Module) -> None:
        # Gloo cannot average.
        fsdp.fully_shard(module, mesh=mesh).set_force_sum_reduction_for_comms(True)

    model = build_llama(workload, shard)
    return Trainer(model, adamw(model.parameters()), backend="gloo")


def build_attached(workload: Workload, backend: str | None) -> Trainer:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = build_llama(workload, partial(fsdp.fully_shard, mesh=mesh))
    name = mfsdp_fsdp2.attach(model, backend).name
    return Trainer(model, adamw(model.parameters()), name)


def build_mfsdp(workload: Workload, backend: str | None) -> Trainer:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = build_llama(workload, partial(mfsdp_fsdp2.fully_shard, mesh=mesh, backend=backend))
    return Trainer(model, adamw(model.parameters()), mfsdp_fsdp2.summary(model).backend)


FLOOR = Engine("floor", build_floor, trains=False)
STOCK = Engine("fsdp2", build_fsdp2)

# Losses are compared with those of the first engine that trains, so the unsharded one leads.
ENGINES = {
    engine.name: engine
    for engine in (
        FLOOR,
        Engine("ddp", build_ddp),
        STOCK,
        Engine("attach", build_attached, takes_backend=True),
        Engine("mfsdp", build_mfsdp, takes_backend=True),
    )
}
