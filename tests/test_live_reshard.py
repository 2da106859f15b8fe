"""A live model changes layout, and trains on as an unsharded one does."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import (
    BF16,
    Net,
    Twins,
    assert_same_rows,
    batch,
    mesh_2d,
    on_ranks,
    shard_blocks,
    square_loss,
)
from mfsdp_fsdp2 import BlockFP8, fully_shard, summary
from mfsdp_fsdp2.optim import AdamW8bit, MuonWithAdamW
from mfsdp_fsdp2.relayout import Relayout
from mfsdp_layout import BlockAtomic, EvenChunks, RowAtomic, TensorAtomic
from mfsdp_reshard import LayoutError, ReshardError, reshard
from mfsdp_reshard._mover import Mover
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor


class Model(Net):
    def __init__(self):
        super().__init__(2)
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        if not hasattr(self, "late"):
            self.register_buffer("late", torch.arange(7.0) / 10)
        return super().forward(x) * self.scale + self.late


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3)


def assert_states(twins):
    for name, actual, expected in twins.pairs():
        for key, value in twins.plain_optimizer.state[expected].items():
            assert_same_rows(twins.optimizer.state[actual][key], value, f"{key} of {name}")


@pytest.mark.parametrize("options", [{}, {"strategy": "zero1"}, {"mp_policy": BF16}], ids=str)
@on_ranks(3)
def test_changing_placement_in_the_middle_of_accumulating(options):
    twins = Twins(Model, optimizer=adam, **options).train(2)
    parameters = list(twins.model.parameters())
    for placement in (TensorAtomic(), {"blocks.0.up.weight": RowAtomic()}, BlockAtomic(8)):
        twins.backward()
        report = reshard(twins.model, twins.optimizer, placement=placement)
        assert report.bytes_kept > 0
        twins.train(1)
    assert all(a is b for a, b in zip(parameters, twins.model.parameters(), strict=True))
    fresh = shard_blocks(Model(), placement=BlockAtomic(8))
    for ours, theirs in zip(parameters, fresh.parameters(), strict=True):
        assert ours.placements == theirs.placements
        assert twins.optimizer.state[ours]["exp_avg"].placements == theirs.placements


@on_ranks(4)
def test_fsdp_to_hsdp_and_back():
    twins = Twins(Model, optimizer=adam).train(1)
    held = summary(twins.model).weight_bytes
    reshard(twins.model, twins.optimizer, mesh_2d())
    assert summary(twins.train(2).model).weight_bytes > 1.5 * held
    reshard(twins.model, twins.optimizer, init_device_mesh("cpu", (4,)))
    assert summary(twins.train(2).model).weight_bytes == held
    assert_states(twins)


def train_on(twins, members, schedulers=()):
    """One step. A rank outside the mesh keeps only its oracle up to date."""
    twins.size = twins.divisor = len(members)
    if dist.get_rank() in members:
        twins.rank = members.index(dist.get_rank())
        twins.train(1)
    else:
        twins._seed += twins.size
        for rank in range(twins.size):
            square_loss(twins.plain, batch(twins._seed + rank), rank).backward()
        twins.plain_optimizer.step()
        twins.plain_optimizer.zero_grad()
    for scheduler in schedulers:
        scheduler.step()


@pytest.mark.parametrize("staying", [[0, 1], [1, 2]])
@on_ranks(3)
def test_three_ranks_to_two_to_three(staying):
    twins = Twins(Model, optimizer=adam)
    schedulers = [
        torch.optim.lr_scheduler.LambdaLR(each, lambda step: 1 / (step + 1))
        for each in (twins.optimizer, twins.plain_optimizer)
    ]
    train_on(twins, [0, 1, 2], schedulers)
    weight = twins.model.blocks[0].up.weight
    memory = weakref.ref(weight._local_tensor.untyped_storage())
    reshard(twins.model, twins.optimizer, DeviceMesh("cpu", staying))
    assert memory() is None
    stays = dist.get_rank() in staying
    if not stays:
        assert summary(twins.model).weight_bytes == summary(twins.model).buffer_bytes == 0
        assert not twins.optimizer.state[weight]["exp_avg"].to_local().numel()
        with pytest.raises(RuntimeError, match="not part of this model's mesh"):
            twins.model(batch())
    for _ in range(2):
        train_on(twins, staying, schedulers if stays else schedulers[1:])
    reshard(twins.model, twins.optimizer, DeviceMesh("cpu", [0, 1, 2]))
    for _ in range(2):
        train_on(twins, [0, 1, 2], schedulers)
    assert_states(twins)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@on_ranks(3)
def test_a_rank_that_starts_outside_joins_with_buffers_and_state(device):
    def shard(model):
        shard_blocks(model.to(device if dist.get_rank() == 2 else "cpu"), mesh=mesh)

    mesh = DeviceMesh("cpu", [0, 1])
    twins = Twins(Model, shard, adam)
    train_on(twins, [0, 1])
    assert hasattr(twins.model, "late") == (dist.get_rank() < 2)
    reshard(twins.model, twins.optimizer, DeviceMesh("cpu", [0, 1, 2]))
    assert torch.equal(twins.model.state_dict()["late"], twins.plain.late)
    train_on(twins, [0, 1, 2])
    assert_states(twins)


@on_ranks(3)
def test_8_bit_state_moves_to_another_world_size():
    def build():
        torch.manual_seed(0)
        return nn.Linear(256, 65, bias=False)

    plain, model = build(), fully_shard(build())
    optimizers = [AdamW8bit(each.parameters()) for each in (model, plain)]
    for step, members in enumerate(([0, 1, 2], [0, 2], [0, 1, 2])):
        reshard(model, optimizers[0], DeviceMesh("cpu", members))
        plain.weight.grad = torch.randn(65, 256, generator=torch.Generator().manual_seed(step))
        optimizers[1].step()
        if dist.get_rank() in members:
            model.weight.grad = torch.zeros_like(model.weight).copy_(plain.weight.grad)
            optimizers[0].step()
    assert torch.equal(model.weight.full_tensor(), plain.weight)


def fail_on_rank_1(patch, owner, name):
    original = getattr(owner, name)

    def failing(*args, **kwargs):
        result = original(*args, **kwargs)
        if dist.get_rank() == 1:
            raise MemoryError("injected")
        return result

    patch.setattr(owner, name, failing)


@on_ranks(3)
def test_a_failure_at_any_stage_leaves_the_model_training():
    twins, mesh = Twins(Model, optimizer=adam).train(1), DeviceMesh("cpu", [0, 1])
    before = [each.placements for each in twins.model.parameters()]
    stages = ("__init__", "reduce_gradients", "finish_step", "connect", "allocate")
    for owner, name in [*((Relayout, stage) for stage in stages), (Mover, "run")]:
        twins.model.set_requires_gradient_sync(False)
        twins.backward()
        with pytest.MonkeyPatch.context() as patch:
            fail_on_rank_1(patch, owner, name)
            with pytest.raises(ReshardError, match=r"rank 1: MemoryError: injected"):
                reshard(twins.model, twins.optimizer, mesh, TensorAtomic())
        assert [each.placements for each in twins.model.parameters()] == before
        twins.train(1)
    assert_states(twins)


@on_ranks()
def test_bad_requests_are_refused_on_every_rank():
    twins, rank = Twins(Model, optimizer=adam).train(1), dist.get_rank()
    meshes = [DeviceMesh("cpu", [0]), DeviceMesh("cpu", [1])]
    quantized = fully_shard(nn.Linear(16, 16), quantize=BlockFP8())
    for arguments, options, message in (
        ((twins.model, twins.optimizer), {"placement": BlockAtomic(2 + rank)}, "Ranks disagree"),
        ((twins.model, twins.optimizer), {"mesh": meshes[rank]}, "Ranks disagree"),
        ((twins.model, twins.optimizer), {"placement": {"nose": RowAtomic()}}, "'nose'"),
        ((twins.model, twins.plain_optimizer), {}, "not in the model"),
        ((twins.model.blocks[0], twins.optimizer), {}, "whole model"),
        ((twins.plain, None), {}, "has sharded"),
        ((quantized, None), {"placement": RowAtomic()}, "cut the blocks"),
    ):
        with pytest.raises(LayoutError, match=message):
            reshard(*arguments, **options)
    twins.train(1)


@on_ranks()
def test_what_a_rank_missed_while_outside():
    model = shard_blocks(Net(2))
    shared = torch.ones(2)
    for block in model.blocks:
        block.register_buffer("shared", shared)
    optimizer = MuonWithAdamW(model)
    reshard(model, iter([optimizer]), DeviceMesh("cpu", [0]))
    optimizer.step()
    if dist.get_rank() == 0:
        shared.mul_(4)
        model.eval()
    reshard(model, optimizer, DeviceMesh("cpu", [0, 1]))
    assert model.blocks[0].shared is model.blocks[1].shared and not model.head.training
    assert model.blocks[1].shared.tolist() == [4, 4]


@on_ranks()
def test_what_reshard_was_not_told_about_raises():
    twins = Twins(Model, optimizer=adam).train(1)
    loss = square_loss(twins.model, batch(), 0)
    reshard(twins.model, None, DeviceMesh("cpu", [0]))
    with pytest.raises(RuntimeError, match="Run the forward again"):
        loss.backward()
    with pytest.raises(RuntimeError, match="Pass every optimizer to reshard"):
        twins.optimizer.step()


@on_ranks()
def test_a_resharded_model_is_freed_with_its_last_reference():
    def use_and_drop():
        model = shard_blocks(Model())
        optimizer = adam(model.parameters())
        for placement in (TensorAtomic(), RowAtomic()):
            square_loss(model, batch(), 0).backward()
            optimizer.step()
            reshard(model, optimizer, placement=placement)
        return weakref.ref(model)

    model = use_and_drop()
    gc.collect()
    assert model() is None


@pytest.mark.parametrize("strategy", ["zero3", "zero1"])
@on_ranks(4)
def test_to_and_from_fsdp2s_own_shards(strategy):
    twins = Twins(Model, optimizer=adam, strategy=strategy).train(1)
    weight = twins.model.head.weight
    for change, is_stock in [
        ({"placement": EvenChunks()}, True),
        ({"mesh": mesh_2d()}, True),
        ({"placement": RowAtomic()}, False),
    ]:
        twins.backward()
        reshard(twins.model, twins.optimizer, **change)
        for tensor in (weight, weight.grad, twins.optimizer.state[weight]["exp_avg"]):
            assert (type(tensor) is DTensor) == is_stock
        assert_states(twins.train(1))
    assert twins.model.head.weight is weight
