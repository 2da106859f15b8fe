"""What the benchmarks of mfsdp's packages share: ranks, options, meters and one model's shapes."""

from mfsdp_comm._launcher import LOOPBACK, Raised, RankDied, Returned, Workers
from mfsdp_comm._tools import options
from mfsdp_comm._tools.bench import cable, llama_8b, meters
from mfsdp_comm._tools.bench.cluster import TIME_LIMIT_SECONDS, Cluster, device_name
from mfsdp_comm._tools.job import Job, launch

__all__ = [
    "LOOPBACK",
    "TIME_LIMIT_SECONDS",
    "Cluster",
    "Job",
    "Raised",
    "RankDied",
    "Returned",
    "Workers",
    "cable",
    "device_name",
    "launch",
    "llama_8b",
    "meters",
    "options",
]
