"""The `shm` backend: CPU ranks on one host map each other's memory."""

from mfsdp_comm._shm.backend import ShmBackend

__all__ = ["ShmBackend"]
