"""The process groups that mfsdp makes and the user's do not disturb each other."""

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import Net, Twins
from mfsdp_comm.testing import RankPool
from torch.distributed.device_mesh import DeviceMesh


def train_with_a_second_group(group):
    twins = Twins(lambda: Net(1), mesh=DeviceMesh.from_group(group, "cpu"), group=group)
    twins.model.set_separate_reduce_scatter_group()
    twins.train(1)


def user_groups_follow_ours():
    pair = dist.new_group([0, 1])
    dist.new_group([2])  # now every rank has made as many
    if dist.get_rank() < 2:
        train_with_a_second_group(pair)
    # The first is named as the groups of a mesh are, where the world is bound to devices.
    for options in ({"use_local_synchronization": True}, {}):
        total = torch.ones(1)
        dist.all_reduce(total, group=dist.new_group([0, 1, 2], **options))
        assert total.item() == 3


def ours_follow_uneven_user_groups():
    if dist.get_rank() == 0:
        dist.new_group([0], use_local_synchronization=True)
    train_with_a_second_group(dist.group.WORLD)


def torch_lists_ours():
    """From this table it profiles, shuts down and aborts groups."""
    train_with_a_second_group(dist.group.WORLD)
    assert len(dist.distributed_c10d._world.pg_config_info) == 2
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "job", [user_groups_follow_ours, ours_follow_uneven_user_groups, torch_lists_ours]
)
def test_groups_can_be_made_in_any_order(job):
    with RankPool(3) as pool:
        pool.run(job)
