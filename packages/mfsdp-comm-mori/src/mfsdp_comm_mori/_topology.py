"""How a group's ranks lie on nodes. A launcher's variables describe only the whole job."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from mfsdp_comm import CommunicationError

from mfsdp_comm_mori._settings import Settings


class Topology(NamedTuple):
    nodes: int
    ranks_per_node: int

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node


def topology_of(hosts: Sequence[str]) -> Topology:
    """From each rank's host name."""
    runs = [(host, len(list(run))) for host, run in itertools.groupby(hosts)]
    if len(runs) != len(set(hosts)) or len({length for _, length in runs}) > 1:
        found = ", then ".join(f"{length} on {host}" for host, length in runs)
        raise CommunicationError(
            "MORI needs equally many, consecutive ranks of the group on each node, but there are "
            f"{found}. Make the shard dimension the mesh's innermost data-parallel one, and start "
            "as many ranks on every node."
        )
    return Topology(len(runs), runs[0][1])


def check_fit(settings: Settings, topology: Topology, job_size: int) -> None:
    if settings.workspace == "compact" and topology.nodes == 1:
        raise CommunicationError(
            "A compact workspace is for groups that span nodes, and this one is on a single node. "
            "Unset MFSDP_MORI_WORKSPACE."
        )
    # The proxy makes process groups of its own, and takes a rank in the group for a global one.
    if settings.mode == "host_proxy" and (topology.nodes > 2 or topology.ranks != job_size):
        raise CommunicationError(
            "MORI's host proxy serves only a whole job on one or two nodes, but the group has "
            f"{topology.ranks} of {job_size} ranks, on {topology.nodes} node(s). Unset "
            "MFSDP_MORI_MODE."
        )
