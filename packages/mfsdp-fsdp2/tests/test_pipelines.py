"""torch.distributed.pipelining on 2 pipeline x 2 data-parallel ranks, against one plain model."""

import functools
import inspect

import pytest
import torch
from fsdp_harness import (
    BF16,
    WIDTH,
    Block,
    assert_same,
    assert_same_rows,
    mesh_2d,
    on_ranks,
    seeded,
    shard_blocks,
    spy,
)
from mfsdp_comm import shared_backend
from mfsdp_fsdp2 import fully_shard
from test_composition import tensor_parallel
from test_fsdp2_state import NEEDS_2_13, one_by_one
from torch import nn
from torch.distributed import pipelining
from torch.distributed._composable import replicate, replicate_with_fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh

MICROBATCHES = 4
ONE, LOOP, VEE = [[0], [1]], [[0, 2], [1, 3]], [[0, 3], [1, 2]]  # each pipeline rank's stages
SCHEDULES = {
    "GPipe": ONE,
    "1F1B": ONE,
    "Interleaved1F1B": LOOP,
    "InterleavedZeroBubble": LOOP,
    "ZBVZeroBubble": VEE,
    "DualPipeV": VEE,
}
SPLIT = "InterleavedZeroBubble"


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block(hidden) for hidden in (24, 10))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return x


def loss_of(output, target):
    return (output.float() - target).square().mean()


class Pipeline:
    """This rank's stages, and a plain copy of all stages that trains on all the batches."""

    def __init__(self, name, shard=shard_blocks, build=Stage, mesh=None, places=None, **options):
        self.mesh = mesh = mesh or mesh_2d(("pp", "dp"))
        places, self.device = places or SCHEDULES[name], torch.device(mesh.device_type)
        self.indices, self.count = places[mesh["pp"].get_local_rank()], sum(map(len, places))
        self.plain = nn.Sequential(*(seeded(build, each) for each in range(self.count)))
        self.plain.to(self.device)
        self.modules = [shard(seeded(build, each), mesh=mesh["dp"]) for each in self.indices]
        stages = [
            pipelining.PipelineStage(*pair, self.count, self.device, group=mesh.get_group("pp"))
            for pair in zip(self.modules, self.indices, strict=True)
        ]
        self.schedule = getattr(pipelining, f"Schedule{name}")(
            stages if len(stages) > 1 else stages[0], MICROBATCHES, loss_fn=loss_of, **options
        )
        self.optimizers = [one_by_one(each.parameters()) for each in (*self.modules, self.plain)]
        self.tolerance, self._seed = {}, 0

    def run(self, method="step", **options):
        """Both models' forward and backward, with a comparison of each microbatch's loss."""
        self._seed += 1
        replicas, rank = self.mesh["dp"].size(), self.mesh["dp"].get_local_rank()
        generator = torch.Generator().manual_seed(self._seed)
        data = torch.randn(2, replicas, MICROBATCHES, 3, WIDTH, generator=generator)
        x, target = data.to(self.device)
        expected = (self.plain(x) - target).square().mean((2, 3))
        if expected.requires_grad:
            expected.mean().backward()
        inputs, losses = [x[rank].flatten(0, 1)] if 0 in self.indices else [], []
        if is_last := self.count - 1 in self.indices:
            options.update(target=target[rank].flatten(0, 1), losses=losses)
        getattr(self.schedule, method)(*inputs, **options)
        if is_last:
            assert_same(torch.stack(losses), expected[rank], "losses", **self.tolerance)

    def update(self):
        for name, actual, expected in self._pairs():
            assert_same_rows(actual.grad, expected.grad, f"{name}.grad", **self.tolerance)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for name, actual, expected in self._pairs():
            assert_same_rows(actual, expected, name, **self.tolerance)

    def train(self, steps):
        for _ in range(steps):
            self.run()
            self.update()
        return self

    def _pairs(self):
        for index, module in zip(self.indices, self.modules, strict=True):
            pairs = zip(module.named_parameters(), self.plain[index].parameters(), strict=True)
            yield from ((f"{index}.{name}", actual, plain) for (name, actual), plain in pairs)


@pytest.mark.parametrize("shard", [fully_shard, shard_blocks], ids=["root", "nested"])
@pytest.mark.parametrize("name", SCHEDULES)
@on_ranks(4)
def test_schedules(name, shard):
    Pipeline(name, shard).train(3)


@pytest.mark.parametrize("name", ["1F1B", SPLIT])
@on_ranks(4)
def test_evaluation_and_accumulation_between_updates(name):
    pipeline = Pipeline(name).train(1)
    with torch.no_grad():
        pipeline.run("eval")
    pipeline.run()
    for parameter in pipeline.plain.parameters():  # a step scales the earlier gradients again
        parameter.grad /= MICROBATCHES
    pipeline.train(1)


@pytest.mark.parametrize("name", ["1F1B", "Interleaved1F1B", SPLIT, "DualPipeV"])
@on_ranks(4)
def test_a_step_gathers_and_reduces_each_kept_unit_once_in_the_same_memory(name):
    pipeline = Pipeline(name, functools.partial(shard_blocks, reshard_after_forward=False)).train(1)
    backend = shared_backend(None, pipeline.mesh.get_group("dp"))
    with pytest.MonkeyPatch.context() as patch:
        calls = [spy(patch, backend, each) for each in ("all_gather", "reduce_scatter", "allocate")]
        pipeline.run()
    units = 3 * len(pipeline.modules)
    assert list(map(len, calls)) == [units, units, 0]
    pipeline.update()


class Awkward(Stage):
    def __init__(self):
        super().__init__()
        # Autograd hands both of these the very tensor that the next stage sent.
        self.shifts = nn.ParameterList(torch.randn(3, WIDTH) for _ in range(2))
        self.idle = nn.Linear(WIDTH, WIDTH)
        self.blocks[0].up.requires_grad_(False)
        self.blocks.append(Block().requires_grad_(False))
        self.blocks.append(Block())  # never runs

    def forward(self, x):
        x = self.first(x)
        for index in (0, 1, 2):
            x = self.blocks[index](x)
        return x + self.shifts[0] + self.shifts[1]


@pytest.mark.parametrize("name", ["GPipe", "ZBVZeroBubble"])
@on_ranks(4)
def test_frozen_and_idle_parameters(name):
    Pipeline(name, build=Awkward).train(2)


def only_blocks(stage, **options):
    for module in (stage.first, *stage.blocks):
        fully_shard(module, **options)
    return stage


def checkpointed_inside(stage, **options):
    stage.blocks = nn.ModuleList(map(checkpoint_wrapper, stage.blocks))
    return shard_blocks(stage, **options)


def checkpointed_outside(stage, **options):
    stage.blocks = nn.ModuleList(
        checkpoint_wrapper(fully_shard(each, **options)) for each in stage.blocks
    )
    return fully_shard(stage, **options)


@pytest.mark.parametrize("shard", [only_blocks, checkpointed_inside, checkpointed_outside])
@on_ranks(4)
def test_a_split_backward_with(shard):
    Pipeline(SPLIT, shard).train(2)


@pytest.mark.parametrize(
    "options", [{"mp_policy": BF16}, {"strategy": "zero1"}], ids=["bf16", "zero1"]
)
@on_ranks(4)
def test_a_split_backward_under(options):
    pipeline = Pipeline(SPLIT, functools.partial(shard_blocks, **options))
    pipeline.tolerance = {"atol": 3e-3, "rtol": 2e-2} if "mp_policy" in options else {}
    pipeline.train(2)


def replicated_root(stage, mesh):
    for block in stage.blocks:
        fully_shard(block, mesh=mesh)
    return replicate_with_fsdp.replicate(stage, mesh=mesh)


def replicated_child(stage, mesh):
    replicate_with_fsdp.replicate(stage.first, mesh=mesh)
    return shard_blocks(stage, mesh=mesh)


@NEEDS_2_13
@pytest.mark.parametrize(
    ("name", "shard"),
    [("1F1B", replicated_root), (SPLIT, replicated_root), ("1F1B", replicated_child)],
)
@on_ranks(4)
def test_stages_with_replicated_parts(name, shard):
    Pipeline(name, shard).train(2)


@on_ranks(4)
def test_a_split_backward_under_tensor_parallelism():
    mesh = init_device_mesh("cpu", (1, 2, 2), mesh_dim_names=("pp", "dp", "tp"))

    def shard(stage, **_):
        return tensor_parallel(stage, mesh["dp", "tp"])

    Pipeline("ZBVZeroBubble", shard, mesh=mesh, places=[[0, 1]]).train(2)


@functools.cache
def one_pipeline_rank():
    """Both stages are on each rank, so an error in one leaves no peer waiting."""
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("pp", "dp"))
    return {"mesh": mesh, "places": [[0, 1]]}


@on_ranks()
def test_a_model_recovers_from_a_failed_weight_pass():
    def fail(gradient):
        raise MemoryError

    pipeline = Pipeline("ZBVZeroBubble", **one_pipeline_rank()).train(1)
    stage = pipeline.modules[1]
    x = torch.ones(3, WIDTH, requires_grad=True)
    _, groups = pipelining.stage.stage_backward_input(
        [stage(x).sum()], None, [x], stage.parameters()
    )
    with stage.first.weight.register_hook(fail), pytest.raises(MemoryError):
        stage(x)  # the hook takes effect at a gather
        pipelining.stage.stage_backward_weight(stage.parameters(), groups)
    stage.zero_grad()
    pipeline.train(1)


@pytest.mark.parametrize(
    ("name", "message"), [("ZBVZeroBubble", "zero-bubble"), ("LoopedBFS", "were not averaged")]
)
@on_ranks()
def test_a_child_on_ddp_is_refused(name, message):
    def shard(stage, mesh):
        replicate(stage.blocks[1], process_group=mesh.get_group())
        return fully_shard(stage, mesh=mesh)

    with pytest.raises(RuntimeError, match=message) as caught:
        Pipeline(name, shard, **one_pipeline_rank()).run()
    assert "'blocks.1'" in str(caught.value)


STEP_OPTIONS = inspect.signature(pipelining.ScheduleInterleaved1F1B.step).parameters


@pytest.mark.skipif("finalize_gradients" not in STEP_OPTIONS, reason="This torch lacks these")
@pytest.mark.parametrize("name", ["Interleaved1F1B", SPLIT])
@on_ranks(4)
def test_deferred_reductions_and_one_active_stage(name):
    options = {"defer_reduce_grad_wait": True, "max_active_stages": 1, "scale_grads": False}
    pipeline = Pipeline(name, **options)
    for _ in range(2):
        pipeline.run(finalize_gradients=False)
        pipeline.run()
        for parameter in (each for module in pipeline.modules for each in module.parameters()):
            parameter.grad /= MICROBATCHES
        pipeline.update()
