"""How a group's ranks lie on nodes. A launcher's variables describe only the whole job."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mfsdp_comm import CommunicationError

from mfsdp_comm_mori._settings import WORKSPACE, Settings

MOST_RANKS = 128  # MORI's barrier has a slot for each, and the workspace lies right behind them.
MOST_RANKS_PER_NODE = 8


class Topology(NamedTuple):
    nodes: int
    ranks_per_node: int

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node


class RankInfo(NamedTuple):
    """Where one rank is, and what it has."""

    node: str
    host_name: str
    gpu: int
    visible_gpus: int
    mori_version: str


def topology_of(nodes: Sequence[str], host_names: Sequence[str] | None = None) -> Topology:
    """From each rank's node id. Errors give host names instead, if there are any."""
    runs = [(node, len(list(run))) for node, run in itertools.groupby(nodes)]
    if len(runs) != len(set(nodes)) or len({length for _, length in runs}) > 1:
        names = dict(zip(nodes, host_names or nodes, strict=True))
        found = ", then ".join(f"{length} on {names[node]}" for node, length in runs)
        raise CommunicationError(
            "MORI needs equally many, consecutive ranks of the group on each node, but there are "
            f"{found}. Make the shard dimension the mesh's innermost data-parallel one, and start "
            "as many ranks on every node."
        )
    return Topology(len(runs), runs[0][1])


def check_fit(settings: Settings, topology: Topology, job_size: int) -> None:
    if topology.ranks > MOST_RANKS or topology.ranks_per_node > MOST_RANKS_PER_NODE:
        raise CommunicationError(
            f"MORI serves at most {MOST_RANKS} ranks, and {MOST_RANKS_PER_NODE} on a node, but the "
            f"group has {topology.ranks}, with {topology.ranks_per_node} on each node. Shard over "
            "fewer ranks and replicate over the rest (HSDP), or use another backend."
        )
    if settings.workspace == "compact" and topology.nodes == 1:
        raise CommunicationError(
            "A compact workspace is for groups that span nodes, and this one is on a single node. "
            f"Unset {WORKSPACE}."
        )
    # The proxy makes process groups of its own, and takes a rank in the group for a global one.
    if settings.mode == "host_proxy" and (topology.nodes > 2 or topology.ranks != job_size):
        raise CommunicationError(
            "MORI's host proxy serves only a whole job on one or two nodes, but the group has "
            f"{topology.ranks} of {job_size} ranks, on {topology.nodes} node(s). Unset "
            "MFSDP_MORI_MODE."
        )


def check_ranks(infos: Mapping[int, RankInfo], topology: Topology) -> None:
    """`infos` is by global rank, in the group's order."""
    hosts = {info.mori_version: info.host_name for info in infos.values()}
    if len(hosts) > 1:
        found = " and ".join(f"{version} on {host}" for version, host in hosts.items())
        raise CommunicationError(f"amd-mori is {found}. Install the same one on every node.")
    # MORI takes a rank's place on its node for its GPU's number, and makes that GPU current.
    count = topology.ranks_per_node
    for place, (rank, info) in enumerate(infos.items()):
        if info.gpu != place % count or info.visible_gpus < count:
            raise CommunicationError(
                f"MORI needs the group's ranks on each node to use GPUs 0 to {count - 1} in order, "
                f"and to see them all. So rank {rank} on {info.host_name} must use GPU "
                f"{place % count}, but it uses GPU {info.gpu} of {info.visible_gpus}. Give each "
                "process a HIP_VISIBLE_DEVICES that lists its own group's GPUs, and select the "
                "device by its place in that list; or use another backend."
            )
