"""The process groups that mfsdp makes and the user's do not disturb each other."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fsdp_harness import Net, Twins
from mfsdp_comm.testing import RankPool, ranks
from mfsdp_fsdp2._compat import subgroups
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


def make_a_group_as_each_attempt_would():
    """A restarted job chooses the same name, and may find the same store."""
    with mock.patch.object(subgroups, "_next_name", lambda *_: "mfsdp-same"):
        for late_rank in (0, 1, 0):
            time.sleep(0.2 * (dist.get_rank() == late_rank))  # its peer finds the old address
            group, total = subgroups.new_subgroup(dist.group.WORLD, [0, 1]), torch.ones(1)
            dist.all_reduce(total, group=group)
            assert total.item() == 2
            dist.barrier()
            dist.destroy_process_group(group)
            del group


def test_a_group_ignores_the_addresses_of_an_earlier_attempt():
    ranks(2).run(make_a_group_as_each_attempt_would, timeout=20)
