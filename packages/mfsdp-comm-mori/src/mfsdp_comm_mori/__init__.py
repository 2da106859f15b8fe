"""An mfsdp backend that gathers through AMD's MORI. Select it by name."""

from mfsdp_comm_mori._backend import MoriBackend

__all__ = ["MoriBackend"]
