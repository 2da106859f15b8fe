"""Tools for testing distributed code, and backends, on CPU. None of them needs pytest."""

from mfsdp_comm._launcher import RankDied
from mfsdp_comm.testing._contract import CONTRACT_CHECKS, check_contract
from mfsdp_comm.testing._hostile import EarlyBackend, HostileBackend, LateBackend
from mfsdp_comm.testing._pool import RankError, RankPool, ranks

__all__ = [
    "CONTRACT_CHECKS",
    "EarlyBackend",
    "HostileBackend",
    "LateBackend",
    "RankDied",
    "RankError",
    "RankPool",
    "check_contract",
    "ranks",
]
