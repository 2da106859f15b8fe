import functools
import itertools
import os
from unittest import mock

import pytest
import torch.distributed as dist
from mfsdp_comm import TorchBackend, _nodes, _torch_backend, open_backend
from mfsdp_comm.testing import EarlyBackend, LateBackend, ranks


def longest_run(nodes):
    def fits(run):
        pieces = [nodes[at : at + run] for at in range(0, len(nodes), run)]
        return all(piece == piece[:1] * run for piece in pieces)

    return max(filter(fits, range(1, len(nodes) + 1)))


@pytest.mark.parametrize("size", range(1, 7))
def test_both_ways_to_find_nodes_match_trying_each_run(size):
    for nodes in itertools.product(range(3), repeat=size):
        ballots = [_nodes.ballot(str(node), rank, size) for rank, node in enumerate(nodes)]
        total = functools.reduce(_nodes.merge, ballots)
        global_ranks = [8 * node + rank for rank, node in enumerate(nodes)]

        assert _nodes.run_from_ballots(total, size) == longest_run(nodes)
        assert _nodes.run_from_ranks(global_ranks, 8) == longest_run(nodes)


def ranks_per_node(hosts):
    as_host = mock.patch.object(_torch_backend, "host_identity", lambda: hosts[dist.get_rank()])
    with as_host, open_backend("torch") as backend:
        return backend.ranks_per_node


@pytest.mark.parametrize("hosts, expected", [("aaa", 3), ("aab", 1), ("aba", 1)])
def test_ranks_find_their_nodes(hosts, expected):
    assert ranks(3).run(ranks_per_node, hosts) == [expected] * 3


class Renamed(TorchBackend):
    name = "renamed"


class Registers(TorchBackend):
    def _register(self):
        pass


def properties(name):
    with open_backend(name) as backend:
        return backend.needs_own_memory, backend.prefers_all_to_all, backend.ranks_per_node


@pytest.mark.parametrize("name", ["torch", Renamed, "shm", Registers, EarlyBackend, LateBackend])
def test_only_plain_collectives_run_on_any_memory(name):
    assert ranks(2).run(properties, name) == [(name not in ("torch", Renamed), False, 2)] * 2


def refuses(settings, message):
    setting = mock.patch.dict(os.environ, MFSDP_ALL_TO_ALL=settings[dist.get_rank()])
    with setting, pytest.raises(ValueError, match=message):
        open_backend("torch")


def test_a_bad_or_unequal_setting_is_refused_on_every_rank():
    ranks(2).run(refuses, ["auto", "no"], "rank 1: MFSDP_ALL_TO_ALL is 'no'. Set it to")
    ranks(2).run(refuses, ["", "off"], r"MFSDP_ALL_TO_ALL.*\s+rank 0: auto\s+rank 1: off")
