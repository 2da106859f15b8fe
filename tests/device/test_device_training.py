"""Every way to train gives an unsharded run's values, and a steady step makes no host wait."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from device_harness import DEVICE, device_mesh, on_devices
from device_training import no_host_wait, train_unwatched, twins_on_device
from fsdp_harness import BF16, Block, Net, assert_same, shard_blocks, square_loss
from mfsdp_comm.testing import EarlyBackend, LateBackend
from mfsdp_fsdp2 import MXFP8, BlockFP8, CPUOffloadPolicy, MixedPrecisionPolicy
from mfsdp_layout import BlockAtomic, TensorAtomic
from test_quantized_gather import QuantizedTwins
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint
from vendor_suite import shard_stock, two_lane_net, unequal_net

OPTIONS = {
    "zero3": {},
    "zero2": {"strategy": "zero2"},
    "zero1": {"strategy": "zero1"},
    "kept after forward": {"reshard_after_forward": False},
    "bf16": {"mp_policy": BF16},
    "bf16 reduction": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)},
    "fp16": {"mp_policy": MixedPrecisionPolicy(torch.float16, torch.float16)},
    "blocks": {"placement": BlockAtomic(8)},
    "whole tensors": {"placement": TensorAtomic()},
    "columns": {"shard_placement_fn": lambda _: Shard(-1)},
}


def small_net():
    return Net(3)


@pytest.mark.parametrize("name", OPTIONS)
@on_devices(2, 4)
def test_fsdp(name):
    train_unwatched(twins_on_device(small_net, **OPTIONS[name]).train(1))


@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize("name", ["zero3", "zero2", "zero1", "bf16"])
@on_devices(4)
def test_hsdp(name, spread):
    options = {"mesh": device_mesh(2, 2), "spread_optimizer": spread, **OPTIONS[name]}
    train_unwatched(twins_on_device(small_net, **options).train(1))


@on_devices(4)
def test_a_smaller_mesh_after_forward():
    train_unwatched(twins_on_device(small_net, reshard_after_forward=2).train(1))


@pytest.mark.parametrize("backend", [EarlyBackend, LateBackend], ids=["early", "late"])
@on_devices(2)
def test_hostile_backends(backend):
    twins_on_device(small_net, backend=backend).train(2)


@pytest.mark.parametrize("options", [{"build": two_lane_net}, {"placement": TensorAtomic()}])
@on_devices(4)
def test_several_lanes_and_uneven_ones(options):
    twins = train_unwatched(twins_on_device(**{"build": unequal_net, **options}).train(1))
    lanes = twins.model.blocks[1]._mfsdp_unit.groups[0].layout.lanes
    assert len(lanes) == 2 if "build" in options else not all(lane.is_even for lane in lanes)


@pytest.mark.parametrize("hsdp", [False, True])
@pytest.mark.parametrize("setter", ["set_requires_gradient_sync", "set_requires_all_reduce"])
@on_devices(4)
def test_accumulation_and_a_mispredicted_order(setter, hsdp):
    twins = twins_on_device(small_net, mesh=device_mesh(2, 2) if hsdp else device_mesh()).train(1)

    def two_passes(model, x, rank):
        for is_last, order in enumerate(([2, 0, 1], [1, 1])):
            getattr(model, setter, bool)(bool(is_last))
            loss = square_loss(functools.partial(model, order=order), x, rank)
            if is_last:
                return loss
            loss.backward()

    train_unwatched(twins, 2, two_passes)


class Checkpointed(Net):
    def __init__(self, reentrant):
        super().__init__(3)
        self.reentrant = reentrant

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)


@pytest.mark.parametrize("reentrant", [False, True])
@on_devices(2, 4)
def test_checkpointing(reentrant):
    train_unwatched(twins_on_device(lambda: Checkpointed(reentrant)).train(1))


@pytest.mark.parametrize("name", ["zero3", "zero2", "zero1", "bf16", "columns"])
@on_devices(2, 4)
def test_offload(name):
    twins = twins_on_device(small_net, offload_policy=CPUOffloadPolicy(), **OPTIONS[name])
    assert twins.model.head.weight.to_local().is_pinned()
    train_unwatched(twins.train(1), guard=contextlib.nullcontext)


@pytest.mark.parametrize("gathered_by", ["backward", "unshard", "async unshard"])
@on_devices(2)
def test_the_host_may_edit_offloaded_weights_after_any_gather(gathered_by):
    twins = twins_on_device(lambda: Net(6), offload_policy=CPUOffloadPolicy()).train(1)
    if gathered_by == "backward":
        twins.model.requires_grad_(False)  # so that no gradient's copy makes the host wait
        square_loss(twins.model, twins.batch(0).requires_grad_(), 0).backward()
    else:
        twins.model.blocks[0].unshard(async_op=gathered_by != "unshard")
        twins.model.blocks[0].reshard()
    with torch.no_grad():
        for each in twins:
            each.blocks[0].up.weight.mul_(2)
    twins.evaluate()


@pytest.mark.parametrize("format", [MXFP8(), BlockFP8()], ids=str)
@on_devices(2, 4)
def test_quantized_gathers(format):
    twins = twins_on_device(format, kind=QuantizedTwins).train(1)
    twins.masters = {name: each.full_tensor() for name, each in twins.model.state_dict().items()}
    train_unwatched(twins, 1)


@pytest.mark.parametrize("name", ["zero3", "bf16"])
@on_devices(2, 4)
def test_stock_fsdp2_through_attach(name):
    twins = twins_on_device(unequal_net, shard_stock, backend="torch", **OPTIONS[name])
    train_unwatched(twins.train(1))


@pytest.mark.parametrize("name", ["hsdp", "smaller mesh after forward"])
@on_devices(4)
def test_stock_fsdp2_through_attach_on_two_axes(name):
    options = {"mesh": device_mesh(2, 2)} if name == "hsdp" else {"reshard_after_forward": 2}
    train_unwatched(twins_on_device(unequal_net, shard_stock, backend="torch", **options).train(1))


@pytest.mark.parametrize("kernels", ["foreach", "fused"])
@on_devices(2, 4)
def test_adamw_with_clipping(kernels):
    def adamw(parameters):
        optimizer = torch.optim.AdamW(parameters, lr=0.01, eps=1e-3, **{kernels: True})
        clip = functools.partial(
            torch.nn.utils.clip_grad_norm_, optimizer.param_groups[0]["params"]
        )
        optimizer.register_step_pre_hook(lambda *_: [clip(0.1), None][1])
        return optimizer

    train_unwatched(twins_on_device(small_net, optimizer=adamw).train(1))


@on_devices(2)
def test_an_overflow_on_one_rank_makes_all_skip_the_step():
    twins = twins_on_device(
        small_net, mp_policy=MixedPrecisionPolicy(torch.float16, torch.float16)
    ).train(1)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=4.0)
    scaler.scale(square_loss(twins.model, twins.batch(0), 0)).backward()
    if dist.get_rank() == 0:
        twins.model.blocks[0].up.weight.grad.to_local().fill_(torch.inf)
    scaler.step(twins.optimizer)
    scaler.update()
    assert scaler.get_scale() == 2
    twins.assert_weights()


@on_devices(2)
def test_compiled_blocks():
    def shard(model, **options):
        for block in model.blocks:
            block.compile(backend="aot_eager")
        shard_blocks(model, **options)

    train_unwatched(twins_on_device(small_net, shard).train(1))


@on_devices(2)
def test_evaluation_makes_no_host_wait():
    twins = twins_on_device(lambda: Net(2, Block)).train(1)
    x = twins.batch(0)
    with torch.inference_mode():
        with no_host_wait():
            actual = twins.model(x)
        assert_same(actual, twins.plain(x))
