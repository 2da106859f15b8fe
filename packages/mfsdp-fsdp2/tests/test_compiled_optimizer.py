"""`torch.compile` of an optimizer's step, beside an eager and unsharded run."""

import functools

import pytest
import torch
from fsdp_harness import BF16, WIDTH, Twins, assert_same, batch, on_ranks, seeded, sgd, whole
from mfsdp_fsdp2 import _compat as compat
from mfsdp_fsdp2 import fully_shard
from mfsdp_fsdp2.optim import AdamW8bit, Muon
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from torch.distributed.tensor import DTensor

adamw = functools.partial(torch.optim.AdamW, lr=1e-2, eps=1e-3)
OPTIMIZERS = {
    "sgd": sgd,
    "adamw": functools.partial(adamw, foreach=False),
    "foreach": functools.partial(adamw, foreach=True),
    "adamw8bit": functools.partial(AdamW8bit, lr=1e-2, eps=1e-3),
    "muon": functools.partial(Muon, lr=1e-4),
}
SHARDS_ARE_COMPILED = not compat.BYPASSES_SUBCLASSES


class Compiler:
    """aot_eager, which needs no C++ compiler. It keeps each graph's inputs."""

    def __init__(self):
        torch.compiler.reset()
        self.inputs = []

    def __call__(self, function):
        return torch.compile(function, backend=self.backend)

    def backend(self, graph, inputs):
        self.inputs.append(inputs)
        compiled = aot_eager(graph, inputs)

        def run(*arguments):
            # Like inductor's kernels, which write shards without moving their version counters.
            tensors = (*arguments, *graph.parameters())
            shards = [compat.local_tensor(each) for each in tensors if isinstance(each, DTensor)]
            with torch.autograd._unsafe_preserve_version_counter(tuple(shards)):
                return compiled(*arguments)

        return run

    @property
    def sharded_graphs(self):
        return sum(any(isinstance(each, DTensor) for each in inputs) for inputs in self.inputs)


def matrices():
    """Small, since compiling takes time for each parameter. One rank has none of the last rows."""
    return nn.Sequential(nn.Linear(WIDTH, 7, bias=False), nn.Linear(7, 1, bias=False))


def shard_layers(model, **options):
    fully_shard(model[0], **options)
    fully_shard(model, **options)


def twins_with(optimizer, **options):
    return Twins(matrices, shard_layers, optimizer, **options)


def compile_step(optimizer):
    compiler = Compiler()
    optimizer.step = compiler(optimizer.step)
    return compiler


def train(twins, steps):
    """Until the end it compares only losses: reading the shards would refresh stale weights."""
    for _ in range(steps):
        twins.backward()
        twins.evaluate()  # leaves gathered weights for the step to outdate
        twins.optimizer.step()
        twins.plain_optimizer.step()
        twins.zero_grad()
    twins.evaluate()
    twins.assert_weights()


@on_ranks()
def test_an_unsharded_model_compiles_beside_a_sharded_one():
    other = twins_with(sgd).train(1)
    models = seeded(matrices), seeded(matrices)
    optimizers = [adamw(model.parameters()) for model in models]
    compiler = compile_step(optimizers[0])
    for step in range(3):
        for model, optimizer in zip(models, optimizers, strict=True):
            model(batch(step)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    assert len(compiler.inputs) == 1
    assert_same(models[0][0].weight, models[1][0].weight)
    assert_same(models[0][1].weight, models[1][1].weight)
    other.train(1)


@pytest.mark.parametrize(
    "name, options",
    [
        ("sgd", {}),
        ("adamw", {}),
        ("foreach", {}),
        ("foreach", {"reshard_after_forward": False}),
        ("adamw", {"strategy": "zero2"}),
        ("foreach", {"strategy": "zero1", "mp_policy": BF16}),
    ],
)
@on_ranks()
def test_an_elementwise_step_compiles_once_and_leaves_no_stale_weights(name, options):
    twins = twins_with(OPTIMIZERS[name], **options)
    compiler = compile_step(twins.optimizer)
    train(twins, 2)  # SGD's first step differs: it makes the momentum
    graphs = len(compiler.inputs)
    train(twins, 2)

    assert len(compiler.inputs) == graphs
    assert bool(compiler.sharded_graphs) == SHARDS_ARE_COMPILED


@on_ranks()
def test_a_compiled_function_may_step_and_schedule_a_tensor_learning_rate():
    twins = twins_with(lambda parameters: adamw(parameters, lr=torch.tensor(0.1)), strategy="zero2")
    ours, plain = (
        torch.optim.lr_scheduler.ExponentialLR(each, 0.5)
        for each in (twins.optimizer, twins.plain_optimizer)
    )
    compiler, graphs = Compiler(), []

    @compiler
    def update():
        torch.nn.utils.clip_grad_norm_(twins.model.parameters(), 0.01)
        twins.optimizer.step()
        ours.step()
        twins.optimizer.zero_grad()

    for _ in range(4):
        twins.backward()
        update()
        torch.nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.01)
        twins.plain_optimizer.step()
        plain.step()
        twins.plain_optimizer.zero_grad()
        graphs.append(compiler.sharded_graphs)

    twins.assert_weights()
    assert graphs == [int(SHARDS_ARE_COMPILED)] * 4


class NormalizedSGD(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            update = 0.1 * parameter.grad / parameter.grad.norm()
            if isinstance(parameter, DTensor):
                parameter, update = parameter.to_local(), update.to_local()
            parameter.sub_(update)


@pytest.mark.parametrize(
    "optimizer", [NormalizedSGD, torch.optim.Adafactor, functools.partial(adamw, fused=True)]
)
@on_ranks()
def test_steps_with_norms_local_parts_or_fused_kernels(optimizer):
    twins = twins_with(optimizer, strategy="zero2")
    compile_step(twins.optimizer)
    train(twins, 3)


@pytest.mark.parametrize("name", ["adamw8bit", "muon"])
@on_ranks()
def test_our_optimizers_run_eagerly(name):
    compiled, eager = (twins_with(OPTIMIZERS[name], strategy="zero2") for _ in range(2))
    compiler = compile_step(compiled.optimizer)
    train(compiled, 3)
    train(eager, 3)

    assert not compiler.inputs
    for actual, expected in zip(compiled.model.parameters(), eager.model.parameters(), strict=True):
        assert torch.equal(whole(actual), whole(expected))


@on_ranks()
def test_a_write_outside_a_step_runs_eagerly_and_reaches_the_next_forward():
    twins = twins_with(sgd, strategy="zero2").train(1)
    twins.evaluate()
    compiler = Compiler()

    @torch.no_grad()
    def halve(model):
        for parameter in model.parameters():
            parameter.mul_(0.5)

    compiler(halve)(twins.model)
    halve(twins.plain)

    assert not compiler.sharded_graphs
    twins.train(1)
