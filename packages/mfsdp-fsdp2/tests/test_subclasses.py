"""Parameters that are tensor subclasses with FSDP2's all-gather hooks."""

import copy
import importlib.util

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fsdp_harness import (
    BF16,
    WIDTH,
    Block,
    Net,
    Twins,
    assert_same,
    batch,
    mesh_2d,
    on_ranks,
    seeded,
    shard_blocks,
    square_loss,
)
from mfsdp_fsdp2 import (
    full_parameters,
    fully_shard,
    load_safetensors,
    save_safetensors,
    summary,
    unshard_model,
)
from mfsdp_layout import TensorAtomic
from subclass_weights import Doubled, Float8Block, LoRA, Rowwise, Unpadded, with_weights
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

needs_torchao = pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="needs torchao")


def sharding_as(kind, **options):
    return lambda model, **more: shard_blocks(with_weights(model, kind), **options, **more)


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "torch"},
        {"backend": "shm", "mp_policy": BF16},
        {"strategy": "zero1"},
        {"reshard_after_forward": 2},
    ],
    ids=lambda options: "-".join(options),
)
@on_ranks(4)
def test_hooks_with_five_arguments(options):
    for mesh in (None, mesh_2d()):
        twins = Twins(
            lambda: Net(3, lambda: Block(hidden=5)), sharding_as(Doubled), mesh=mesh, **options
        )
        assert type(twins.model.blocks[0].up.weight.to_local()) is Doubled
        twins.evaluate(torch.inference_mode)
        twins.train().evaluate()


@on_ranks()
def test_the_hook_is_told_of_its_module_and_policy():
    model = fully_shard(with_weights(nn.Linear(WIDTH, 7), Doubled), mp_policy=BF16)
    model(batch())
    mesh, *others = Doubled.last_arguments
    assert mesh.size() == 2 and others == [(7, WIDTH), (WIDTH, 1), model, BF16]


@on_ranks()
def test_a_hook_with_one_argument_along_either_dimension():
    for dim in (0, 1):
        choose = lambda p, dim=dim: Shard(dim) if type(p) is Unpadded else None  # noqa: E731
        Twins(
            Block, lambda m, f=choose: fully_shard(with_weights(m, Unpadded), shard_placement_fn=f)
        ).train()


@pytest.mark.skipif(not hasattr(fsdp, "AllGatherInput"), reason="newer torch only")
@on_ranks()
def test_inputs_that_name_their_dimension():
    def shard(model):
        return fully_shard(with_weights(model, Rowwise), shard_placement_fn=lambda p: Shard(-1))

    Twins(Block, shard).train()


@on_ranks()
def test_all_ranks_take_the_first_ones_values_and_follow_edits():
    model = with_weights(seeded(Block, seed=dist.get_rank()), Unpadded)
    plain = seeded(Block)
    fully_shard(model, strategy="zero2")
    for edit in (lambda p: p, lambda p: p.mul_(2), lambda p: p.data.mul_(2)):
        with torch.no_grad():
            edit(model.down.weight), edit(plain.down.weight)
        output = model(batch())
        assert_same(output, plain(batch()))
        output.sum().backward()


@on_ranks()
def test_refusals():
    with pytest.raises(ValueError, match=r"'weight' has all-gather hooks.*EvenChunks"):
        fully_shard(with_weights(nn.Linear(4, 4), Doubled), placement={"weight": TensorAtomic()})
    uneven = fully_shard(with_weights(nn.Linear(WIDTH, 7), Unpadded))
    with pytest.raises(ValueError, match=r"(?s)hook of 'weight' sends.*pad its chunk"):
        uneven(batch())
    model = fully_shard(with_weights(nn.Linear(4, 4), Doubled))
    plain = fully_shard(nn.Linear(4, 4))
    with pytest.raises(ValueError, match="sharded as a Doubled and then replaced by a Tensor"):
        model.load_state_dict(plain.state_dict(), assign=True)


def trainable_adam(parameters):
    return torch.optim.AdamW([each for each in parameters if each.requires_grad], 0.01, eps=1e-3)


def train_beside(plain, model, steps=3, after_step=lambda: None, group=None, **tolerance):
    """For models whose frozen weights `Twins` cannot compare."""
    optimizers = [trainable_adam(each.parameters()) for each in (plain, model)]
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    for step in range(steps):
        inputs = [torch.cat([batch(step * size + at)] * 16) for at in range(size)]
        expected = [square_loss(plain, x, 0) for x in inputs]
        (sum(expected) / size).backward()
        loss = square_loss(model, inputs[rank], 0)
        loss.backward()
        assert_same(loss, expected[rank], **tolerance)
        norms = [nn.utils.clip_grad_norm_(each.parameters(), 1) for each in (plain, model)]
        assert_same(*norms, **tolerance)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        after_step()
    return optimizers[1]


class Recomputed(LoRA):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@needs_torchao
@pytest.mark.parametrize("block", [LoRA, Recomputed])
@on_ranks(2, 4)
def test_qlora_on_nf4(block, tmp_path):
    plain, model = (seeded(lambda: Net(3, block)) for _ in range(2))
    shard_blocks(model, mesh=mesh_2d() if dist.get_world_size() == 4 else None)
    assert summary(model).weight_bytes < sum(each.nbytes for each in plain.parameters()) / 3
    train_beside(plain, model)

    path = tmp_path / f"{dist.get_rank()}.pt"
    torch.save(model.state_dict(), path)
    resumed = shard_blocks(seeded(lambda: Net(3, block), 1), mesh=model.head.weight.device_mesh)
    resumed.load_state_dict(torch.load(path, weights_only=False))
    assert_same(resumed(batch()), plain(batch()))
    with pytest.raises(ValueError, match="NF4Tensor"):
        save_safetensors(model, tmp_path)
    assert_same(unshard_model(model)(batch()), plain(batch()))
    with pytest.raises(ValueError, match="Convert it before fully_shard"):
        resumed.bfloat16()(batch().bfloat16())


def float8(gathers, seed=0):
    return seeded(lambda: Net(2, lambda: Float8Block(gathers)), seed)


@needs_torchao
@pytest.mark.parametrize("precomputes", [False, True])
@pytest.mark.parametrize("backend", ["torch", "shm"])
@on_ranks()
def test_float8_all_gather(backend, precomputes):
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    model = shard_blocks(float8(True), backend=backend)
    after = lambda: precomputes and precompute_float8_dynamic_scale_for_fsdp(model)  # noqa: E731
    train_beside(float8(False), model, after_step=after)


@needs_torchao
@on_ranks()
def test_float8_checkpoints(tmp_path):
    plain, model = float8(False), shard_blocks(float8(True))
    optimizer = train_beside(plain, model, 2)
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"weights": weights, "state": state}, checkpoint_id=tmp_path / "dcp")
    save_safetensors(model, tmp_path / "export")

    with torch.device("meta"):
        resumed, exported = (shard_blocks(float8(True)) for _ in range(2))
    resumed.to_empty(device="cpu")
    with pytest.raises(RuntimeError, match="has not been given values"):
        resumed(torch.zeros(16, WIDTH))
    fresh = trainable_adam(resumed.parameters())
    weights, state = get_state_dict(resumed, fresh)
    dcp.load({"weights": weights, "state": state}, checkpoint_id=tmp_path / "dcp")
    set_state_dict(resumed, fresh, model_state_dict=weights, optim_state_dict=state)
    load_safetensors(exported, tmp_path / "export")

    x = torch.cat([batch()] * 16)
    assert_same(exported(x), plain(x))
    for each, stepper in [(model, optimizer), (resumed, fresh)]:
        square_loss(each, x, 0).backward()
        stepper.step()
    for ours, expected in zip(resumed.parameters(), model.parameters(), strict=True):
        assert_same(ours, expected, atol=0, rtol=0)
    with full_parameters(model):
        model.blocks[0].up.weight.data.mul_(2)
    assert_same(model.blocks[0].up.weight, resumed.blocks[0].up.weight * 2)


@on_ranks(4)
def test_beside_tensor_parallelism():
    mesh = mesh_2d(("dp", "tp"))

    def shard(model):
        for block in model.blocks:
            parallelize_module(
                block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()}
            )
            for layer in (block.up, block.down):
                weight = layer.weight.detach()
                local = Unpadded(copy.deepcopy(weight.to_local()))
                layer.weight = nn.Parameter(
                    DTensor.from_local(local, mesh["tp"], weight.placements)
                )
        shard_blocks(model, mesh=mesh["dp"])

    Twins(lambda: Net(2), shard, group=mesh.get_group("dp")).train()
