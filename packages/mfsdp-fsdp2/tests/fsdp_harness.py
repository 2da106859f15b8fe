"""Tiny models, and a sharded model beside its unsharded oracle."""

import contextlib
import functools
import inspect
import weakref

import pytest
import torch
import torch.distributed as dist
from mfsdp_comm import shared_backend
from mfsdp_comm.testing import EarlyBackend, LateBackend, ranks
from mfsdp_fsdp2 import MixedPrecisionPolicy, fully_shard
from mfsdp_fsdp2._state import cpu
from mfsdp_fsdp2._tensor import ShardedDTensor
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

WIDTH = 16
BACKENDS = {"torch": "torch", "shm": "shm", "late": LateBackend, "early": EarlyBackend}
BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


def on_ranks(*sizes):
    """Runs the test's body on real ranks, at each of the world sizes (2 by default)."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            for size in sizes or (2,):
                ranks(size).run(_run_body, test, arguments)

        return test

    return decorate


def _run_body(test, arguments):
    inspect.unwrap(test)(**arguments)


@functools.cache
def mesh_2d(names=("replicate", "shard")):
    return init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=names)


def forget_slots(backend=None, group=None):
    """Models on one backend share slots, and a reused rank may still hold an earlier test's."""
    opened = shared_backend(backend, group)
    dist.barrier(group)
    opened.close()


def raise_memory_error(*_):
    raise MemoryError


def spy(patch, backend, method):
    """The list that will receive (arguments, keywords, result) of each call."""
    calls, original = [], getattr(type(backend), method)

    def recording(self, *args, **kwargs):
        calls.append((args, kwargs, original(self, *args, **kwargs)))
        return calls[-1][2]

    patch.setattr(type(backend), method, recording)
    return calls


@contextlib.contextmanager
def tiny_direct_sums():
    """Has tiny models reduce as large ones do on shm, in chunks that cut their rows."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "_SMALLEST_MEAN_BYTES", 0)
        patch.setattr(cpu, "_CHUNK_BYTES", 200)
        yield


class Block(nn.Module):
    def __init__(self, hidden=48):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.up = nn.Linear(WIDTH, hidden)
        self.down = nn.Linear(hidden, WIDTH)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, blocks=4, block=Block):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(blocks))
        self.head = nn.Linear(WIDTH, 7)

    def forward(self, x, order=None):
        x = self.first(x)
        for index in range(len(self.blocks)) if order is None else order:
            x = self.blocks[index](x)
        return self.head(x)


def awkward_widths():
    return nn.Sequential(nn.Linear(WIDTH, 320), nn.Linear(320, 352), nn.Linear(352, WIDTH))


def shard_blocks(model, **options):
    for block in model.blocks:
        fully_shard(block, **options)
    return fully_shard(model, **options)


def stock_blocks(model, **options):
    """Like `shard_blocks`, with torch's own `fully_shard`."""
    for block in model.blocks:
        fsdp.fully_shard(block, **options)
    return fsdp.fully_shard(model, **options)


def seeded(build=Net, seed=0):
    torch.manual_seed(seed)
    return build()


def batch(seed=0):
    return torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(seed))


def square_loss(model, x, rank):
    return model(x).float().square().mean()


def sgd(parameters):
    """Unlike Adam, this shows a wrongly scaled gradient, and a zero in place of None."""
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def adam(parameters, **options):
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3, **options)


def whole(tensor):
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def assert_same(actual, expected, name="", **tolerance):
    assert (actual is None) == (expected is None), f"{name}: {actual} and {expected}"
    if expected is not None:
        torch.testing.assert_close(
            whole(actual).cpu(),
            whole(expected).cpu(),
            msg=lambda text: f"{name}: {text}",
            **tolerance,
        )


def assert_same_rows(actual, expected, name, **tolerance):
    """Like `assert_same`, but each rank checks its own rows, which needs no communication."""
    if isinstance(actual, ShardedDTensor) and expected is not None:
        assert actual.shape == expected.shape, name
        rows = actual._sharding.local_copy(expected.detach())
        actual, expected = actual.detach().to_local(), rows
    assert_same(actual, expected, name, **tolerance)


class Twins:
    """A sharded model, and a plain copy that trains on all the ranks' batches in this process."""

    def __init__(
        self, build=Net, shard=shard_blocks, optimizer=sgd, group=None, device="cpu", **options
    ):
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.device = device
        self.plain, self.model = seeded(build), seeded(build)
        if device != "cpu":
            self.plain.to(device)  # sharding moves the other
        shard(self.model, **options)
        self.precision = options.get("mp_policy", MixedPrecisionPolicy()).param_dtype
        # Tiny differences in the master can round to neighbouring 16-bit values.
        self.tolerance = {"atol": 2e-3, "rtol": 2e-2} if self.precision else {}
        self.divisor = self.size
        twins = weakref.proxy(self)  # the collector cannot free a cycle through a tensor's hooks
        for parameter in self.plain.parameters():
            if parameter.is_floating_point():
                trainable = parameter.requires_grad
                parameter.requires_grad_().register_hook(lambda grad: grad / twins.divisor)
                parameter.requires_grad_(trainable)
        self.make_optimizers(optimizer)
        self._seed = 0

    def make_optimizers(self, optimizer=sgd):
        self.optimizer, self.plain_optimizer = (optimizer(each.parameters()) for each in self)

    def __iter__(self):
        return iter((self.model, self.plain))

    def batch(self, seed):
        return batch(seed).to(self.device)

    def run_plain(self, loss, x, rank):
        if self.precision is None:
            return loss(self.plain, x, rank)
        cast = {
            name: parameter.to(self.precision) if parameter.is_floating_point() else parameter
            for name, parameter in self.plain.named_parameters()
        }

        def forward(x, *args, **kwargs):
            inputs = (x.to(self.precision), *args)
            return torch.func.functional_call(self.plain, cast, inputs, kwargs)

        return loss(forward, x, rank)

    def backward(self, loss=square_loss):
        self._seed += self.size
        actual = loss(self.model, self.batch(self._seed + self.rank), self.rank)
        actual.backward()
        for rank in range(self.size):
            expected = self.run_plain(loss, self.batch(self._seed + rank), rank)
            expected.backward()
            if rank == self.rank:
                assert_same(actual, expected, "loss", **self.tolerance)

    def evaluate(self, mode=torch.no_grad):
        with mode():
            x = self.batch(1000 + self.rank)
            expected = self.run_plain(square_loss, x, self.rank)
            assert_same(square_loss(self.model, x, self.rank), expected, **self.tolerance)

    def zero_grad(self, **options):
        self.optimizer.zero_grad(**options)
        self.plain_optimizer.zero_grad(**options)

    def step(self):
        self.assert_gradients()
        self.optimizer.step()
        self.plain_optimizer.step()
        self.zero_grad()
        self.assert_weights()

    def train(self, steps=3, loss=square_loss):
        for _ in range(steps):
            self.backward(loss)
            self.step()
        return self

    def pairs(self):
        names = [name for name, _ in self.plain.named_parameters()]
        return zip(names, self.model.parameters(), self.plain.parameters(), strict=True)

    def assert_gradients(self):
        for name, actual, expected in self.pairs():
            assert_same_rows(actual.grad, expected.grad, f"{name}.grad", **self.tolerance)

    def assert_weights(self):
        expected = self.plain.state_dict()
        for name, actual in zip(expected, self.model.state_dict().values(), strict=True):
            assert_same_rows(actual, expected[name], name, **self.tolerance)
