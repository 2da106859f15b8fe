"""The ways to train that the benchmark compares. To add one, add a row to `ENGINES`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import mfsdp_fsdp2

from .._integers import ceil_div
from . import zero3
from .llama import build_llama
from .workloads import Workload


@dataclass(frozen=True)
class Trainer:
    """One rank's model and optimizer, and the name of what they communicate through."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    backend: str | None

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = self.model(tokens)
        loss.backward()
        self.optimizer.step()
        self.model.zero_grad()
        return loss.detach()


class DeepSpeedTrainer(Trainer):
    """Its model is DeepSpeed's engine, which runs backward and the optimizer itself."""

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        engine: Any = self.model
        loss: torch.Tensor = engine(tokens)
        engine.backward(loss)
        engine.step()
        return loss.detach()


@dataclass(frozen=True)
class Engine:
    name: str
    build: Callable[[Workload, str | None], Trainer]  # Called on every rank, with --backend.
    takes_backend: bool = False
    # An engine that only imitates training has no memory figure and no loss after its first.
    trains: bool = True
    # The others have no fp32 shards behind bf16 weights, and so take no bf16 workload.
    shards: bool = True


def adamw(parameters: Iterable[torch.Tensor], workload: Workload) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=workload.learning_rate, fused=True)


def transport(workload: Workload) -> str:
    """What torch.distributed carries the workload's tensors with."""
    if dist.get_backend() == "fake":
        return "fake"
    return str(dist.get_default_backend_for_device(workload.device))


def sharding_options(workload: Workload) -> dict[str, Any]:
    """The arguments of `fully_shard` that all engines share."""
    options: dict[str, Any] = {"mesh": init_device_mesh(workload.device, (dist.get_world_size(),))}
    if workload.bf16:
        options["mp_policy"] = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    return options


def stock_sharder(workload: Workload) -> Callable[[nn.Module], None]:
    options = sharding_options(workload)

    def shard(module: nn.Module) -> None:
        sharded = fsdp.fully_shard(module, **options)
        if workload.device == "cpu":  # Gloo cannot average.
            sharded.set_force_sum_reduction_for_comms(True)

    return shard


def build_floor(workload: Workload, _backend: str | None) -> Trainer:
    """The work that no engine can avoid: forward, backward, and AdamW over one rank's share."""
    model = build_llama(workload)
    numel = sum(parameter.numel() for parameter in model.parameters())
    share_numel = ceil_div(numel, dist.get_world_size())
    share = nn.Parameter(torch.randn(share_numel, device=workload.device))
    share.grad = torch.randn_like(share)
    return Trainer(model, adamw([share], workload), backend=None)


def build_ddp(workload: Workload, _backend: str | None) -> Trainer:
    model = DistributedDataParallel(build_llama(workload), gradient_as_bucket_view=True)
    return Trainer(model, adamw(model.parameters(), workload), transport(workload))


def build_fsdp2(workload: Workload, _backend: str | None) -> Trainer:
    model = build_llama(workload, stock_sharder(workload))
    return Trainer(model, adamw(model.parameters(), workload), transport(workload))


def build_zero3(workload: Workload, _backend: str | None) -> Trainer:
    model = build_llama(workload)
    optimizer = adamw(model.parameters(), workload)
    return DeepSpeedTrainer(zero3.initialize(model, optimizer), optimizer, transport(workload))


def build_attached(workload: Workload, backend: str | None) -> Trainer:
    model = build_llama(workload, partial(fsdp.fully_shard, **sharding_options(workload)))
    name = mfsdp_fsdp2.attach(model, backend).name
    return Trainer(model, adamw(model.parameters(), workload), name)


def build_mfsdp(workload: Workload, backend: str | None) -> Trainer:
    shard = partial(mfsdp_fsdp2.fully_shard, backend=backend, **sharding_options(workload))
    model = build_llama(workload, shard)
    return Trainer(model, adamw(model.parameters(), workload), mfsdp_fsdp2.summary(model).backend)


FLOOR = Engine("floor", build_floor, trains=False, shards=False)
ZERO3 = Engine("zero3", build_zero3)
STOCK = Engine("fsdp2", build_fsdp2)
MFSDP = Engine("mfsdp", build_mfsdp, takes_backend=True)

# Losses are compared with those of the first engine that trains, so the unsharded one leads.
ENGINES = {
    engine.name: engine
    for engine in (
        FLOOR,
        Engine("ddp", build_ddp, shards=False),
        ZERO3,
        STOCK,
        Engine("attach", build_attached, takes_backend=True),
        MFSDP,
    )
}
