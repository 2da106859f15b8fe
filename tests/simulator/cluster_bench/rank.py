"""Rank 0 of one case under one engine. Takes the job as JSON, and prints its figures as JSON."""

import contextlib
import dataclasses
import json
import math
import resource
import sys

import simulated_gpu
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from .cases import CASES
from .host import DryHost
from .model import Decoder
from .profiles import profile_of

WARM_UP_STEPS = 3


def shard(model, engine, case, options, root_options):
    fully_shard, block_options = fsdp.fully_shard, {}
    if engine == "mfsdp":
        from mfsdp_fsdp2 import MXFP8, fully_shard

        block_options = {"quantize": MXFP8()} if case.mxfp8_blocks else {}
    names = ("replicate", "shard")[-len(case.mesh) :]
    options = {
        "mesh": init_device_mesh("sim", case.mesh, mesh_dim_names=names),
        "mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        "offload_policy": fsdp.CPUOffloadPolicy() if case.offload else fsdp.OffloadPolicy(),
    } | options
    fully_shard(model.embedding, **options)
    for block in model.blocks:
        fully_shard(block, **options, **block_options)
    if engine == "mfsdp":
        options |= case.root_options | root_options
    fully_shard(model, **options)
    model.to_empty(device="cpu" if case.offload else "sim")
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return list(model.parameters())


def leave_whole(model, case):
    """The floor: bf16 weights that never travel, and an optimizer on one rank's share."""
    model.bfloat16().to_empty(device="sim")
    numel = sum(each.numel() for each in model.parameters()) // case.mesh[-1]
    share = nn.Parameter(torch.zeros(numel, device="sim"))
    share.grad = torch.zeros_like(share)
    return [share]


def make_step(engine, case, options, root_options):
    with torch.device("meta"):
        model = Decoder(case.shape, case.recompute)
    if engine == "floor":
        parameters = leave_whole(model, case)
    else:
        parameters = shard(model, engine, case, options, root_options)
    if engine == "mfsdp" and case.adamw8bit:
        from mfsdp_fsdp2.optim import AdamW8bit

        optimizer = AdamW8bit(parameters)
    else:
        optimizer = torch.optim.AdamW(parameters, fused=True)
    tokens = torch.zeros(1, case.tokens, dtype=torch.long, device="sim")

    def step(mark=lambda name: None):
        mark("forward root")
        loss = F.cross_entropy(model(tokens, mark)[0], tokens[0])
        mark("backward loss")
        loss.backward()
        mark("clipping")
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        mark("optimizer")
        optimizer.step()
        model.zero_grad()

    return step


def run(case, engine, layers, options, root_options, profile):
    case = CASES[case]
    if layers:
        case = dataclasses.replace(case, shape=dataclasses.replace(case.shape, layers=layers))
    simulated_gpu.cost.nic = case.nic
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=math.prod(case.mesh))
    host = DryHost()
    with host if case.offload else contextlib.nullcontext():
        step = make_step(engine, case, options, root_options)
        for _ in range(WARM_UP_STEPS):
            step()
        host.nbytes.clear()
        with simulated_gpu.Trace() if profile else contextlib.nullcontext() as trace:
            figures = simulated_gpu.measure((lambda: step(trace.mark)) if profile else step)
    if faults := simulated_gpu.take_faults():
        raise RuntimeError(f"The simulated GPU's faults were caught and ignored: {faults}")
    figures["idle_bytes"] = torch.accelerator.memory_allocated()
    figures["host_bytes"] = host.nbytes.total()
    figures["resident_bytes"] = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if profile:
        figures["profile"] = profile_of(trace) | {"host_bytes": dict(host.nbytes.most_common())}
    return figures


if __name__ == "__main__":
    print(json.dumps(run(**json.loads(sys.argv[1]))))
