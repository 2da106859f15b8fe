"""Storage that borrows its memory, who uses it, and counters that show an edit."""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .storage_access import allow_access, forbid_access

_C: Any = torch._C
_ACCESSES = "_mfsdp_local_accesses"
_MEMORY = "_mfsdp_memory"


def borrowing_storage(device: torch.device) -> torch.UntypedStorage:
    """An empty storage for `repoint_storage`.

    It is not the allocator's, which would take the borrowed address for one of its own blocks.
    """
    if device.type == "cpu":  # from a device, an array is a copy anyway
        copy_borrowed_arrays()
    storage: torch.UntypedStorage = _C._construct_storage_from_data_pointer(0, device, 0)
    return storage


def repoint_storage(storage: torch.UntypedStorage, memory: torch.Tensor | None) -> None:
    """Make `storage`, and so all its views, read `memory`; with None, raise."""
    allow_access(storage)
    # It keeps its size, or taking a view would fail first, with a message that names no cause.
    address, nbytes = (
        (0, storage.nbytes()) if memory is None else (memory.data_ptr(), memory.nbytes)
    )
    borrowed: Any = storage
    if _CAN_SWAP_POINTERS:
        borrowed._swap_data_ptr_(
            _C._construct_storage_from_data_pointer(address, storage.device, nbytes)
        )
    else:
        fields = _StorageFields.from_address(borrowed._cdata)
        address_field, size_field = _storage_fields()
        fields[address_field], fields[size_field] = address, nbytes
    if memory is None:
        forbid_access(storage)
    # The pointer owns nothing, and a view may outlive the model.
    setattr(storage, _MEMORY, memory)


# Older versions have no call for it, so there we write the two words that it would change.
_CAN_SWAP_POINTERS = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
_StorageFields = ctypes.c_uint64 * 8


@functools.cache
def _storage_fields() -> tuple[int, int]:
    """Which words of a c10::StorageImpl hold its address and its size, found by looking."""
    address, nbytes = 0x5AFE_0000_1000, 0x1234_5678  # never read
    probe = _C._construct_storage_from_data_pointer(address, torch.device("cpu"), nbytes)
    fields = list(_StorageFields.from_address(probe._cdata))
    if fields.count(address) != 1 or fields.count(nbytes) != 1:
        raise RuntimeError(
            f"mfsdp cannot repoint storage in this build of torch {torch.__version__}. "
            "Install torch 2.13 or later."
        )
    return fields.index(address), fields.index(nbytes)


@functools.cache
def copy_borrowed_arrays() -> None:
    """Have `numpy()` copy from borrowing storage, since an array would keep its old address."""

    def numpy(self: torch.Tensor, *, force: bool = False) -> Any:
        array = _C.TensorBase.numpy(self, force=force)
        if self.is_cpu and _C._has_storage(self) and hasattr(self.untyped_storage(), _MEMORY):
            array = array.copy(order="K")
            array.flags.writeable = False  # a write would be lost
        return array

    numpy.__doc__ = torch.Tensor.numpy.__doc__
    torch.Tensor.numpy = numpy  # type: ignore[method-assign, assignment]


def storage_users(tensor: torch.Tensor) -> int:
    return int(_C._storage_Use_Count(tensor.untyped_storage()._cdata))


tensor_users: Callable[[torch.Tensor], int] = _C.TensorBase._use_count


def shares_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    # torch's own test reads the addresses, which a released storage refuses.
    return bool(
        _C._has_storage(first) and _C._storage_address(first) == _C._storage_address(second)
    )


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def versions(tensors: Iterable[torch.Tensor]) -> tuple[int, ...]:
    return tuple(map(_VERSION, tensors))


_VERSION = operator.attrgetter("_version")


def take_version(tensor: torch.Tensor) -> bool:
    """Whether `tensor` has been modified since the last call."""
    seen, vars(tensor)["_mfsdp_seen"] = vars(tensor).get("_mfsdp_seen", 0), tensor._version
    return bool(seen != tensor._version)


def count_local_access(tensor: torch.Tensor) -> None:
    """Record that the user got a local tensor, which they may edit without moving its version."""
    vars(tensor.untyped_storage())[_ACCESSES] = local_accesses(tensor) + 1


def local_accesses(tensor: torch.Tensor) -> int:
    return getattr(tensor.untyped_storage(), _ACCESSES, 0)


def mark_exposed(tensor: torch.Tensor) -> None:
    """Record that the user may hold this memory, without counting that as an edit."""
    vars(tensor.untyped_storage()).setdefault(_ACCESSES, 0)


def is_exposed(tensor: torch.Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), _ACCESSES)


def set_versions(tensors: tuple[torch.Tensor, ...], values: tuple[int, ...]) -> None:
    _C._autograd._unsafe_set_version_counter(tensors, values)
