import os
import time

import pytest
import torch
import torch.distributed as dist
from mfsdp_comm.testing import RankDied, RankError, RankPool, ranks


def sum_of_ranks(scale, *, offset):
    total = torch.tensor(dist.get_rank() * scale + offset)
    dist.all_reduce(total)
    return os.getpid(), torch.get_num_threads(), total


def test_ranks_are_reused_and_results_come_by_value():
    first, second = (ranks(3).run(sum_of_ranks, 10, offset=1) for _ in range(2))

    assert first == second
    assert len({pid for pid, _, _ in first}) == 3
    assert all(
        threads == 1 and total == 33 and not total.is_shared() for _, threads, total in first
    )


def raise_on_rank_0_and_hang_on_rank_1():
    if dist.get_rank() == 0:
        raise KeyError("on purpose")
    time.sleep(60)


def test_failure_shows_every_rank_and_the_pool_recovers():
    with RankPool(2) as pool:
        pids = pool.run(os.getpid)
        with pytest.raises(RankError) as caught:
            pool.run(raise_on_rank_0_and_hang_on_rank_1, timeout=1)

        first, second = str(caught.value).split("Rank 1 was still running")
        assert "KeyError: 'on purpose'" in first
        assert "raise_on_rank_0_and_hang_on_rank_1" in second
        assert set(pool.run(os.getpid)).isdisjoint(pids)


def return_raise_or_die():
    if dist.get_rank() == 1:
        raise KeyError("on purpose")
    return os._exit(7) if dist.get_rank() == 2 else "fine"


def test_run_each_reports_each_ranks_fate():
    returned, raised, died = RankPool(3).run_each(return_raise_or_die)

    assert (returned, repr(raised), died) == ("fine", "KeyError('on purpose')", RankDied(7))


def group_timeout():
    return dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.total_seconds()


def test_group_timeout_reaches_the_process_group():
    assert RankPool(1, group_timeout=12).run_each(group_timeout) == [12]
