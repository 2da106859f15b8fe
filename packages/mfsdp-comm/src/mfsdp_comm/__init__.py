"""Communication backends and distributed buffers for mfsdp."""

from mfsdp_comm._axis import Axis
from mfsdp_comm._backend import INTERFACE_VERSION, Backend, Handle
from mfsdp_comm._dbuffer import DBuffer, State, Transition
from mfsdp_comm._errors import CommunicationError
from mfsdp_comm._operation import Operation
from mfsdp_comm._quantization import MXFP8, BlockFormat, BlockFP8
from mfsdp_comm._quantized_dbuffer import QuantizedDBuffer
from mfsdp_comm._selection import open_backend, shared_backend
from mfsdp_comm._torch_backend import TorchBackend

__all__ = [
    "INTERFACE_VERSION",
    "MXFP8",
    "Axis",
    "Backend",
    "BlockFP8",
    "BlockFormat",
    "CommunicationError",
    "DBuffer",
    "Handle",
    "Operation",
    "QuantizedDBuffer",
    "State",
    "TorchBackend",
    "Transition",
    "open_backend",
    "shared_backend",
]
