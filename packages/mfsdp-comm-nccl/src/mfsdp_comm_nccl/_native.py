"""The two C functions that this package needs and PyTorch does not bind."""

import ctypes
from typing import ClassVar

from mfsdp_comm_nccl import _compat as compat

_NCCL_API_MAGIC = 0xCAFEBEEF


class _Properties(ctypes.Structure):
    """`ncclCommProperties_t` as far as we read it, and room for the fields that releases append."""

    _fields_: ClassVar = [
        ("size", ctypes.c_size_t),
        ("magic", ctypes.c_uint),
        ("version", ctypes.c_uint),
        ("rank_and_devices", ctypes.c_int * 4),
        ("device_api_support", ctypes.c_bool),
        ("rest", ctypes.c_char * 2048),
    ]


def makes_windows(communicator: int, version: tuple[int, ...]) -> bool | None:
    """Whether a symmetric registration would take effect; None where NCCL cannot be asked.

    That is before 2.29, and where torch has NCCL linked in and its functions hidden.
    """
    query = getattr(compat.linked_libraries(), "ncclCommQueryProperties", None)
    if query is None:
        return None
    major, minor, patch = version
    code = major * 10000 + minor * 100 + patch
    properties = _Properties(ctypes.sizeof(_Properties), _NCCL_API_MAGIC, code)
    if query(ctypes.c_void_p(communicator), ctypes.pointer(properties)) != 0:
        return None
    # NCCL fills this from the very flag that its window registration tests.
    return bool(properties.device_api_support)


def clear_stale_hip_error() -> None:
    """On ROCm 7, RCCL's allocator asks for an attribute that HIP lacks, and ignores the answer.

    HIP keeps that error, and the thread's next kernel launch would report it as its own. A real
    failure is not lost: RCCL returns it, and torch raises it.
    """
    compat.linked_libraries().hipGetLastError()
