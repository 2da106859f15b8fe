"""What only a device or NCCL would mind: CPU arguments, NaNs in padding, and subgroups."""

import contextlib
import dataclasses
import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from device_harness import DEVICE, IS_SIMULATED, DevicePool, on_devices
from device_training import twins_on_device
from fsdp_harness import BF16, Block, Net, batch, square_loss
from mfsdp_comm.testing import EarlyBackend
from mfsdp_fsdp2 import fully_shard
from mfsdp_layout import BlockAtomic, TensorAtomic
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint
from vendor_suite import two_lane_net


class Counting(Block):
    def forward(self, x, lengths):
        return super().forward(x * float(lengths.numpy().mean()))


class PassesLengths(Net):
    def __init__(self, reentrant):
        super().__init__(2, Counting)
        self.reentrant = reentrant

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = checkpoint(block, x, torch.tensor([0.5, 1]), use_reentrant=self.reentrant)
        return self.head(x)


@pytest.mark.parametrize("reentrant", [False, True])
@on_devices(2)
def test_a_checkpointed_blocks_cpu_arguments_stay_on_the_cpu(reentrant):
    twins_on_device(lambda: PassesLengths(reentrant)).train(2)


@on_devices(2)
def test_a_checkpointed_roots_inputs_move_in_the_recomputation_too():
    twins = twins_on_device(lambda: Net(1))

    def loss(model, x, rank):
        x = x.cpu() if model is twins.model else x
        return checkpoint(model, x, use_reentrant=False).square().mean()

    twins.train(2, loss)


@dataclasses.dataclass
class Batch:
    offsets: torch.Tensor


class Keeps(nn.Linear):
    def forward(self, *args, **kwargs):
        self.received = args, kwargs
        return self.weight.sum()


@on_devices(2)
def test_the_roots_inputs_move_where_fsdp2_moves_them():
    def devices(shard):
        model, x = Keeps(4, 4), batch()
        packed = pack_padded_sequence(x[:, :, None], [1, 3, 2], enforce_sorted=False)
        shard(model, mp_policy=BF16)
        model([x], Batch(x), packed, mask={"x": x})
        ([listed], held, packed), options = model.received
        tensors = [listed, held.offsets, *packed, options["mask"]["x"]]
        return [each.device.type for each in tensors], held.offsets.dtype

    ours = devices(fully_shard)
    assert ours == ([DEVICE, "cpu", DEVICE, "cpu", DEVICE, DEVICE, DEVICE], torch.bfloat16)
    assert ours == devices(torch.distributed.fsdp.fully_shard)


class StockComm:
    def allocate(self, size, *, dtype, device):
        return torch.full(size, torch.nan, dtype=dtype, device=device)

    def __call__(self, output_tensor, input_tensor, group, op=None, async_op=False):
        if op is None:
            return dist.all_gather_into_tensor(output_tensor, input_tensor, group)
        return dist.reduce_scatter_tensor(output_tensor, input_tensor, op, group)


PADDED = {
    "rows": {},
    "blocks": {"placement": BlockAtomic(8), "mp_policy": BF16},
    "whole tensors": {"placement": TensorAtomic()},
    "columns": {"shard_placement_fn": lambda _: Shard(-1)},
}


def train_under_the_nan_check():
    for options in PADDED.values():
        for has_custom_collectives in (False, True):
            # The hostile backend fills each slot with NaNs, as an earlier user may have.
            twins = twins_on_device(two_lane_net, backend=EarlyBackend, **options)
            twins.model.blocks[0].up.bias.requires_grad = False
            twins.plain.blocks[0].up.bias.requires_grad = False
            for unit in (twins.model, *twins.model.blocks) if has_custom_collectives else ():
                unit.set_custom_all_gather(StockComm())
                unit.set_custom_reduce_scatter(StockComm())
            twins.train(1)


def test_no_nan_enters_a_collective():
    """In new processes, because NCCL reads the variable once."""
    size = int(os.environ.get("MFSDP_TEST_RANKS", "4"))
    with mock.patch.dict(os.environ, TORCH_NCCL_NAN_CHECK="1"), DevicePool(size) as pool:
        pool.run(train_under_the_nan_check)


@pytest.mark.parametrize("stages", [1, 2])
@on_devices(4, bound=True)
def test_subgroups_need_only_their_own_ranks_in_a_world_bound_to_devices(stages):
    """As in a pipeline, where stages start at different times, or on a mesh of some ranks."""
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    for stage, group in enumerate(groups[:stages]):
        if dist.get_rank() // 2 == stage:
            with impatient():
                mesh = DeviceMesh.from_group(group, DEVICE)
                twins = twins_on_device(lambda: Net(1), mesh=mesh, group=group)
                twins.model.set_separate_reduce_scatter_group()
                twins.train(1, square_loss)
        dist.all_reduce(torch.zeros(1))  # on gloo
    assert dist.group.WORLD.bound_device_id.type == DEVICE
    # A later mesh needs all ranks to give its groups the same names.
    total = torch.ones(1, device=DEVICE)
    dist.all_reduce(total, group=init_device_mesh(DEVICE, (2, 2)).get_group(0))
    assert total.item() == 2


def impatient():
    if not IS_SIMULATED:
        return contextlib.nullcontext()
    return mock.patch("simulated_gpu.collectives.Communicator.patience", timedelta(seconds=20))
