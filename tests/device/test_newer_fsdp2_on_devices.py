"""The methods that FSDP2 gained after torch 2.13, where streams matter."""

from unittest import mock

import pytest
import torch.distributed as dist
from device_harness import DEVICE, device_mesh, gpu, on_devices
from fsdp_harness import BF16, Twins
from mfsdp_comm import TorchBackend
from mfsdp_fsdp2 import CPUOffloadPolicy
from mfsdp_fsdp2._state.unsharded_weight import UnshardedWeight
from test_newer_fsdp2 import accumulate, weighted_by_owner


class Watched(TorchBackend):
    name = "watched"
    streams = None

    def _all_gather(self, output, shard, op):
        Watched.streams.append(gpu.current_stream())
        return super()._all_gather(output, shard, op)


@pytest.mark.parametrize("options", [{}, {"offload_policy": CPUOffloadPolicy()}], ids=str)
@on_devices(2)
def test_gathers_run_on_the_stream_that_was_asked_for(options):
    Watched.streams = streams = []
    twins = Twins(device=DEVICE, backend=Watched, **options)
    side, current = twins.model.get_all_gather_copy_in_stream(), gpu.current_stream()
    copy_in, copy_streams = UnshardedWeight._copy_in, []

    def watched_copy_in(*arguments):
        copy_streams.append(gpu.current_stream())
        copy_in(*arguments)

    with mock.patch.object(UnshardedWeight, "_copy_in", watched_copy_in):
        twins.train(1)
    assert side != current and set(copy_streams) == {side}
    (gathering,) = set(streams)
    # An upload has a stream of its own, so that it overlaps the gather before it.
    assert gathering != current and (gathering == side) == (not options)
    streams.clear()
    twins.model.set_unshard_in_current_stream(True)
    twins.train(2)
    assert streams and all(each == current for each in streams)
    streams.clear()
    twins.model.blocks[1].set_unshard_in_current_stream(False)
    twins.train(1)
    assert gathering in streams and current in streams


@on_devices(4)
def test_finalization_with_kept_storage_and_a_custom_all_reduce():
    twins = Twins(device=DEVICE, mesh=device_mesh(2, 2), mp_policy=BF16)
    twins.model.set_keep_unsharded_storage(True)
    twins.model.blocks[0].set_custom_all_reduce(
        lambda tensor, group, op: dist.all_reduce(tensor, op, group, async_op=True)
    )
    for _ in range(2):
        accumulate(twins)
        twins.model.finalize_backward(async_op=True).wait()
        twins.step()
    twins.model.set_keep_unsharded_storage(False)
    twins.train(1)


@on_devices(2)
def test_a_reduce_scatter_input_fn():
    twins = Twins(device=DEVICE)
    twins.model.set_reduce_scatter_input_fn(weighted_by_owner)
    twins.backward()
    for parameter in twins.plain.parameters():
        for rank, chunk in enumerate(parameter.grad.chunk(twins.size)):
            chunk.mul_(rank + 1)
    twins.step()
