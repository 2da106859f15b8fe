import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mfsdp_comm import CommunicationError
from mfsdp_comm_mori._settings import Settings, read_settings
from mfsdp_comm_mori._sizes import sizes_for
from mfsdp_comm_mori._topology import Topology, check_fit, topology_of

MIB = 1 << 20


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.integers(0, 1 << 35), st.integers(2, 64), st.integers(1, 8), st.floats(0, 1))
def test_a_compact_workspace_holds_every_smaller_gather(largest, nodes, ranks_per_node, share):
    topology = Topology(nodes, ranks_per_node)
    compact, plain = (
        sizes_for(largest, topology, Settings("device", workspace, None, None))
        for workspace in ("compact", "plain")
    )
    assert compact.shard * topology.ranks >= largest or compact.shard == 512 * MIB
    assert compact.shard == plain.shard <= 512 * MIB and compact.shard % 16 == 0
    # A large shard is held once for each node, and a small one once for each rank.
    for shard in (int(compact.shard * share), min(compact.shard, 8 * MIB - 16)):
        assert shard * (nodes if shard >= 8 * MIB else topology.ranks) <= compact.output_buffer
    assert compact.in_heap <= plain.in_heap
    assert compact.heap >= compact.in_heap + 512 * MIB


@pytest.mark.parametrize(
    "hosts, expected", [("a", (1, 1)), ("aaaa", (1, 4)), ("bbaa", (2, 2)), ("abc", (3, 1))]
)
def test_topology_comes_from_node_ids(hosts, expected):
    assert topology_of(hosts) == expected


@pytest.mark.parametrize("hosts", ["aab", "abab", "aabbaa"])
def test_uneven_or_interleaved_nodes_are_refused(hosts):
    with pytest.raises(CommunicationError, match="equally many, consecutive"):
        topology_of(hosts)


def test_groups_beyond_moris_tables_are_refused():
    usual = Settings("device", "auto", None, None)
    check_fit(usual, Topology(16, 8), 1024)
    for topology in (Topology(129, 1), Topology(17, 8), Topology(1, 9)):
        with pytest.raises(CommunicationError, match=r"at most 128 ranks, and 8 on a node.*HSDP"):
            check_fit(usual, topology, 1024)


@pytest.mark.parametrize(
    "text, nbytes",
    [("4096", 4096), ("512m", 512 * MIB), ("2048KiB", 2 * MIB), ("5Mb", 5 * MIB)]
    + [(f"6{unit}", 6 << 30) for unit in ("G", "GB", "gb", "GiB", "gib")],
)
def test_sizes_are_read_as_mori_reads_them(monkeypatch, text, nbytes):
    monkeypatch.setenv("MORI_SHMEM_HEAP_SIZE", text)
    assert read_settings().heap == nbytes


@pytest.mark.parametrize("text", ["6GIB", "6Gib", "6gB", "6T", "6 G", "0"])
def test_sizes_that_mori_would_misread_are_refused(monkeypatch, text):
    monkeypatch.setenv("MORI_SHMEM_HEAP_SIZE", text)
    with pytest.raises(ValueError, match="512M or 6G"):
        read_settings()
