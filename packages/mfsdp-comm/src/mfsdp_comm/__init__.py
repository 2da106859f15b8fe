"""Communication backends and distributed buffers for mfsdp."""

from mfsdp_comm._backend import INTERFACE_VERSION, Backend, Handle
from mfsdp_comm._dbuffer import DBuffer, State
from mfsdp_comm._errors import CommunicationError
from mfsdp_comm._operation import Operation
from mfsdp_comm._selection import open_backend, shared_backend
from mfsdp_comm._torch_backend import TorchBackend

__all__ = [
    "INTERFACE_VERSION",
    "Backend",
    "CommunicationError",
    "DBuffer",
    "Handle",
    "Operation",
    "State",
    "TorchBackend",
    "open_backend",
    "shared_backend",
]
