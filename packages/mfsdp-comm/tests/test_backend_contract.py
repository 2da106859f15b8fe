import pytest
import torch
import torch.distributed as dist
from mfsdp_comm import TorchBackend
from mfsdp_comm.testing import (
    CONTRACT_CHECKS,
    EarlyBackend,
    LateBackend,
    RankError,
    check_contract,
    ranks,
)


class DeferredBackend(TorchBackend):
    """Compares operations as on GPUs."""

    compare_before_issue = False


class AveragingBackend(TorchBackend):
    def _reduce_scatter(self, shard, full, op):
        return super()._reduce_scatter(shard, full / self.world_size, op)


@pytest.mark.parametrize("check", CONTRACT_CHECKS)
@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("backend", ["torch", "shm", LateBackend, EarlyBackend])
def test_backend_keeps_the_contract(backend, world_size, check):
    ranks(world_size).run(check_contract, backend, check)


def test_deferred_comparison_keeps_the_contract():
    ranks(2).run(check_contract, DeferredBackend)


def test_contract_fails_a_backend_that_averages():
    with pytest.raises(RankError, match="not equal"):
        ranks(2).run(check_contract, AveragingBackend, "equal_counts")


def check_on_a_subgroup(backend):
    group = dist.new_group([0, 2])
    if dist.get_rank() != 1:  # Rank 1 takes no part in opening the backend.
        for check in ("unequal_counts", "mismatch_is_named_on_every_rank"):
            check_contract(backend, check, group=group, device=torch.device("cpu"))
        dist.destroy_process_group(group)


@pytest.mark.parametrize("backend", ["torch", "shm"])
def test_subgroups_use_global_ranks(backend):
    ranks(3).run(check_on_a_subgroup, backend)
