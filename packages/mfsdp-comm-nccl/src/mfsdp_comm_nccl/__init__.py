"""mfsdp backends on NCCL's and RCCL's symmetric memory. Select them by name."""

from mfsdp_comm_nccl._nccl import NcclBackend
from mfsdp_comm_nccl._rccl_sdma import RcclSdmaBackend

__all__ = ["NcclBackend", "RcclSdmaBackend"]
