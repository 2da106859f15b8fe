"""`mfsdp-layout plan` predicts what the engine allocates for the benchmark's models."""

import dataclasses
import functools

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import forget_slots
from mfsdp_comm.testing import ranks
from mfsdp_fsdp2 import MixedPrecisionPolicy, fully_shard, summary
from mfsdp_fsdp2._bench.llama import build_llama
from mfsdp_fsdp2._bench.workloads import WORKLOADS
from mfsdp_layout._tool.estimate import Estimate
from mfsdp_layout._tool.memory import device_memory, shards_by_rank
from mfsdp_layout._tool.options import Options
from mfsdp_layout._tool.parameters import Model
from torch.distributed.device_mesh import init_device_mesh

training = functools.partial(Options, compute_dtype="float32", reduce_dtype="float32")


def compare(name, setup):
    forget_slots()
    workload = dataclasses.replace(WORKLOADS[name], tokens=2)
    options = {"strategy": setup.strategy, "spread_optimizer": setup.spread_optimizer}
    if setup.compute_bytes == 2:
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    if setup.replicas > 1:
        options["mesh"] = init_device_mesh("cpu", (2, 2))
    model = build_llama(workload, functools.partial(fully_shard, **options))
    shapes = {key: tuple(each.shape) for key, each in model.named_parameters()}
    for block in model.blocks:  # complex rotations have no bf16 form, and attention needs no memory
        block.attend = lambda normed, _, b=block: b.query(normed) + b.key(normed) + b.value(normed)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step in range(2):
        model(workload.batch(step, dist.get_rank())).backward()
        optimizer.step()
    actual = summary(model)
    state = sum(
        state[key].to_local().nbytes
        for state in optimizer.state.values()
        for key in ("exp_avg", "exp_avg_sq")
    )
    rank = dist.get_rank()
    position = rank % 2 * 2 + rank // 2 if setup.spread_optimizer else rank
    groups = Estimate(Model(shapes, {}, setup), setup).groups
    expected = device_memory(groups, shards_by_rank(groups, setup)[position], setup)
    assert actual.weight_bytes == pytest.approx(expected.weights, rel=0.05)
    assert actual.gradient_bytes == pytest.approx(expected.gradients, rel=0.05)
    assert actual.buffer_bytes == pytest.approx(expected.buffers, rel=0.05)
    assert state == pytest.approx(expected.optimizer_state, rel=0.05)


@pytest.mark.parametrize(
    "name, setup",
    [
        ("comm-bound", training(2)),  # compute-bound has the same shapes
        ("many-small", training(2)),
        ("many-small", training(3, compute_dtype="bfloat16")),
        ("many-small", training(2, strategy="zero2")),
        ("many-small", training(4, replicas=2, spread_optimizer=True)),
    ],
)
def test_the_estimate_is_within_five_percent(name, setup):
    ranks(setup.world_size).run(compare, name, setup)
