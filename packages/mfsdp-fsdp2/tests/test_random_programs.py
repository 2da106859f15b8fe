"""Random models, units, strategies and sequences of calls all equal the unsharded run."""

import copy
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fsdp_harness import (
    BACKENDS,
    WIDTH,
    Block,
    Twins,
    batch,
    mesh_2d,
    raise_memory_error,
    tiny_direct_sums,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from mfsdp_comm.testing import ranks
from mfsdp_fsdp2 import fully_shard
from mfsdp_layout import BlockAtomic, RowAtomic, TensorAtomic
from torch import nn
from torch.utils.checkpoint import checkpoint


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Parameter(torch.tensor(0.5)), nn.Linear(WIDTH, WIDTH)
        self.unused = nn.Linear(3, 5)

    def forward(self, x):
        return x + self.gate * self.up(x).sin()


class Checkpointed(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


KINDS = {"block": Block, "narrow": lambda: Block(5), "gated": Gated, "checkpointed": Checkpointed}


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(KINDS[kind]() for kind, _ in layers)
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, x, order, fail=None):
        for index in order:
            x = self.layers[index % len(self.layers)](x)
            if fail == "forward":
                raise MemoryError
            if fail == "backward" and x.requires_grad:
                x.register_hook(raise_memory_error)
        return self.head(x)


def shard(model, layers, **options):
    listed = []
    for layer, (_, unit) in zip(model.layers, layers, strict=True):
        if unit == "nested":
            fully_shard(layer.up, **options)
        if unit in ("own", "nested"):
            fully_shard(layer, **options)
        listed += [layer] if unit == "list" else []
    if listed:
        fully_shard(listed, **options)
    fully_shard(model, **options)


class Program:
    """Each method is one call that the test may draw."""

    def __init__(self, layers, options, folder):
        self.twins = Twins(lambda: Model(layers), lambda model: shard(model, layers, **options))
        self.folder, self.saved = folder, None

    def accumulate(self, order, sync):
        self.twins.model.set_requires_gradient_sync(sync)
        self.twins.backward(lambda model, x, rank: model(x, order).square().mean())

    def train(self, order, sync):
        self.accumulate(order, sync)
        self.twins.step()

    def evaluate(self, order, with_graph):
        with torch.set_grad_enabled(with_graph):
            torch.testing.assert_close(*(each(batch(), order) for each in self.twins))

    def skip(self, _, set_to_none):
        self.twins.zero_grad(set_to_none=set_to_none)

    def freeze(self, order, trains):
        for model in self.twins:
            for index in order:
                model.layers[index % len(model.layers)].up.weight.requires_grad_(trains)

    def fail(self, order, in_backward):
        with pytest.raises(MemoryError):
            phase = "backward" if in_backward else "forward"
            self.twins.model(batch().requires_grad_(), [0, *order], phase).sum().backward()
        self.twins.zero_grad()

    def save(self, *_):
        dcp.save(self.twins.model.state_dict(), checkpoint_id=self.folder)
        self.saved = copy.deepcopy(self.twins.plain.state_dict())

    def load(self, *_):
        if self.saved is not None:
            dcp.load(self.twins.model.state_dict(), checkpoint_id=self.folder)
            self.twins.plain.load_state_dict(self.saved)


def run(layers, strategy, placement, backend, spread, calls, folder):
    options = {"placement": placement, "backend": BACKENDS[backend], **strategy}
    if dist.get_world_size() == 4:
        options.update(mesh=mesh_2d(), spread_optimizer=spread)
    program = Program(layers, options, folder)
    for name, order, flag in [*calls, ("train", [0, 1, 2, 3], True)]:
        getattr(program, name)(order, flag)


def run_with_direct_sums(**program):
    with tiny_direct_sums():
        run(backend="shm", spread=False, **program)


CALLS = ["train", "accumulate", "evaluate", "skip", "freeze", "fail", "save", "load"]
STRATEGIES = [
    {},
    {"strategy": "zero1"},
    {"strategy": "zero2"},
    {"reshard_after_forward": False},
    {"reshard_after_forward": True},
]


LAYERS = st.lists(
    st.tuples(st.sampled_from(list(KINDS)), st.sampled_from(["own", "root", "nested", "list"])),
    min_size=1,
    max_size=4,
)
PLACEMENTS = st.sampled_from([RowAtomic(), BlockAtomic(3), TensorAtomic()])
SEQUENCES = st.lists(
    st.tuples(st.sampled_from(CALLS), st.lists(st.integers(0, 3), max_size=4), st.booleans()),
    min_size=3,
    max_size=8,
)
SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


@settings(SEEDED, max_examples=60)
@given(
    size=st.sampled_from([2, 1, 3, 4]),
    layers=LAYERS,
    strategy=st.sampled_from(STRATEGIES),
    placement=PLACEMENTS,
    backend=st.sampled_from(["shm", "late", "torch"]),
    spread=st.booleans(),
    calls=SEQUENCES,
)
def test_random_programs(size, **program):
    with tempfile.TemporaryDirectory() as folder:
        ranks(size).run(run, folder=folder, **program)


@settings(SEEDED, max_examples=30)
@given(
    size=st.sampled_from([2, 3]),
    layers=LAYERS,
    strategy=st.sampled_from(STRATEGIES),
    placement=PLACEMENTS,
    calls=SEQUENCES,
)
def test_random_programs_with_direct_sums(size, **program):
    with tempfile.TemporaryDirectory() as folder:
        ranks(size).run(run_with_direct_sums, folder=folder, **program)
